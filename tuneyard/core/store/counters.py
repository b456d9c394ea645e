"""Running totals for monitoring. They change in the same Redis transaction as the job that they count."""

import math
from dataclasses import dataclass

from ..jobs.records import JobChange, JobRecord, Status
from ..redis import keys
from ..redis.types import Pipeline, Redis

WAIT_BOUNDS = (1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600, math.inf)

_SUM = "sum"


@dataclass(frozen=True)
class CounterTotals:
    attempts_by_reason: dict[str, int]
    jobs_by_status: dict[str, int]
    # How many waits were at most each of `WAIT_BOUNDS`, and above the one before.
    waits: list[int]
    waited_seconds: float


class Counters:
    def __init__(self, client: Redis) -> None:
        self._redis = client

    def count(self, pipe: Pipeline, before: Status, job: JobRecord, change: JobChange, now: float) -> None:
        if job.status is before or job.spec.is_server:
            return
        if before is Status.RUNNING:
            pipe.hincrby(keys.ATTEMPT_COUNTS, str(change.reason or change.type))
        if job.status.has_ended:
            pipe.hincrby(keys.JOB_COUNTS, job.status.value)
        if job.status is Status.RUNNING:
            waited = max(0, now - job.queued_at)
            pipe.hincrby(keys.WAIT_COUNTS, str(next(bound for bound in WAIT_BOUNDS if waited <= bound)))
            pipe.hincrbyfloat(keys.WAIT_COUNTS, _SUM, waited)

    def totals(self) -> CounterTotals:
        with self._redis.pipeline() as pipe:
            pipe.hgetall(keys.ATTEMPT_COUNTS)
            pipe.hgetall(keys.JOB_COUNTS)
            pipe.hgetall(keys.WAIT_COUNTS)
            attempts, jobs, waits = pipe.execute()
        return CounterTotals(
            attempts_by_reason={reason: int(count) for reason, count in attempts.items()},
            jobs_by_status={status: int(count) for status, count in jobs.items()},
            waits=[int(waits.get(str(bound), 0)) for bound in WAIT_BOUNDS],
            waited_seconds=float(waits.get(_SUM, 0)),
        )
