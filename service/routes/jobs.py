"""Submitting jobs, and finding them."""

import re
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from tuneyard.core.jobs.projects import ProjectName
from tuneyard.core.jobs.records import JobRecord, JobView, Status
from tuneyard.core.spec import AnySpec
from tuneyard.core.spec.parsing import parse_json, parse_spec, spec_classes
from tuneyard.core.store.job_store import UnknownJobError

from ..backend import admission
from ..backend.context import Backend, UsesBackend, UsesBody, UsesCaller, UsesJob, caller_of
from ..http.errors import documented

router = APIRouter(prefix="/jobs", tags=["jobs"])

# Names and tags have no index, so a search by one ends its page after this many jobs, however few matched.
_MOST_SEARCHED = 1000
# Fewer would match ids by chance.
_FEWEST_ID_DIGITS = 4
_PLAINLY_ID = re.compile(r"job-([0-9a-f]{4,16})|([0-9a-f]{8,16})")

_SMALLEST = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": {"train": "file-0123456789abcdef"}}
SPEC_EXAMPLES: dict[str, dict[str, Any]] = {
    "smallest": {"summary": "A full fine-tune with every default", "value": _SMALLEST},
    "lora": {
        "summary": "LoRA with GEM on two GPUs, keeping the best checkpoint",
        "value": _SMALLEST
        | {
            "name": "support-bot",
            "data": {"train": "file-0123456789abcdef", "eval_fraction": 0.05},
            "loss": {"type": "gem"},
            "adapter": {"type": "lora", "rank": 16},
            "training": {"epochs": 3},
            "checkpoint": {"export": "best"},
            "resources": {"gpus_per_node": 2},
        },
    },
}
_KINDS = [{"$ref": f"#/components/schemas/{kind.__name__}"} for kind in spec_classes()]
_SPEC_SCHEMA = {"anyOf": _KINDS} if len(_KINDS) > 1 else _KINDS[0]
# The body is parsed here, not by FastAPI, to refuse repeated keys and to name the nearest known key.
_SPEC_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": _SPEC_SCHEMA, "examples": SPEC_EXAMPLES}},
    }
}


def _spec(body: UsesBody) -> AnySpec:
    return parse_spec(parse_json(body))


UsesSpec = Annotated[AnySpec, Depends(_spec)]


class Validation(BaseModel):
    valid: Literal[True] = True
    spec: AnySpec = Field(description="The spec with its defaults.")


class JobPage(BaseModel):
    data: list[JobView]
    has_more: bool
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page.")


class ModelList(BaseModel):
    data: list[str]


@router.post("", status_code=201, openapi_extra=_SPEC_BODY, responses=documented(409))
def create_job(
    spec: UsesSpec,
    backend: UsesBackend,
    caller: UsesCaller,
    response: Response,
    idempotency_key: Annotated[str | None, Header(description="Makes the request safe to repeat for a week.")] = None,
) -> JobView:
    """Validate a spec and queue it. The answer comes once the job is on disk."""
    job = admission.submit(spec, caller.project, idempotency_key, backend)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job.public()


@router.post("/validate", openapi_extra=_SPEC_BODY, responses=documented(409))
def validate_job(spec: UsesSpec, backend: UsesBackend, caller: UsesCaller) -> Validation:
    """Check a spec as `POST /jobs` would, without queueing it. The model and the data are not read."""
    admission.check(spec, caller.project, backend)
    return Validation(spec=spec)


@router.get("")
def list_jobs(
    backend: UsesBackend,
    caller: UsesCaller,
    project: Annotated[ProjectName | None, Query(description="For an admin key, which sees all.")] = None,
    status: Status | None = None,
    name: Annotated[str | None, Query(description="Part of the name, in any case.")] = None,
    search: Annotated[str | None, Query(description="As `name`, or the id's first four digits or more.")] = None,
    model: Annotated[str | None, Query(description="The model, as the spec names it.")] = None,
    tag: Annotated[str | None, Query(description="A tag that it has.")] = None,
    id_prefix: Annotated[str | None, Query(pattern=r"^job-[0-9a-f]{1,16}$", description="How the id begins.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")] = None,
) -> JobPage:
    """List jobs, newest first. Paging is not disturbed by jobs that are added or deleted meanwhile."""
    backend.store.require_whole()
    if project is not None and not caller.sees(project):
        return JobPage(data=[], has_more=False, next_cursor=None)
    jobs: list[JobRecord] = []
    last = next_cursor = None
    below = None if cursor is None else int(cursor)
    scope = project or caller.scope
    # An id is looked up in the index, where a name would have every job read.
    if id_prefix is None and (digits := _PLAINLY_ID.fullmatch((search or "").strip().lower())):
        prefix = f"job-{digits[1] or digits[2]}"
        id_prefix = prefix if any(backend.store.beginning_with(prefix, status, None, model, scope)) else None
    if id_prefix is None:
        newest = backend.store.newest_first(status, below, max(limit + 1, 20), model, scope)
    else:
        newest = backend.store.beginning_with(id_prefix, status, below, model, scope)
    for searched, job in enumerate(newest):
        is_match = _has_in_name(job, name) and (_has_in_name(job, search) or _is_start_of_id(search, job))
        is_match = is_match and (not tag or tag in job.tags)
        if searched == _MOST_SEARCHED or (is_match and len(jobs) == limit):
            next_cursor = str(last)
            break
        jobs += [job] * is_match
        last = job.sequence
    reasons = backend.store.reasons([job.id for job in jobs])
    shown = [job.public(reason) for job, reason in zip(jobs, reasons, strict=True)]
    return JobPage(data=shown, has_more=next_cursor is not None, next_cursor=next_cursor)


def _has_in_name(job: JobRecord, part: str | None) -> bool:
    return not part or part.casefold() in (job.name or "").casefold()


def _is_start_of_id(text: str | None, job: JobRecord) -> bool:
    digits = (text or "").strip().lower().removeprefix("job-")
    return len(digits) >= _FEWEST_ID_DIGITS and job.id.startswith(f"job-{digits}")


@router.get("/models")
def list_job_models(backend: UsesBackend, caller: UsesCaller) -> ModelList:
    """The values of `model` for which `GET /jobs` has a job."""
    backend.store.require_whole()
    return ModelList(data=backend.store.models(caller.scope))


@router.get("/{job_id}", response_model=JobView, responses=documented(404))
async def get_job(job_id: str, request: Request) -> Response:
    backend: Backend = request.app.state.backend
    # The store can tell a job that does not exist from one that is yet to be restored.
    job = await backend.reader.find(job_id) or (await run_in_threadpool(backend.store.get, job_id)).public()
    if not (await caller_of(request)).sees(job.project):
        raise UnknownJobError(job_id)
    return Response(job.model_dump_json(), media_type="application/json")


@router.get("/{job_id}/spec", responses=documented(404))
def get_submitted_spec(job: UsesJob, backend: UsesBackend) -> AnySpec:
    """The spec as it was accepted, with its defaults. The job's own `spec` has what a resume changed since."""
    return (backend.storage.accepted_job(job.id) or job).spec
