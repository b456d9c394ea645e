"""`client.fine_tuning.jobs`."""

from contextlib import suppress
from itertools import takewhile
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query, Request

from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.records import JobRecord, Status
from tuneyard.core.spec import AnySpec, Spec
from tuneyard.core.store.job_store import UnknownJobError

from ..access.caller import Caller
from ..access.limits import allowed_priority
from ..backend import admission
from ..backend.context import Backend, UsesBackend, UsesCaller
from ..http.errors import documented
from .graders import judges_for
from .job_request import OpenAIJobRequest
from .job_view import OpenAIJob, UsesTrainingJob, text_metadata
from .paging import After, Limit, OpenAIList, unknown_after

router = APIRouter(prefix="/fine_tuning/jobs")

# By default the SDK waits ten minutes for an answer before it tries again.
_RETRY_SECONDS = 15 * 60
_JOBS_PER_READ = 100


def _is_retry(
    x_stainless_retry_count: Annotated[str, Header(description="The SDK counts its retries here.")] = "0",
) -> bool:
    return x_stainless_retry_count.isdecimal() and bool(x_stainless_retry_count.strip("0"))


IsRetry = Annotated[bool, Depends(_is_retry)]


@router.post("", responses=documented(409))
def openai_create_job(
    wanted: OpenAIJobRequest,
    backend: UsesBackend,
    caller: UsesCaller,
    is_retry: IsRetry,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> OpenAIJob:
    with wanted.naming_parameters():
        judges = judges_for(caller.project, backend.settings.grader_endpoints)
        spec = wanted.to_spec(allowed_priority(0, caller.project, backend.directory), judges)
        earlier = _made_by_earlier_try(spec, caller.project, backend) if is_retry and not idempotency_key else None
        return OpenAIJob.of(earlier or admission.submit(spec, caller.project, idempotency_key, backend))


def _made_by_earlier_try(spec: AnySpec, project: str, backend: Backend) -> JobRecord | None:
    """The SDK retries with no idempotency key, also when only the answer was lost. That must not train twice."""
    store = backend.store
    store.require_whole()
    since, newest = store.now() - _RETRY_SECONDS, store.newest_first(None, None, _JOBS_PER_READ, project=project)
    for job in takewhile(lambda job: job.created_at.timestamp() >= since, newest):
        if job.status not in (Status.FAILED, Status.CANCELLED) and admission.was_made_from(job, spec, backend.storage):
            store.save(job.id)  # This may be what the earlier try failed at.
            return job
    return None


@router.get("")
def openai_list_jobs(
    request: Request,
    backend: UsesBackend,
    caller: UsesCaller,
    after: After = None,
    limit: Limit = 20,
    metadata: Annotated[
        str | None, Query(pattern="^null$", description="`null` for jobs with none. Else use `metadata[key]=value`.")
    ] = None,
) -> OpenAIList[OpenAIJob]:
    backend.store.require_whole()
    wanted = {
        (name.removeprefix("metadata[").removesuffix("]"), value)
        for name, value in request.query_params.multi_items()
        if name.startswith("metadata[")
    }

    def is_match(job: JobRecord) -> bool:
        own = text_metadata(job.spec) if isinstance(job.spec, Spec) else None
        return own is not None and wanted <= own.items() and not (metadata and own)

    below = None if after is None else _sequence_of(after, caller, backend)
    jobs = filter(is_match, backend.store.newest_first(None, below, _JOBS_PER_READ, project=caller.scope))
    return OpenAIList[OpenAIJob].of(map(OpenAIJob.of, jobs), limit)


def _sequence_of(job_id: str, caller: Caller, backend: Backend) -> int:
    with suppress(UnknownJobError):
        if caller.sees((job := backend.store.get(job_id)).project):
            return job.sequence
    raise unknown_after("a job")


@router.get("/{job_id}", responses=documented(404))
def openai_retrieve_job(job: UsesTrainingJob) -> OpenAIJob:
    return OpenAIJob.of(job)


@router.post("/{job_id}/cancel", responses=documented(404, 409))
def openai_cancel_job(job: UsesTrainingJob, backend: UsesBackend) -> OpenAIJob:
    return OpenAIJob.of(backend.store.apply(job.id, transitions.cancel))


@router.post("/{job_id}/pause", responses=documented(404, 409))
def openai_pause_job(job: UsesTrainingJob, backend: UsesBackend) -> OpenAIJob:
    """The SDK has no paused status, so a paused job is `queued`, and its newest event says that it is paused."""
    return OpenAIJob.of(backend.store.apply(job.id, transitions.pause))


@router.post("/{job_id}/resume", responses=documented(404, 409))
def openai_resume_job(job: UsesTrainingJob, backend: UsesBackend, is_retry: IsRetry) -> OpenAIJob:
    is_under_way = job.status in (Status.QUEUED, Status.RUNNING) and not (job.pause_requested or job.cancel_requested)
    return OpenAIJob.of(job if is_retry and is_under_way else admission.resume(job, None, backend))
