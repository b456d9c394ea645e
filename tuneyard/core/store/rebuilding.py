"""Comparing Redis with storage after it was emptied, restarted or failed over. Any of those can bring old data."""

import logging
import secrets
from collections.abc import Iterator
from functools import partial

from pydantic_core import from_json

from ..jobs.aliases import Alias
from ..jobs.records import EventType, JobChange, JobEvent, JobRecord
from ..jobs.sweeps import SweepRecord
from ..redis import keys
from ..redis.connections import RUN_ARGUMENTS, require_checked
from ..redis.types import Pipeline
from ..storage import Storage
from ..storage.blobs import side_by_side
from . import aliases, pairing, sweep_records
from .aliases import StoredAliases
from .history import History, Snapshot
from .job_store import ACCEPTED, IDEMPOTENCY_SECONDS, JobStore
from .sweep_records import StoredSweeps

log = logging.getLogger(__name__)

_BATCH = 200
_RAISE_TO = (
    "if tonumber(redis.call('GET', KEYS[1]) or 0) < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], ARGV[1]) end"
)


class Rebuilder(JobStore):
    def __init__(self, url: str, storage: Storage, timeout: float) -> None:
        super().__init__(url, timeout)
        self._storage = storage
        self._history = History(storage)
        self._sweeps = StoredSweeps(storage)

    def rebuild_if_needed(self, lease_seconds: float) -> int:
        """Restore the jobs that storage knows better, and return how many."""
        run, checked = self._redis.eval(*RUN_ARGUMENTS)
        if run == checked:
            return 0
        pairing.pair(self._storage, self._redis)
        # Replicas share one pass's name. If Redis is emptied again, the name goes and the pass is void.
        self._redis.set(keys.CHECKING, secrets.token_hex(8), nx=True)
        name = self._redis.get(keys.CHECKING)
        self._split_old_records()
        for job_id in self._history.deleted_ids():
            if job := self._find(self._redis, job_id):
                with self._redis.pipeline() as pipe:
                    self._erase(pipe, job)
                    pipe.execute()
        restored = sum(self._restore(snapshot, lease_seconds) for snapshot in self._newer_in_storage())
        restored += self._restore_sweeps(lease_seconds)
        for alias in StoredAliases(self._storage).latest():
            self._transaction(partial(_restore_alias, alias), keys.aliases(alias.project))
        self._storage.identity.verify()

        def finish(pipe: Pipeline) -> None:
            if name is not None and pipe.get(keys.CHECKING) == name:
                now = keys.now(pipe)
                pipe.multi()
                pipe.set(keys.CHECKED_RUN, run)
                pipe.set(keys.CHECKED_AT, now)
                pipe.delete(keys.CHECKING)

        self._transaction(finish, keys.CHECKING)
        require_checked(self._redis.eval(*RUN_ARGUMENTS))
        return restored

    def _split_old_records(self) -> None:
        """The first release kept a job's spec in its record, and no index of what it needs."""

        def split(job_id: str, pipe: Pipeline) -> None:
            if not pipe.exists(keys.spec(job_id)) and (stored := pipe.get(keys.job(job_id))):
                pipe.multi()
                self._write(pipe, JobRecord.model_validate_json(stored), None)

        for batch in _batches(self._redis.zrange(keys.index(None), 0, -1)):
            for job_id in batch if self._redis.exists(*map(keys.spec, batch)) < len(batch) else ():
                self._transaction(partial(split, job_id), keys.job(job_id))

    def _newer_in_storage(self) -> Iterator[Snapshot]:
        for batch in _batches(self._history.job_ids()):
            in_redis = zip(batch, self._redis.mget(map(keys.job, batch)), strict=True)
            yield from filter(None, side_by_side(lambda pair: self._if_newer(*pair), in_redis))

    def _if_newer(self, job_id: str, in_redis: str | None) -> Snapshot | None:
        revisions = self._history.revisions(job_id)
        if not revisions or (in_redis and from_json(in_redis)["revision"] >= revisions[-1]):
            return None
        if snapshot := self._history.read(job_id):
            snapshot.job.revision = revisions[-1]
        else:
            log.error("%s cannot be restored: no file of its history can be read.", job_id)
        return snapshot

    def _restore(self, snapshot: Snapshot, lease_seconds: float) -> bool:
        def body(pipe: Pipeline) -> bool:
            job = snapshot.job.model_copy(deep=True)
            current, now = self._find(pipe, job.id), keys.now(pipe)
            if current is not None and current.revision >= job.revision:
                return False
            # In this order: a deletion leaves its mark in storage before it takes the one in Redis away.
            if pipe.zscore(keys.UNREMOVED, job.id) is not None or self._history.is_deleted(job.id):
                return False
            pipe.multi()
            if current is not None:
                self._erase(pipe, current)
            pipe.eval(_RAISE_TO, 1, keys.SEQUENCE, job.sequence)
            if job.idempotency_hash and (left := int(job.created_at.timestamp() + IDEMPOTENCY_SECONDS - now)) > 0:
                pipe.set(keys.idempotency(job.idempotency_hash), job.id, ex=left)
            for event_id, event in snapshot.events:
                pipe.xadd(keys.events(job.id), {"event": event.model_dump_json()}, id=event_id)
                pipe.set(keys.last_saved_event(job.id), event_id)
            if not job.status.has_ended:
                # The lease stands, so that an attempt that is alive just goes on.
                for member in job.lease.members if job.lease else ():
                    member.expires_at = now + lease_seconds
                job.leases_given += 1  # An offer may have been made that storage never heard of.
                self._record(pipe, job, JobChange(EventType.RESTORED, "Restored from storage."), now)
            self._write(pipe, job, None)
            return True

        return self._transaction(body, keys.job(snapshot.job.id))

    def _restore_sweeps(self, lease_seconds: float) -> int:
        """After the jobs. Returns how many members it had to add to those."""
        # In this order: a sweep reaches storage before Redis.
        in_redis, stored = self._redis.zrange(keys.sweeps(None), 0, -1), self._sweeps.ids()
        for sweep_id in set(in_redis).difference(stored):
            if deleted := sweep_records.find(self._redis, sweep_id):
                with self._redis.pipeline() as pipe:
                    sweep_records.erase(pipe, deleted)
                    pipe.execute()
        sweeps = filter(None, side_by_side(self._sweeps.read, set(stored).difference(in_redis)))
        added = sum(self._restore_sweep(sweep, lease_seconds) for sweep in sweeps)
        marked = set(self._sweeps.cancellations.names()).intersection(stored)
        # A cancellation that Redis alone knows of is over, or was never answered.
        for sweep_id in set(self._redis.zrange(keys.CANCELLING, 0, -1)) - marked:
            self._redis.zrem(keys.CANCELLING, sweep_id)
        if marked:
            self._redis.zadd(keys.CANCELLING, dict.fromkeys(marked, 0))
        return added

    def _restore_sweep(self, sweep: SweepRecord, lease_seconds: float) -> int:
        """It was accepted if any member was. Those that its API did not live to save begin as they were submitted."""
        states = zip(sweep.job_ids, self._redis.mget(map(keys.job, sweep.job_ids)), strict=True)
        missing = [job_id for job_id, state in states if state is None]
        if missing == sweep.job_ids and not any(map(self._history.is_deleted, missing)):
            return 0
        added = 0
        for job in side_by_side(self._storage.accepted_job, missing):
            if job is not None and not self._history.revisions(job.id):
                job.events_recorded = 1
                event = JobEvent(**ACCEPTED._asdict(), time=job.created_at, status=job.status, attempt=0)
                snapshot = Snapshot(job=job, events=[(f"{job.created_at.timestamp() * 1000:.0f}-0", event)])
                self._history.write(snapshot)
                added += self._restore(snapshot, lease_seconds)
        now = self.now()
        with self._redis.pipeline() as pipe:
            pipe.eval(_RAISE_TO, 1, keys.SEQUENCE, sweep.sequence)
            sweep_records.write(pipe, sweep, now)
            pipe.execute()
        return added


def _restore_alias(alias: Alias, pipe: Pipeline) -> None:
    current = aliases.find(pipe, alias.project, alias.name)
    if current is None or current.revision < alias.revision:
        pipe.multi()
        aliases.write(pipe, alias, current)


def _batches(job_ids: list[str]) -> Iterator[list[str]]:
    return (job_ids[start : start + _BATCH] for start in range(0, len(job_ids), _BATCH))
