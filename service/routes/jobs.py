import hashlib
from itertools import islice
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from tuneyard.core import transitions
from tuneyard.core.jobs import Job, Status, new_id
from tuneyard.core.locations import Locator
from tuneyard.core.spec import Spec
from tuneyard.core.spec_parsing import parse_json, parse_spec
from tuneyard.core.transitions import ConflictError
from tuneyard.service.context import UsesBackend, UsesJob
from tuneyard.service.errors import documented

router = APIRouter(prefix="/jobs", tags=["jobs"])

MAX_SPEC_BYTES = 1 << 20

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
# The body is parsed here, not by FastAPI, to refuse repeated keys and to name the nearest known key.
_SPEC_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Spec"}, "examples": SPEC_EXAMPLES}},
    }
}


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_SPEC_BYTES:
            raise HTTPException(413, f"A spec may have {MAX_SPEC_BYTES:,} bytes. Upload data with POST /files.")
    return bytes(body)


def _spec(body: Annotated[bytes, Depends(_body)], backend: UsesBackend) -> Spec:
    spec = parse_spec(parse_json(body))
    Locator(backend.settings, backend.storage, backend.store).locate(spec)
    return spec


UsesSpec = Annotated[Spec, Depends(_spec)]


class Validation(BaseModel):
    valid: Literal[True] = True
    spec: Spec = Field(description="The spec with its defaults.")


class JobPage(BaseModel):
    data: list[Job]
    has_more: bool
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page.")


@router.post("", status_code=201, openapi_extra=_SPEC_BODY, responses=documented(409, 413))
def create_job(
    spec: UsesSpec,
    backend: UsesBackend,
    response: Response,
    idempotency_key: Annotated[str | None, Header(description="Makes the request safe to repeat for a week.")] = None,
) -> Job:
    """Validate a spec and queue it. The answer comes once the job is on disk."""
    new = backend.store.new_record(new_id("job"), spec)
    backend.storage.add_job(new)
    job = backend.store.add(new, hashlib.sha256(idempotency_key.encode()).hexdigest() if idempotency_key else None)
    if job.id != new.id:
        backend.storage.remove_job(new.id)
        if job.spec != spec:
            raise ConflictError(f"This Idempotency-Key made {job.id}, from another spec. Use a new key.")
    response.headers["Location"] = f"/jobs/{job.id}"
    return job.public()


@router.post("/validate", openapi_extra=_SPEC_BODY, responses=documented(413))
def validate_job(spec: UsesSpec) -> Validation:
    """Check a spec as `POST /jobs` would, without queueing it. The model and the data are not read."""
    return Validation(spec=spec)


@router.get("")
def list_jobs(
    backend: UsesBackend,
    status: Status | None = None,
    name: Annotated[str | None, Query(description="Part of the name, in any case.")] = None,
    model: Annotated[str | None, Query(description="The model, as the spec names it.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")] = None,
) -> JobPage:
    """List jobs, newest first. Paging is not disturbed by jobs that are added or deleted meanwhile."""
    matching = (
        job
        for job in backend.store.newest_first(status, None if cursor is None else int(cursor), page=max(limit + 1, 20))
        if (not name or name.casefold() in (job.name or "").casefold()) and model in (None, job.spec.model_options.name)
    )
    jobs = list(islice(matching, limit + 1))
    has_more = len(jobs) > limit
    next_cursor = str(jobs[limit - 1].sequence) if has_more else None
    return JobPage(data=[job.public() for job in jobs[:limit]], has_more=has_more, next_cursor=next_cursor)


@router.get("/{job_id}", responses=documented(404))
def get_job(job: UsesJob) -> Job:
    return job.public()


@router.post("/{job_id}/cancel", responses=documented(404, 409))
def cancel_job(job_id: str, backend: UsesBackend) -> Job:
    """Ask a job to stop. A running one becomes `cancelled` once its ranks are gone."""
    return backend.store.apply(job_id, transitions.cancel).public()


@router.delete("/{job_id}", status_code=204, responses=documented(404, 409))
def delete_job(job_id: str, backend: UsesBackend) -> None:
    """Delete a job that has ended, with its model, checkpoints and log."""
    backend.store.delete(job_id)
    backend.storage.remove_job(job_id)
