"""Job state in Redis. All times come from Redis's clock, which every process shares."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain
from typing import Any, NoReturn, TypeVar

import redis

from ..jobs.aliases import aliases_of, with_jobs
from ..jobs.leases import TICKET, Ticket
from ..jobs.projects import DEFAULT_PROJECT
from ..jobs.records import EventType, JobChange, JobEvent, JobRecord, Status, Waiting, is_id
from ..jobs.transitions import JobStateError
from ..redis import keys
from ..redis.connections import SOCKET_TIMEOUT_SECONDS, connect
from ..redis.types import Commands, Pipeline
from ..spec import AnySpec
from ..spec.parsing import SPEC
from ..text import printable
from . import aliases, dependencies, notifications, serialization, servers, stored_bytes, usage
from .counters import Counters
from .worker_registry import WorkerRegistry

log = logging.getLogger(__name__)

T = TypeVar("T")
Transition = Callable[..., JobChange | None]

IDEMPOTENCY_SECONDS = 7 * 24 * 3600

_MAX_EVENTS = 10_000
_SCANNED_AT_ONCE = 2_000
_SPECS_KEPT = 64
# Too frequent to be worth a write to storage each. They go there with the next change.
_MINOR_EVENTS = (EventType.PLACED, EventType.CHECKPOINTED)
ACCEPTED = JobChange(EventType.SUBMITTED, "Accepted.")


class UnknownJobError(LookupError):
    def __init__(self, job_id: str) -> None:
        super().__init__(f"There is no job {job_id[:64]!r}.")


class PlacementRaceError(Exception):
    """Another replica placed a job since the free slots were counted."""


def job_key(job_id: str) -> str:
    if not is_id("job", job_id):
        raise UnknownJobError(job_id)
    return keys.job(job_id)


def key_hash(idempotency_key: str, project: str) -> str:
    return keys.digest(f"{project} {idempotency_key}")


def _indices(job: JobRecord, status: Status | None) -> list[str]:
    models = (None, job.spec.model_options.name)
    return [keys.index(status, model, project) for model in models for project in (None, job.project)]


def _holdings(job: JobRecord) -> int:
    """Falls whenever a worker or a slot is let go."""
    return len(job.lease.present) + job.lease.slots_held if job.lease else 0


class JobStore:
    def __init__(self, url: str, timeout: float = SOCKET_TIMEOUT_SECONDS) -> None:
        self._redis = connect(url, timeout)
        self.workers = WorkerRegistry(self._redis)
        self.counters = Counters(self._redis)
        self.channels = self._redis
        self._parsed_tickets: dict[str, Ticket] = {}
        self._spec = lru_cache(_SPECS_KEPT)(self._read_spec)

    def now(self) -> float:
        return keys.now(self._redis)

    def require_writable(self) -> None:
        self._redis.delete(keys.NOTHING)

    def new_record(
        self,
        job_id: str,
        spec: AnySpec,
        idempotency_key: str | None = None,
        project: str = DEFAULT_PROJECT,
        sweep: str | None = None,
        jobs_by_alias: Mapping[str, str] = {},
    ) -> JobRecord:
        """A record with its place in the queue, and the spec's aliases resolved. It is a job once given to `add`."""
        return JobRecord(
            id=job_id,
            name=spec.name,
            project=project,
            sweep=sweep,
            submitted_aliases=aliases_of(spec),
            spec=with_jobs(spec, jobs_by_alias),
            created_at=datetime.fromtimestamp(self.now(), UTC),
            sequence=self._redis.incr(keys.SEQUENCE),
            idempotency_hash=key_hash(idempotency_key, project) if idempotency_key else None,
        )

    def add(self, job: JobRecord) -> JobRecord:
        """Enqueue `job` and return it, or return the job that has the same key, or serves the same model."""
        key = keys.idempotency(job.idempotency_hash or job.id)

        def body(pipe: Pipeline) -> JobRecord:
            if (earlier := pipe.get(key)) and (found := self._find(pipe, earlier)):
                return found
            if job.spec.is_server:
                pipe.watch(servers.key_of(job))
                if found := servers.live(pipe, servers.key_of(job), self._find):
                    return found
            dependencies.require_inputs(pipe, job, self._find)
            pipe.multi()
            if job.idempotency_hash is not None:
                pipe.set(key, job.id, ex=IDEMPOTENCY_SECONDS)
            self._enqueue(pipe, job)
            return job

        added = self._transaction(body, key)
        if added is job:
            log_event(job, ACCEPTED)
        return added

    def _enqueue(self, pipe: Pipeline, job: JobRecord) -> None:
        now = job.created_at.timestamp()
        self._record(pipe, job, ACCEPTED, now)
        self._write(pipe, job, None)
        self._note_unsaved(pipe, job, now)
        keys.wake(pipe)

    def made_with(self, idempotency_key: str, project: str) -> JobRecord | None:
        job_id = self._redis.get(keys.idempotency(key_hash(idempotency_key, project)))
        return self._find(self._redis, job_id) if job_id else None

    def server_of(self, model: str, project: str) -> JobRecord | None:
        """The unfinished job that serves it."""
        return servers.live(self._redis, keys.server(project, model), self._find)

    def servers_ended_before(self, time: float) -> list[str]:
        return self._redis.zrangebyscore(keys.ENDED_SERVERS, "-inf", time)

    def get(self, job_id: str) -> JobRecord:
        return self._find(self._redis, job_id) or self._miss(job_id)

    def _find(self, client: Commands, job_id: str) -> JobRecord | None:
        state = client.get(job_key(job_id))
        with suppress(UnknownJobError):
            return None if state is None else serialization.join(state, self._spec(job_id))
        return None

    def _read_spec(self, job_id: str) -> AnySpec:
        if (stored := self._redis.get(keys.spec(job_id))) is None:
            raise UnknownJobError(job_id)
        return SPEC.validate_json(stored)

    def _miss(self, job_id: str) -> NoReturn:
        raise UnknownJobError(job_id)

    def apply(
        self,
        job_id: str,
        transition: Transition,
        *,
        placements: int | None = None,
        other: str | None = None,
        **arguments: Any,
    ) -> JobRecord:
        """Run a function of `transitions` atomically. An offer passes the count of `placements` that it rests on.

        A change that rests on an `other` job gets that one's record, and commits only while that stays as it is.
        """

        def body(pipe: Pipeline) -> tuple[JobRecord, JobChange | None, bool]:
            job, now = self._find(pipe, job_id) or self._miss(job_id), keys.now(pipe)
            if placements is not None and int(pipe.get(keys.PLACEMENTS) or 0) != placements:
                raise PlacementRaceError
            if other is not None:
                pipe.watch(job_key(other))
                arguments["other"] = self._find(pipe, other)
            status, output, holdings = job.status, job.output, _holdings(job)
            change = transition(job, now, **arguments)
            if job.status is Status.QUEUED and status is not Status.QUEUED:
                job.requeued_at = now
            if status.has_ended and not job.status.has_ended:
                self._require_resumable(pipe, job)
            has_freed = _holdings(job) < holdings
            is_major = has_freed or job.output != output or (change is not None and change.type not in _MINOR_EVENTS)
            job.revision += is_major
            pipe.multi()
            if placements is not None:
                pipe.incr(keys.PLACEMENTS)
            if change is not None:
                self._record(pipe, job, change, now)
                self.counters.count(pipe, status, job, change, now)
                stored_bytes.note_change(pipe, job.id)
            self._write(pipe, job, status)
            if job.status.has_ended and not status.has_ended and not job.spec.is_server:
                notifications.announce_end(pipe, job, now)
            if is_major:
                self._note_unsaved(pipe, job, now)
            if has_freed or job.status is not status:
                keys.wake(pipe)
            return job, change, is_major

        watched = [] if placements is None else [keys.PLACEMENTS]
        job, change, is_major = self._transaction(body, job_key(job_id), *watched)
        if change is not None:
            log_event(job, change)
        if is_major:
            self._changed(job)
        return job

    def _require_resumable(self, pipe: Pipeline, job: JobRecord) -> None:
        for user in dependencies.users(pipe, dependencies.checkpoints_of(job.id)):
            raise JobStateError(f"{user} needs a checkpoint of {job.id}. Resume it once that has ended.")
        dependencies.require_inputs(pipe, job, self._find)

    def _require_checked(self, client: Commands) -> None:
        """Raises unless Redis's data can be trusted."""

    def _changed(self, job: JobRecord) -> None:
        """A change that should outlive Redis has been committed."""

    def _transaction(self, body: Callable[[Pipeline], T], *watched: str) -> T:
        """Unlike the client's own, this never runs `body` again after a broken connection: it may have committed."""
        while True:
            with self._redis.pipeline() as pipe:
                try:
                    pipe.watch(*watched)
                    self._require_checked(pipe)
                    result = body(pipe)
                    pipe.execute()
                    return result
                except redis.WatchError as error:
                    if isinstance(error.__context__, redis.ConnectionError | redis.TimeoutError):
                        raise error.__context__ from None

    def _write(self, pipe: Pipeline, job: JobRecord, before: Status | None) -> None:
        pipe.set(keys.job(job.id), serialization.state_of(job))
        usage.count(pipe, usage.Charge.of(job))
        if before is None:
            pipe.set(keys.spec(job.id), job.spec.model_dump_json())
            stored_bytes.note_change(pipe, job.id)
        if before is not job.status:
            dependencies.index(pipe, job, before)
            for index in _indices(job, before):
                if before is None:
                    pipe.zadd(index, {job.id: job.sequence})
                else:
                    pipe.zrem(index, job.id)
            for index in _indices(job, job.status):
                pipe.zadd(index, {job.id: job.sequence})
            if job.spec.is_server:
                servers.index(pipe, job, before, [*_indices(job, None), *_indices(job, job.status)])
        if job.status.has_ended:
            pipe.hdel(keys.TICKETS, job.id)
        else:
            pipe.hset(keys.TICKETS, job.id, TICKET.dump_json(job.ticket()))

    def _record(self, pipe: Pipeline, job: JobRecord, change: JobChange, now: float) -> None:
        time = datetime.fromtimestamp(now, UTC)
        event = JobEvent(**change._asdict(), time=time, status=job.status, attempt=job.attempt)
        pipe.xadd(keys.events(job.id), {"event": event.model_dump_json()}, maxlen=_MAX_EVENTS)
        job.events_recorded += 1

    def _note_unsaved(self, pipe: Pipeline, job: JobRecord, now: float) -> None:
        pipe.zadd(keys.UNSAVED, {f"{job.id} {job.revision}": now})

    def delete(self, job_id: str) -> None:
        def body(pipe: Pipeline) -> None:
            job, now = self._find(pipe, job_id) or self._miss(job_id), keys.now(pipe)
            if not job.status.has_ended:
                raise JobStateError(f"{job_id} is {job.status}. Cancel it, and delete it once it has ended.")
            self._require_unneeded(pipe, job_id)
            pipe.multi()
            dependencies.mark(pipe, job_id, dependencies.checkpoints_of(job_id))
            self._erase(pipe, job)
            usage.outlive_job(pipe, usage.Charge.of(job))
            pipe.zadd(keys.UNREMOVED, {job_id: now})

        self._transaction(body, job_key(job_id))

    def _require_unneeded(self, pipe: Pipeline, job_id: str) -> None:
        if names := aliases.pointing_at(pipe, job_id):
            raise JobStateError(f"{job_id} is named by {', '.join(names)}. Move or remove every such alias first.")
        for user in dependencies.users(pipe, job_id, dependencies.checkpoints_of(job_id)):
            raise JobStateError(f"{user} needs the model of {job_id}. Delete it once that has ended.")

    def mark_for_deletion(self, name: str) -> str | None:
        """Keep new jobs from naming an input of `dependencies`. If a job or an alias needs it, that instead."""

        def body(pipe: Pipeline) -> str | None:
            needing = chain(dependencies.users(pipe, name), aliases.pointing_at(pipe, name.removesuffix("@")))
            if (user := next(needing, None)) is None:
                pipe.multi()
                dependencies.mark(pipe, name)
            return user

        return self._transaction(body, keys.users(name))

    def unmark(self, name: str) -> None:
        self._redis.delete(keys.deleting(name))

    def _erase(self, pipe: Pipeline, job: JobRecord) -> None:
        pipe.delete(keys.job(job.id), keys.spec(job.id), keys.events(job.id), keys.last_saved_event(job.id))
        dependencies.forget(pipe, job)
        stored_bytes.set_size(pipe, job.project, job.id, 0)
        pipe.hdel(keys.TICKETS, job.id)
        for index in (*_indices(job, None), *_indices(job, job.status), keys.ENDED_SERVERS):
            pipe.zrem(index, job.id)

    def count_waiting(self, project: str) -> int:
        """Its jobs that are queued or paused."""
        return sum(self._redis.zcard(keys.index(status, project=project)) for status in (Status.QUEUED, Status.PAUSED))

    def newest_first(
        self, status: Status | None, below: int | None, page: int, model: str | None = None, project: str | None = None
    ) -> Iterator[JobRecord]:
        """Jobs whose sequence is `below` the given one, fetched a `page` at a time as they are consumed."""
        bound, index = "+inf" if below is None else f"({below}", keys.index(status, model, project)
        while entries := self._redis.zrevrangebyscore(index, bound, "-inf", 0, page, withscores=True):
            stored = self._redis.mget(key(job_id) for job_id, _ in entries for key in (keys.job, keys.spec))
            for job in map(serialization.parse, stored[::2], stored[1::2]):
                if job is not None and status in (None, job.status):
                    yield job
            bound = f"({int(entries[-1][1])}"

    def beginning_with(
        self, prefix: str, status: Status | None, below: int | None, model: str | None, project: str | None
    ) -> Iterator[JobRecord]:
        """As `newest_first`, for the ids that begin with `prefix`, which must hold no wildcard."""
        found = dict(self._redis.zscan_iter(keys.index(status, model, project), f"{prefix}*", _SCANNED_AT_ONCE))
        for job_id in sorted(found, key=found.__getitem__, reverse=True):
            if (below is None or found[job_id] < below) and (job := self._find(self._redis, job_id)):
                yield job

    def children(self, job_or_file_id: str, count: int) -> tuple[list[JobRecord], int]:
        """The newest of the jobs that name it, and the number of all."""
        index = keys.children(job_or_file_id)
        newest = self._redis.zrevrangebyscore(index, "+inf", "-inf", 0, count, withscores=True)
        return [job for job_id, _ in newest if (job := self._find(self._redis, job_id))], self._redis.zcard(index)

    def models(self, project: str | None) -> list[str]:
        """An index's key has only a digest of its model's name, so one job of each is read."""
        indices = self._redis.scan_iter(keys.model_indices(project), _SCANNED_AT_ONCE)
        jobs = (self._find(self._redis, job_id) for index in indices for job_id in self._redis.zrange(index, 0, 0))
        return sorted({job.spec.model_options.name for job in jobs if job})

    def events(self, job_id: str, after: str | None = None) -> list[tuple[str, JobEvent]]:
        job_key(job_id)
        return parse_events(self._redis.xrange(keys.events(job_id), "-" if after is None else f"({after}"))

    def tickets(self) -> list[Ticket]:
        """All unfinished jobs. Few change from one call to the next, and only those are parsed again."""
        known = self._parsed_tickets
        parsed = {text: known.get(text) or TICKET.validate_json(text) for text in self._redis.hvals(keys.TICKETS)}
        self._parsed_tickets = parsed
        return list(parsed.values())

    def placements(self) -> int:
        """How many offers were ever made. Read it before the tickets."""
        return int(self._redis.get(keys.PLACEMENTS) or 0)

    def turns(self) -> dict[str, float]:
        """When each project last had its turn in each of placement's queues. Losing this costs one turn at most."""
        return dict(self._redis.zrange(keys.TURNS, 0, -1, withscores=True))

    def note_turn(self, turn: str) -> None:
        self._redis.zadd(keys.TURNS, {turn: self.now()})

    def explain(self, reasons: Mapping[str, Waiting], *, instead_of: list[str] | None) -> None:
        """Say why jobs wait, and forget the reasons of the jobs in `instead_of`, or with None of all others."""
        with self._redis.pipeline() as pipe:
            if instead_of is None:
                pipe.delete(keys.WAITING)
            elif instead_of:
                pipe.hdel(keys.WAITING, *instead_of)
            if reasons:
                pipe.hset(keys.WAITING, mapping={job_id: each.model_dump_json() for job_id, each in reasons.items()})
            pipe.execute()

    def reasons(self, job_ids: list[str]) -> list[Waiting | None]:
        stored = self._redis.hmget(keys.WAITING, job_ids) if job_ids else []
        return [Waiting.model_validate_json(text) if text else None for text in stored]

    def wait_for_change(self, seconds: float) -> None:
        """Return when there may be something new to place, or after `seconds`."""
        self._redis.blpop([keys.WAKE], seconds)


def parse_events(entries: list[tuple[str, dict[str, str]]]) -> list[tuple[str, JobEvent]]:
    return [(entry_id, JobEvent.model_validate_json(fields["event"])) for entry_id, fields in entries]


def log_event(job: JobRecord, change: JobChange) -> None:
    fields = {
        "job_id": job.id,
        "project": job.project,
        "event": change.type,
        "reason": change.reason,
        "status": job.status,
        "attempt": job.attempt,
    }
    # A failure's message can quote a user's data.
    log.info("%s: %s", job.id, printable(change.message), extra={"fields": fields})
