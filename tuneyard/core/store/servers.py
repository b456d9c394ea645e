"""`serve` jobs in the store. A model has one at a time, and one that has ended is in no list."""

from collections.abc import Callable

from ..jobs.records import JobRecord, Status
from ..redis import keys
from ..redis.types import Commands, Pipeline


def key_of(job: JobRecord) -> str:
    return keys.server(job.project, job.spec.model_options.name)


def live(client: Commands, key: str, find: Callable[[Commands, str], JobRecord | None]) -> JobRecord | None:
    job = find(client, job_id) if (job_id := client.get(key)) else None
    return None if job is None or job.status.has_ended else job


def index(pipe: Pipeline, job: JobRecord, before: Status | None, lists: list[str]) -> None:
    """After a change of its status. `lists` are the indices that it is in."""
    if not job.status.has_ended:
        pipe.set(key_of(job), job.id)
        return
    if before is not None:  # Otherwise it is being restored, and the key may name a later one.
        pipe.delete(key_of(job))
    for name in lists:
        pipe.zrem(name, job.id)
    pipe.zadd(keys.ENDED_SERVERS, {job.id: (job.ended_at or job.created_at).timestamp()})
