"""Sweeps: one spec run with several values, and the results ranked."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Response
from pydantic import BaseModel, Field
from redis import RedisError

from tuneyard.core.jobs.projects import ProjectName
from tuneyard.core.jobs.records import JobRecord, Status
from tuneyard.core.jobs.sweep_request import SweepRequest
from tuneyard.core.jobs.sweeps import Member, MemberView, SweepRecord, SweepSummary, SweepView
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.spec.parsing import parse_json
from tuneyard.core.store.sweep_store import UnknownSweepError

from ..backend import admission
from ..backend.context import Backend, UsesBackend, UsesBody, UsesCaller
from ..http.errors import documented
from ..sweeps.ranking import rank

router = APIRouter(prefix="/sweeps", tags=["sweeps"])

_SPEC = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": {"train": {"dataset": "trl-lib/Capybara"}, "eval_fraction": 0.05},
}
EXAMPLES: dict[str, dict[str, Any]] = {
    "grid": {
        "summary": "Every combination of two keys",
        "value": {"spec": _SPEC, "vary": {"training.learning_rate": [1e-5, 1e-4], "training.epochs": [1, 3]}},
    },
    "sample": {
        "summary": "Eight random members, of which the hopeless ones are stopped",
        "value": {
            "spec": _SPEC | {"evaluation": {"every_steps": 50}},
            "vary": {"training.learning_rate": {"min": 1e-5, "max": 1e-3, "scale": "log"}, "adapter.rank": [8, 32]},
            "sample": 8,
            "stop_early": True,
        },
    },
}
# As for a job, the body is not parsed by FastAPI.
_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {"schema": {"$ref": "#/components/schemas/SweepRequest"}, "examples": EXAMPLES}
        },
    }
}


class SweepPage(BaseModel):
    data: list[SweepSummary]
    has_more: bool
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page.")


def _request(body: UsesBody) -> SweepRequest:
    return SweepRequest.parse(parse_json(body))


def _sweep(sweep_id: str, backend: UsesBackend, caller: UsesCaller) -> SweepRecord:
    sweep = backend.store.sweep(sweep_id)
    if not caller.sees(sweep.project):
        raise UnknownSweepError(sweep_id)
    return sweep


UsesSweep = Annotated[SweepRecord, Depends(_sweep)]


def _view(sweep: SweepRecord, backend: Backend) -> SweepView:
    jobs = backend.store.members(sweep)
    by_id = {job.id: job for job in jobs}
    return SweepView(
        **dict(SweepSummary.of(sweep, jobs)),
        **dict(rank(sweep, jobs, backend.evidence)),
        jobs=[_member_view(member, by_id.get(member.id)) for member in sweep.members],
    )


def _member_view(member: Member, job: JobRecord | None) -> MemberView:
    if job is None:
        return MemberView(**dict(member))
    why = job.error or job.cancel_reason
    return MemberView(
        **dict(member), name=job.name, status=job.status, progress=job.progress, message=why.message if why else None
    )


@router.post("", status_code=201, openapi_extra=_BODY, responses=documented(409))
def create_sweep(
    request: Annotated[SweepRequest, Depends(_request)],
    backend: UsesBackend,
    caller: UsesCaller,
    response: Response,
    idempotency_key: Annotated[str | None, Header(description="Makes the request safe to repeat for a week.")] = None,
) -> SweepView:
    """Validate every member as `POST /jobs` would, and queue all of them or none."""
    sweep = admission.submit_sweep(request, caller.project, idempotency_key, backend)
    response.headers["Location"] = f"/sweeps/{sweep.id}"
    return _view(sweep, backend)


@router.get("")
def list_sweeps(
    backend: UsesBackend,
    caller: UsesCaller,
    project: Annotated[ProjectName | None, Query(description="For an admin key, which sees all.")] = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")] = None,
) -> SweepPage:
    """List sweeps, newest first."""
    if project is not None and not caller.sees(project):
        return SweepPage(data=[], has_more=False, next_cursor=None)
    found = backend.store.newest_sweeps(project or caller.scope, None if cursor is None else int(cursor), limit + 1)
    shown, has_more = found[:limit], len(found) > limit
    return SweepPage(
        data=[SweepSummary.of(sweep, backend.store.members(sweep)) for sweep in shown],
        has_more=has_more,
        next_cursor=str(shown[-1].sequence) if has_more else None,
    )


@router.get("/{sweep_id}", responses=documented(404))
def get_sweep(sweep: UsesSweep, backend: UsesBackend) -> SweepView:
    """Its members, and the ranking of those that have succeeded."""
    return _view(sweep, backend)


@router.post("/{sweep_id}/cancel", responses=documented(404, 409))
def cancel_sweep(sweep: UsesSweep, backend: UsesBackend) -> SweepView:
    """Cancel every member that has not ended. The others keep their results."""
    status = SweepSummary.of(sweep, backend.store.members(sweep)).status
    if status in (Status.SUCCEEDED, Status.FAILED):
        raise JobStateError(f"{sweep.id} has already {status}.")
    backend.store.cancel_sweep(sweep)
    return _view(sweep, backend)


@router.delete("/{sweep_id}", status_code=204, responses=documented(404, 409))
def delete_sweep(sweep: UsesSweep, backend: UsesBackend) -> None:
    """Delete a sweep that has ended, with all its members and their models."""
    backend.redis_disk.keep_writable()
    backend.store.delete_sweep(sweep)
    with suppress(OSError, RedisError):  # It is tried again in the background.
        backend.usage_archive.save()
