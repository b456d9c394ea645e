"""Aliases such as `tickets:production`."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Query
from pydantic import BaseModel, Field

from tuneyard.core.jobs.aliases import ALIAS_FORM, Alias, is_alias
from tuneyard.core.jobs.projects import ProjectName
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.spec.types import Section
from tuneyard.core.store.job_store import UnknownJobError

from ..backend.context import UsesBackend, UsesCaller
from ..http.errors import documented, invalid_parameter

router = APIRouter(prefix="/aliases", tags=["aliases"], responses=documented(404))


class AliasList(BaseModel):
    data: list[Alias]


class AliasHistory(AliasList):
    has_more: bool
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page.")


class AliasTarget(Section):
    job: Annotated[str, Field(max_length=64, examples=["job-0123456789abcdef"])]
    """The id of a job that has succeeded."""


async def _project(
    caller: UsesCaller,
    project: Annotated[ProjectName | None, Query(description="For an admin key. The default is the key's own.")] = None,
) -> str:
    if project is not None and not caller.sees(project):
        raise HTTPException(404, f"There is no project {project!r}.")
    return project or caller.project


UsesProject = Annotated[str, Depends(_project)]
AliasName = Annotated[str, Path(examples=["tickets:production"])]


@router.get("")
def list_aliases(project: UsesProject, backend: UsesBackend) -> AliasList:
    """A project's aliases, by name."""
    return AliasList(data=backend.store.aliases(project))


@router.get("/{alias}")
def get_alias(alias: AliasName, project: UsesProject, backend: UsesBackend) -> Alias:
    return backend.store.alias(project, alias)


@router.put("/{alias}", responses=documented(409))
def set_alias(
    alias: AliasName, target: AliasTarget, project: UsesProject, backend: UsesBackend, caller: UsesCaller
) -> Alias:
    """Make an alias, or move it. Jobs that were submitted with it keep the job that it pointed at then."""
    if not is_alias(alias):
        raise invalid_parameter("alias", ALIAS_FORM)
    if not caller.sees((job := backend.store.get(target.job)).project):
        raise UnknownJobError(job.id)
    if job.project != project:
        raise JobStateError(f"{job.id} belongs to {job.project}, and so must its aliases. Name that project.")
    return backend.store.move_alias(project, alias, job.id, caller.key_id)


@router.delete("/{alias}", status_code=204)
def delete_alias(alias: AliasName, project: UsesProject, backend: UsesBackend, caller: UsesCaller) -> None:
    """Remove an alias. Its job and its history stay."""
    backend.store.move_alias(project, alias, None, caller.key_id)


@router.get("/{alias}/history")
def get_alias_history(
    alias: AliasName,
    project: UsesProject,
    backend: UsesBackend,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")] = None,
) -> AliasHistory:
    """Its changes, newest first."""
    changes, oldest = backend.store.alias_history(project, alias, None if cursor is None else int(cursor), limit)
    return AliasHistory(data=changes, has_more=oldest > 1, next_cursor=str(oldest) if oldest > 1 else None)
