"""What a run was made from. It is published with the model, so it holds no path, prompt or row."""

import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

# All of a path but its last name. A sweep names its members by their values, and cuts long ones with dots.
_FOLDERS = re.compile(r"(?<![^\s=\"'(\[])(?:s3:/|~|\.\.\.[^\s/]*|\.\.?)?/(?:[^\s/,][^/,]*/)*(?=[^\s/,])")
# From the first of those values that can hold a prompt. Nothing shows where such a text ends.
_PROMPTS = re.compile(
    r"(?<!\S)([\w.]*(?:system|columns|template|rewards|graders|prompts|metadata)[\w.]*=|(?:data|loss|evaluation)="
    r"|[\w.]+=(?=\[?\{|\.\.\.[^=]*\"\W)).+",
    re.DOTALL,
)


class ModelInput(BaseModel):
    name: str | None = None  # A hub id, or a folder's own name.
    commit: str | None = None
    job: str | None = None
    step: int | None = None  # If it is a checkpoint.
    alias: str | None = None
    hash: str | None = None  # Of a folder's weights and configuration, or of a template's text.
    tokenizer_hash: str | None = None


class DataInput(BaseModel):
    model_config = ConfigDict(frozen=True)

    key: str
    name: str
    sha256: str
    bytes: int
    file: str | None = None  # An upload's id.
    commit: str | None = None  # A hub dataset's.


class Ancestor(BaseModel):
    job: str | None
    name: str | None
    step: int
    data: list[DataInput]


class Trace(BaseModel):
    """What is known before the first step."""

    job: str | None = None  # None for a run without a service.
    name: str | None = None
    rerun_of: str | None = None
    parents: list[str] = []
    base_model: ModelInput  # Where its line of ancestors begins, as far as that is known.
    models: dict[str, ModelInput]  # By the spec's key.
    data: list[DataInput] = []
    ancestors: list[Ancestor] = []  # The runs that made its `model`, nearest first.


class _Versioned(BaseModel):
    format_version: Literal[1] = 1


class Provenance(Trace, _Versioned):
    """`provenance.json`."""

    step: int
    model_hash: str  # The `hash` that a later run finds for `model/`, if that is still this export.
    versions: dict[str, str]
    scores: dict[str, Any]
    held_out: dict[str, Any] | None


class PinnedModel(BaseModel):
    commit: str | None = None
    content_hash: str | None = None


class Recorded(BaseModel):
    """What a rerun reads of a `resolved_spec.json`, of any kind of job and any release."""

    model: PinnedModel | None = None
    teacher: PinnedModel | None = None
    data_revisions: dict[str, str] = {}
    versions: dict[str, str] = {}
    trace: Trace | None = None

    @property
    def models(self) -> dict[str, PinnedModel]:
        return {key: each for key, each in {"model": self.model, "loss.teacher": self.teacher}.items() if each}


class Origin(BaseModel):
    """What the trainer is told of its job, beside the spec."""

    job: str | None = None
    name: str | None = None
    aliases: dict[str, str] = {}  # By the spec's key.
    filenames: dict[str, str] = {}  # By the upload's id.
    rerun_of: str | None = None
    repeats: Recorded | None = None  # The inputs that a rerun must find.


def fit_to_publish(name: str | None) -> str | None:
    return name and _FOLDERS.sub("", _PROMPTS.sub(r"\1...", name))


def last_name(path: str) -> str:
    """Also of an upload, whose name may be a path on Windows."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
