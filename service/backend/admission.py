"""Letting a job into the queue, for the first time or again."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from tuneyard.core.inputs.locations import Locator
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.aliases import with_jobs
from tuneyard.core.jobs.migrations import as_first_read
from tuneyard.core.jobs.records import JobRecord, is_id, new_id
from tuneyard.core.jobs.sweep_request import Planned, SweepRequest, blaming
from tuneyard.core.jobs.sweeps import SweepRecord
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.spec import AnySpec, Resources, ServeSpec
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.storage import Storage
from tuneyard.core.storage.places import Input, Place

from ..access.limits import allowed_priority, check_priority, check_queue, check_room, check_size
from .aliasing import Resolver
from .context import Backend
from .serving import check_server


def check(spec: AnySpec, project: str, backend: Backend) -> dict[str, str]:
    """Refuse a spec that goes beyond its project's limits, or names what it may not reach. Gives its aliases' jobs."""
    resolver = Resolver(backend.store, project)
    _check_demands(spec, project, backend)
    _check_room(1, project, backend)
    _check_inputs(resolver.spec(spec), project, backend)
    return resolver.jobs


def _check_demands(spec: AnySpec, project: str, backend: Backend) -> None:
    check_priority(spec.priority, project, backend.directory)
    if spec.takes_slots:
        check_size(spec.resources, project, backend.directory)


def _check_room(jobs: int, project: str, backend: Backend) -> None:
    check_queue(backend.store.count_waiting(project), project, backend.directory, jobs)
    check_room(backend.storage_use.total(project), 1, project, backend.directory)


def _check_inputs(spec: AnySpec, project: str, backend: Backend) -> None:
    """An empty file among others does a job no harm."""
    if isinstance(spec, ServeSpec):
        check_server(spec)
    inputs = _locate(spec, project, backend)
    for field, sources in spec.data_sources.items():
        if all(isinstance(each, str) and is_id("file", each) and _is_empty(inputs[each].place) for each in sources):
            raise SpecError.at(field, "names an empty file (0 bytes); save it again with its rows, and upload that")


def _is_empty(file: Place) -> bool:
    with suppress(FileNotFoundError):  # The store refuses a file that has just been deleted.
        return not (file.stat().st_size if isinstance(file, Path) else file.size)
    return False


def submit(spec: AnySpec, project: str, idempotency_key: str | None, backend: Backend) -> JobRecord:
    store = backend.store
    # A repeat is not checked again: a refusal would say that there is no job, while there is one.
    if idempotency_key and (job := store.made_with(idempotency_key, project)):
        store.save(job.id)  # This may be what the first request failed at.
    else:
        jobs_by_alias = check(spec, project, backend)
        job = store.submit(new_id("job"), spec, idempotency_key, project, jobs_by_alias)
    if not was_made_from(job, spec, backend.storage):
        if spec.is_server and not (idempotency_key and store.made_with(idempotency_key, project)):
            raise JobStateError(f"{job.id} serves that model already. Cancel it, and submit this once it has ended.")
        raise JobStateError(f"This Idempotency-Key made {job.id}, from another spec. Use a new key.")
    return job


def submit_sweep(request: SweepRequest, project: str, idempotency_key: str | None, backend: Backend) -> SweepRecord:
    store = backend.store
    if idempotency_key and (sweep := store.sweep_made_with(idempotency_key, project)):
        store.save_sweep(sweep)
    else:
        members = request.members()
        jobs_by_alias = _check_members(members, project, backend)
        check_again = partial(check_queue, project=project, directory=backend.directory, more=len(members))
        sweep = store.submit_sweep(request, members, idempotency_key, project, check_again, jobs_by_alias)
    if sweep.request_hash != request.digest:
        raise JobStateError(f"This Idempotency-Key made {sweep.id}, from another request. Use a new key.")
    return sweep


def _check_members(members: list[Planned], project: str, backend: Backend) -> dict[str, str]:
    _check_room(len(members), project, backend)
    located, resolver = set(), Resolver(backend.store, project)
    for values, spec in members:
        with blaming(values):
            if spec.is_server:
                raise SpecError.at("kind", "has no result for a sweep to compare; submit it as a job")
            _check_demands(spec, project, backend)
            # These keys name no input, and are the ones that most sweeps vary.
            if (inputs := spec.model_dump_json(exclude={"name", "training", "adapter"})) not in located:
                _check_inputs(resolver.spec(spec), project, backend)
                located.add(inputs)
    return resolver.jobs


def was_made_from(job: JobRecord, spec: AnySpec, storage: Storage) -> bool:
    """Also after an upgrade has changed the defaults, or a resume the job's resources, or an alias has moved."""
    spec = with_jobs(spec, job.jobs_by_alias)
    readings = (spec, as_first_read(spec))
    if job.spec.model_copy(update={"resources": spec.resources, "priority": spec.priority}) not in readings:
        return False
    return job.spec in readings or (storage.accepted_job(job.id) or job).spec in readings


def resume(job: JobRecord, resources: Resources | None, backend: Backend) -> JobRecord:
    """Under the project's limits of today. A priority is lowered, as a refusal would strand the job's checkpoints."""
    spec = job.spec.model_copy(update={"resources": resources or job.spec.resources})
    if spec.takes_slots:
        check_size(spec.resources, job.project, backend.directory)
    if job.status.has_ended:
        check_queue(backend.store.count_waiting(job.project), job.project, backend.directory)
    if job.status.has_ended or resources is not None:
        _locate(spec, job.project, backend)
    priority = allowed_priority(spec.priority, job.project, backend.directory)
    on_gpus = job.model_copy(update={"spec": spec}).ticket().needs_gpus(backend.gpu_pools())
    return backend.store.apply(job.id, transitions.resume, resources=resources, priority=priority, on_gpus=on_gpus)


def _locate(spec: AnySpec, project: str, backend: Backend) -> dict[str, Input]:
    return Locator(backend.settings, backend.storage, backend.store).locate(spec, project)
