"""Which jobs came from a file, a model or a job's checkpoints, and which unfinished ones still need them.

An input is named by a file's id, a job's id for its model, or `<job id>@` for its checkpoints. Whoever deletes one
marks it, and whoever queues a job adds that to its inputs' users. Each watches what the other writes, so only one
succeeds.
"""

from collections.abc import Callable, Iterator

from ..jobs.records import JobRecord, Status, is_id, parse_job_reference
from ..jobs.transitions import JobStateError
from ..redis import keys
from ..redis.types import Pipeline

# Longer than it takes from checking a spec to queueing it.
_MARK_SECONDS = 3600


def checkpoints_of(job_id: str) -> str:
    return f"{job_id}@"


def _job_input(name: str) -> str | None:
    job_id, step = parse_job_reference(name) or ("", None)
    return (job_id if step is None else checkpoints_of(job_id)) if is_id("job", job_id) else None


def _inputs(job: JobRecord) -> set[str]:
    if job.spec.is_server:
        return set()
    files = {name for name in job.spec.file_names if is_id("file", name)}
    return files.union(filter(None, map(_job_input, job.spec.model_names)))


def _base(job: JobRecord) -> str | None:
    """What its checkpoints cannot be loaded without."""
    return None if job.spec.is_server else _job_input(job.spec.model_options.name)


def index(pipe: Pipeline, job: JobRecord, before: Status | None) -> None:
    if before is None and (base := _base(job)):
        pipe.sadd(keys.heirs(base), job.id)
    for name in _inputs(job) if before is None else ():
        pipe.zadd(keys.children(name.removesuffix("@")), {job.id: job.sequence})
    if before is None or before.has_ended != job.status.has_ended:
        for name in _inputs(job):
            (pipe.srem if job.status.has_ended else pipe.sadd)(keys.users(name), job.id)
        pipe.delete(keys.deleting(checkpoints_of(job.id)))


def forget(pipe: Pipeline, job: JobRecord) -> None:
    for name in _inputs(job):
        pipe.srem(keys.users(name), job.id)
        pipe.srem(keys.heirs(name), job.id)
        pipe.zrem(keys.children(name.removesuffix("@")), job.id)


def users(pipe: Pipeline, *names: str) -> Iterator[str]:
    """Also through the checkpoints of later jobs. What it reads is watched."""
    for name in names:
        pipe.watch(keys.users(name), keys.heirs(name))
        yield from sorted(pipe.smembers(keys.users(name)))
        yield from users(pipe, *map(checkpoints_of, pipe.smembers(keys.heirs(name))))


def mark(pipe: Pipeline, *names: str) -> None:
    for name in names:
        pipe.set(keys.deleting(name), "", ex=_MARK_SECONDS)


def require_inputs(pipe: Pipeline, job: JobRecord, find: Callable[[Pipeline, str], JobRecord | None]) -> None:
    """For a job that is about to be queued. `find` gives a job by its id."""
    pending = list(_inputs(job))
    while pending:
        name = pending.pop()
        owner = name.removesuffix("@")
        pipe.watch(keys.deleting(name))
        if pipe.exists(keys.deleting(name)):
            what = owner if name == owner else f"the checkpoints of {owner}"
            raise JobStateError(f"The job needs {what}, which someone has just deleted. Name something else.")
        if name != owner:
            pipe.watch(keys.job(owner))
            if (parent := find(pipe, owner)) is not None:
                if not parent.status.has_ended:
                    raise JobStateError(f"{owner} may rotate its checkpoints away. Wait for its end, or cancel it.")
                pending += filter(None, [_base(parent)])
