"""Aliases such as `tickets:production`, each of which points at one job of its project."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from ..spec import AnySpec, BaseSpec, ModelOptions

_PART = r"[a-z0-9](?:[a-z0-9._-]{0,61}[a-z0-9])?"
# `job:` names a job, and `ft:` one of OpenAI's models.
_ALIAS = re.compile(rf"(?!job:|ft:){_PART}:{_PART}")

ALIAS_FORM = (
    "should be two names with a colon between them, such as tickets:production. Each has up to 63 lower-case letters, "
    "digits, dots, dashes and underscores, with a letter or digit at both ends. The first cannot be job or ft"
)


class Alias(BaseModel):
    """An alias as one change left it."""

    name: str = Field(examples=["tickets:production"])
    project: str
    job: str | None = Field(description="The job's id. Null where the change removed the alias.")
    revision: int = Field(description="Counts the alias's changes, from 1.")
    changed_at: datetime
    changed_by: str = Field(description="The id of the API key.")


class UnknownAliasError(LookupError):
    def __init__(self, name: str) -> None:
        super().__init__(f"There is no alias {name[:127]!r}.")


def is_alias(name: str) -> bool:
    """Only a name that passes this goes into a key or a path."""
    return _ALIAS.fullmatch(name) is not None


def alias_in(model_name: str) -> str | None:
    """The alias in `<alias>[@<step>]`, or None for any other model name."""
    name = model_name.partition("@")[0]
    return name if is_alias(name) else None


def aliases_of(spec: BaseSpec) -> dict[str, str]:
    """Those that it names, by the key that names each."""
    return {key: alias for key, name in spec.model_references.items() if (alias := alias_in(name))}


def as_job_reference(model_name: str, jobs: Mapping[str, str]) -> str:
    """`jobs` has the job's id by alias. Any other name stays."""
    name, at, step = model_name.partition("@")
    return f"job:{jobs[name]}{at}{step}" if name in jobs else model_name


def with_jobs(spec: AnySpec, jobs: Mapping[str, str]) -> AnySpec:
    """The spec with `job:<id>` in place of each alias in `jobs`."""

    def replaced(value: Any, path: list[str]) -> Any:
        if isinstance(value, str):
            return as_job_reference(value, jobs)
        key, *rest = ["name"] if isinstance(value, ModelOptions) else path
        return value.model_copy(update={key: replaced(getattr(value, key), rest)})

    for key in aliases_of(spec):
        spec = replaced(spec, key.split("."))
    return spec
