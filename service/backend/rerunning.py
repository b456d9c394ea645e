"""Queueing a job again on the same inputs. What is gone is refused here, and what has changed by its preparation."""

from collections.abc import Iterator

from tuneyard.core import runs
from tuneyard.core.inputs.changeable import changeable_inputs
from tuneyard.core.jobs.records import JobRecord, is_id, new_id, parse_job_reference
from tuneyard.core.jobs.reruns import REPEATED, pinned
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.provenance import Recorded
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.store.job_store import UnknownJobError

from ..access.limits import allowed_priority
from . import admission
from .context import Backend


def rerun(first: JobRecord, idempotency_key: str | None, backend: Backend) -> JobRecord:
    """In the first job's project, and under its limits of today."""
    store, project = backend.store, first.project
    if first.spec.is_server:
        raise JobStateError(f"{first.id} only answered chats, so there is nothing to rerun. A chat starts another.")
    if idempotency_key and (job := store.made_with(idempotency_key, project)):
        store.save(job.id)
    else:
        recorded = _recorded(first, backend)
        priority = allowed_priority(first.spec.priority, project, backend.directory)
        spec = pinned(first.spec, recorded).model_copy(update={"name": first.name, "priority": priority})
        if reasons := [*_deleted(first, recorded, backend), *_unrecorded(first, recorded)]:
            raise JobStateError(f"{first.id} cannot be rerun on the same inputs: {'; '.join(reasons)}. Submit it anew.")
        try:
            admission.check(spec, project, backend)
        except SpecError as error:
            raise JobStateError(f"{first.id} cannot be rerun as it was. {error}") from error
        job = store.submit(new_id("job"), spec, idempotency_key, project, repeats=(first.id, recorded))
    if job.rerun_of != first.id:
        raise JobStateError(f"This Idempotency-Key made {job.id}, from another request. Use a new key.")
    return job


def _recorded(job: JobRecord, backend: Backend) -> Recorded:
    """Empty for a job that never read its inputs, unless that was a rerun itself."""
    if (file := backend.storage.outputs.open(job, runs.RESOLVED_SPEC)) is None:
        stored = backend.storage.job(job.id).read(REPEATED)
    else:
        with file.content:
            stored = file.content.read()
    try:
        return Recorded() if stored is None else Recorded.model_validate_json(stored)
    except ValueError as error:
        raise JobStateError(f"{job.id} has a damaged {runs.RESOLVED_SPEC}. Submit it anew.") from error


def _deleted(job: JobRecord, recorded: Recorded, backend: Backend) -> Iterator[str]:
    files = recorded.trace.data if recorded.trace else []
    names = {each.file: f" ({each.name}, SHA-256 {each.sha256})" for each in files}
    for key, name in dict.fromkeys(job.spec.file_references):
        if is_id("file", name) and backend.storage.uploads.find(name) is None:
            yield f"{key}: {name}{names.get(name, '')} was deleted"
    for parent in dict.fromkeys(parent for parent, _ in job.parents):
        try:
            backend.store.get(parent)
        except UnknownJobError:
            yield f"its parent {parent} was deleted"


def _unrecorded(job: JobRecord, recorded: Recorded) -> Iterator[str]:
    if recorded.trace is None and (job.prepared or job.attempt):
        # A hub model counts too, where its kind of job records no commit.
        models = {key: each.name for key, each in job.spec.models.items() if not parse_job_reference(each.name)}
        for key, name in (models | changeable_inputs(job.spec)).items():
            if key not in recorded.models:
                yield f"{key}: it has no record of what {name} held"
