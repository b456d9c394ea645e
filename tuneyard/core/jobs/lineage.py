"""What a job came from, and what came from a job or a file, as the API shows it."""

from pydantic import BaseModel, Field

from .records import Status

MOST_CHILDREN = 100


class Relative(BaseModel):
    id: str
    name: str | None = None
    kind: str | None = None
    status: Status | None = Field(default=None, description="Null if the job was deleted.")
    sweep: str | None = None
    key: str = Field(description="The key of the later job's spec that names the earlier one, or the file.")
    step: int | None = Field(default=None, description="Of the checkpoint, if that is what it names.")
    alias: str | None = Field(default=None, description="The alias by which it was submitted.")


class UsedFile(BaseModel):
    id: str
    key: str = Field(description="The spec's key that names it.")
    filename: str | None = Field(default=None, description="Null if the file was deleted.")
    sha256: str | None = None


class Children(BaseModel):
    children: list[Relative] = Field(description=f"The newest {MOST_CHILDREN} jobs that name it.")
    child_count: int


class Lineage(Children):
    aliases: list[str] = Field(description="Those that point at it now.")
    parents: list[Relative]
    files: list[UsedFile]
