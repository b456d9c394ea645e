"""The services that graders may call. The operator names them, and a spec knows only the names."""

from pydantic import BaseModel


class Endpoint(BaseModel):
    url: str
