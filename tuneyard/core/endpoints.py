"""The services that graders may call. The operator names them, and a spec knows only the names."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, TypeAdapter, ValidationError, field_validator

from .spec.graders import Grader, GraderName, Http, Judge, single_graders


class Endpoint(BaseModel):
    """A judge's if it has a `model`, and otherwise an `http` grader's. A dump holds its key, for the ranks."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    url: str = Field(repr=False)
    key: str | None = Field(default=None, repr=False, pattern=r"^[!-~]+$")
    model: str | None = Field(default=None, min_length=1)
    projects: list[str] | None = None
    concurrency: int = Field(default=8, ge=1, le=256)
    timeout_seconds: float = Field(default=60, gt=0, le=3600)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        try:
            return str(HttpUrl(url))
        except ValidationError:
            raise ValueError("should be an http:// or https:// address") from None

    def is_open_to(self, project: str | None) -> bool:
        """There is no project on a user's own machine."""
        return project is None or self.projects is None or project in self.projects

    def hide_in(self, text: str) -> str:
        """For what the endpoint itself says, which may repeat its address or the key."""
        url = urlsplit(self.url)
        parts = (self.key, self.url, url.netloc, url.hostname, url.password, url.path.strip("/"))
        secrets = sorted(filter(None, (*parts, *(value for _, value in parse_qsl(url.query)))), key=len, reverse=True)
        return re.sub("|".join(map(re.escape, secrets)), "[hidden]", text, flags=re.IGNORECASE)


_ENDPOINTS = TypeAdapter(dict[GraderName, Endpoint])


def read_endpoints(value: Any) -> dict[str, Endpoint]:
    try:
        return _ENDPOINTS.validate_json(value) if isinstance(value, str) else _ENDPOINTS.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or 'should be like {"name": {"url": "https://..."}}'
        raise ValueError(f"{where}: {first['msg'].removeprefix('Value error, ')}") from None


def named_endpoints(graders: Mapping[str, Grader], endpoints: Mapping[str, Endpoint]) -> dict[str, Endpoint]:
    names = {grader.endpoint for _, grader in single_graders(graders) if isinstance(grader, Judge | Http)}
    return {name: endpoint for name, endpoint in endpoints.items() if name in names}
