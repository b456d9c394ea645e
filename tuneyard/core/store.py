"""Job and worker state in Redis. All times come from Redis's clock, which every process shares."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tuneyard.core.jobs import EventType, JobEvent, JobRecord, Status, Ticket, WorkerRecord, is_id
from tuneyard.core.spec import Spec
from tuneyard.core.transitions import ConflictError, Happened

SOCKET_TIMEOUT_SECONDS = 5

_SEQUENCE = "tuneyard:sequence"
_TICKETS = "tuneyard:tickets"
_WORKERS = "tuneyard:workers"
_PLACEMENTS = "tuneyard:placements"
_WAKE = "tuneyard:wake"
_MAX_EVENTS = 10_000
_IDEMPOTENCY_SECONDS = 7 * 24 * 3600


class UnknownJobError(LookupError):
    def __init__(self, job_id: str) -> None:
        super().__init__(f"There is no job {job_id[:64]!r}.")


class PlacementRaceError(Exception):
    """Another replica placed a job since the free slots were counted."""


def _job_key(job_id: str) -> str:
    if not is_id("job", job_id):
        raise UnknownJobError(job_id)
    return f"tuneyard:job:{job_id}"


def _events_key(job_id: str) -> str:
    return f"{_job_key(job_id)}:events"


def _index_key(status: Status | None) -> str:
    return f"tuneyard:jobs:{status or 'all'}"


def _now(client: Any) -> float:
    seconds, microseconds = client.time()
    return float(seconds + microseconds / 1e6)


def _load(client: Any, job_id: str) -> JobRecord:
    stored = client.get(_job_key(job_id))
    if stored is None:
        raise UnknownJobError(job_id)
    return JobRecord.model_validate_json(stored)


class JobStore:
    def __init__(self, url: str) -> None:
        # The client's own retries could repeat a write whose answer was lost, and would delay every 503.
        self._redis: Any = redis.Redis.from_url(
            url,
            decode_responses=True,
            socket_timeout=SOCKET_TIMEOUT_SECONDS,
            socket_connect_timeout=2,
            retry=Retry(NoBackoff(), 0),
        )

    def now(self) -> float:
        return _now(self._redis)

    def uptime(self) -> float:
        return float(self._redis.info("server")["uptime_in_seconds"])

    def new_record(self, job_id: str, spec: Spec) -> JobRecord:
        """A record with its place in the queue. It is a job once it is given to `add`."""
        created = datetime.fromtimestamp(self.now(), UTC)
        return JobRecord(id=job_id, name=spec.name, spec=spec, created_at=created, sequence=self._redis.incr(_SEQUENCE))

    def add(self, job: JobRecord, idempotency_hash: str | None = None) -> JobRecord:
        """Enqueue `job` and return it, or return the job that an earlier request with the same key made."""
        key = f"tuneyard:idempotency:{idempotency_hash or job.id}"

        def body(pipe: Any) -> JobRecord:
            if earlier := pipe.get(key):
                with suppress(UnknownJobError):
                    return _load(pipe, earlier)
            pipe.multi()
            if idempotency_hash is not None:
                pipe.set(key, job.id, ex=_IDEMPOTENCY_SECONDS)
            pipe.zadd(_index_key(None), {job.id: job.sequence})
            self._write(pipe, job, None, (EventType.SUBMITTED, "Accepted."), job.created_at.timestamp())
            return job

        return self._transaction(body, key)

    def get(self, job_id: str) -> JobRecord:
        return _load(self._redis, job_id)

    def apply(
        self, job_id: str, transition: Callable[..., Happened], *, placements: int | None = None, **arguments: Any
    ) -> JobRecord:
        """Run a function of `transitions` atomically. An offer passes the count of `placements` that it rests on."""

        def body(pipe: Any) -> JobRecord:
            job, now = _load(pipe, job_id), _now(pipe)
            if placements is not None and int(pipe.get(_PLACEMENTS) or 0) != placements:
                raise PlacementRaceError
            before = job.status
            happened = transition(job, now, **arguments)
            pipe.multi()
            if placements is not None:
                pipe.incr(_PLACEMENTS)
            self._write(pipe, job, before, happened, now)
            return job

        return self._transaction(body, _job_key(job_id), *([] if placements is None else [_PLACEMENTS]))

    def _transaction(self, body: Callable[[Any], JobRecord], *watched: str) -> JobRecord:
        return self._redis.transaction(body, *watched, value_from_callable=True)  # type: ignore[no-any-return]

    def _write(self, pipe: Any, job: JobRecord, before: Status | None, happened: Happened, now: float) -> None:
        pipe.set(_job_key(job.id), job.model_dump_json())
        if before is not job.status:
            if before is not None:
                pipe.zrem(_index_key(before), job.id)
            pipe.zadd(_index_key(job.status), {job.id: job.sequence})
        if job.status.has_ended:
            pipe.hdel(_TICKETS, job.id)
        else:
            pipe.hset(_TICKETS, job.id, job.ticket().model_dump_json())
        if happened is not None:
            time = datetime.fromtimestamp(now, UTC)
            event = JobEvent(type=happened[0], message=happened[1], time=time, status=job.status, attempt=job.attempt)
            pipe.xadd(_events_key(job.id), {"event": event.model_dump_json()}, maxlen=_MAX_EVENTS)
            if job.lease is None:
                self._wake(pipe)

    def delete(self, job_id: str) -> None:
        def body(pipe: Any) -> JobRecord:
            job = _load(pipe, job_id)
            if not job.status.has_ended:
                raise ConflictError(f"{job_id} is {job.status}. Cancel it, and delete it once it has ended.")
            for ticket in self.tickets():
                if ticket.after == job_id:
                    raise ConflictError(f"{job_id} is the model of {ticket.job_id}. Delete it once that has ended.")
            pipe.multi()
            pipe.delete(_job_key(job_id), _events_key(job_id))
            pipe.zrem(_index_key(None), job_id)
            pipe.zrem(_index_key(job.status), job_id)
            return job

        self._transaction(body, _job_key(job_id), _index_key(None))

    def newest_first(self, status: Status | None, below: int | None, page: int) -> Iterator[JobRecord]:
        """Jobs whose sequence is `below` the given one, fetched a `page` at a time as they are consumed."""
        bound = "+inf" if below is None else f"({below}"
        while entries := self._redis.zrevrangebyscore(_index_key(status), bound, "-inf", 0, page, withscores=True):
            for stored in self._redis.mget(_job_key(job_id) for job_id, _ in entries):
                if stored is not None and status in (None, (job := JobRecord.model_validate_json(stored)).status):
                    yield job
            bound = f"({int(entries[-1][1])}"

    def events(self, job_id: str, after: str | None = None) -> list[tuple[str, JobEvent]]:
        entries = self._redis.xrange(_events_key(job_id), "-" if after is None else f"({after}")
        return [(entry_id, JobEvent.model_validate_json(fields["event"])) for entry_id, fields in entries]

    def tickets(self) -> list[Ticket]:
        return [Ticket.model_validate_json(stored) for stored in self._redis.hvals(_TICKETS)]

    def placements(self) -> int:
        """How many offers were ever made. Read it before the tickets."""
        return int(self._redis.get(_PLACEMENTS) or 0)

    def wait_for_change(self, seconds: float) -> None:
        """Return when there may be something new to place, or after `seconds`."""
        self._redis.blpop([_WAKE], seconds)

    def _wake(self, pipe: Any) -> None:
        pipe.lpush(_WAKE, 1)
        pipe.ltrim(_WAKE, 0, 0)

    def announce(self, worker: WorkerRecord) -> None:
        seen = worker.model_copy(update={"seen_at": datetime.fromtimestamp(self.now(), UTC)})
        if self._redis.hset(_WORKERS, worker.name, seen.model_dump_json()):
            self._wake(self._redis)

    def withdraw(self, worker_name: str) -> None:
        self._redis.hdel(_WORKERS, worker_name)

    def workers(self, seen_within: float) -> list[WorkerRecord]:
        """The live workers. The others are forgotten until they announce themselves again."""
        now, live = self.now(), []
        for worker in map(WorkerRecord.model_validate_json, self._redis.hvals(_WORKERS)):
            if now - worker.seen_at.timestamp() <= seen_within:
                live.append(worker)
            else:
                self.withdraw(worker.name)
        return sorted(live, key=lambda worker: worker.name)
