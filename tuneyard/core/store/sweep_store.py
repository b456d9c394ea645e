"""The service's store: jobs, and the sweeps that make and end them together."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from ..jobs import transitions
from ..jobs.projects import LimitReachedError
from ..jobs.records import CancelCode, CancelReason, JobRecord, Status, new_id
from ..jobs.sweep_request import Planned, SweepRequest
from ..jobs.sweeps import Member, SweepRecord
from ..jobs.transitions import JobStateError
from ..redis import keys
from ..redis.connections import RUN_ARGUMENTS, RebuildingError, require_checked
from ..redis.types import Pipeline
from ..storage.blobs import side_by_side
from . import dependencies, serialization, sweep_records
from .alias_store import AliasStore
from .job_store import ACCEPTED, UnknownJobError, key_hash, log_event
from .sweep_records import StoredSweeps

_WITH_SWEEP = CancelReason(code=CancelCode.SWEEP_CANCELLED, message="Its sweep was cancelled.")


class UnknownSweepError(LookupError):
    def __init__(self, sweep_id: str) -> None:
        super().__init__(f"There is no sweep {sweep_id[:64]!r}.")


class SweepStore(AliasStore):
    @property
    def _stored(self) -> StoredSweeps:
        return StoredSweeps(self._storage)

    def submit_sweep(
        self,
        request: SweepRequest,
        members: Sequence[Planned],
        idempotency_key: str | None,
        project: str,
        check_queue: Callable[[int], None],
        jobs_by_alias: Mapping[str, str] = {},
    ) -> SweepRecord:
        """The new sweep, or the one that the key has already made. `check_queue` is given the waiting jobs' number.

        Storage first gets all that a rebuild needs to complete it. Then one transaction queues every member.
        """
        self.require_whole()
        self._storage.require_present()
        sweep_id = new_id("sweep")
        jobs = [self.new_record(new_id("job"), spec, None, project, sweep_id, jobs_by_alias) for _, spec in members]
        new = SweepRecord(
            id=sweep_id,
            name=request.title,
            project=project,
            varied=list(request.vary),
            stop_early=request.rule,
            created_at=datetime.fromtimestamp(self.now(), UTC),
            sequence=jobs[0].sequence,
            members=[Member(id=job.id, values=values) for job, (values, _) in zip(jobs, members, strict=True)],
            idempotency_hash=key_hash(idempotency_key, project) if idempotency_key else None,
            request_hash=request.digest,
        )
        try:
            side_by_side(self._storage.add_job, jobs)
            self._stored.records.write(new.id, new.model_dump_json())
            sweep = self._add_sweep(new, jobs, check_queue)
        except (OSError, JobStateError, LimitReachedError):
            self._discard(new)
            raise
        if sweep is not new:
            self._discard(new)
        self.save_sweep(sweep)
        return sweep

    def _add_sweep(self, sweep: SweepRecord, jobs: list[JobRecord], check_queue: Callable[[int], None]) -> SweepRecord:
        key = keys.sweep_idempotency(sweep.idempotency_hash or sweep.id)
        waiting = [keys.index(status, project=sweep.project) for status in (Status.QUEUED, Status.PAUSED)]
        # Most members have the same inputs.
        by_inputs = {(*job.spec.file_names, *job.spec.model_names): job for job in jobs}

        def body(pipe: Pipeline) -> SweepRecord:
            if (earlier := pipe.get(key)) and (found := sweep_records.find(pipe, earlier)):
                return found
            for job in by_inputs.values():
                dependencies.require_inputs(pipe, job, self._find)
            pipe.watch(*waiting)
            check_queue(sum(map(pipe.zcard, waiting)))
            pipe.multi()
            for job in jobs:
                self._enqueue(pipe, job.model_copy())
            sweep_records.write(pipe, sweep, sweep.created_at.timestamp())
            return sweep

        added = self._transaction(body, key)
        for job in jobs if added is sweep else ():
            log_event(job, ACCEPTED)
        return added

    def _discard(self, sweep: SweepRecord) -> None:
        with suppress(OSError):
            self._stored.records.delete(sweep.id)
            side_by_side(self._storage.remove_job, sweep.job_ids)

    def save_sweep(self, sweep: SweepRecord) -> None:
        """Bring storage up to date with its members."""
        saved = [job for job in side_by_side(self.save, sweep.job_ids) if job]
        if not self._redis.exists(keys.sweep(sweep.id)):  # Redis has lost it meanwhile, and storage may not have it.
            raise RebuildingError
        if saved:
            self._redis.zrem(keys.UNSAVED, *(f"{job.id} 1" for job in saved))

    def sweep_made_with(self, idempotency_key: str, project: str) -> SweepRecord | None:
        sweep_id = self._redis.get(keys.sweep_idempotency(key_hash(idempotency_key, project)))
        return sweep_records.find(self._redis, sweep_id) if sweep_id else None

    def sweep(self, sweep_id: str) -> SweepRecord:
        self.require_whole()
        if (sweep := sweep_records.find(self._redis, sweep_id)) is None:
            self.require_whole()
            raise UnknownSweepError(sweep_id)
        return sweep

    def newest_sweeps(self, project: str | None, below: int | None, count: int) -> list[SweepRecord]:
        self.require_whole()
        bound = "+inf" if below is None else f"({below}"
        entries = self._redis.zrevrangebyscore(keys.sweeps(project), bound, "-inf", 0, count, withscores=True)
        return [sweep for sweep_id, _ in entries if (sweep := sweep_records.find(self._redis, sweep_id))]

    def members(self, sweep: SweepRecord) -> list[JobRecord]:
        """As of one moment, and without those that were deleted."""
        with self._redis.pipeline() as pipe:
            pipe.mget(key(job_id) for job_id in sweep.job_ids for key in (keys.job, keys.spec))
            pipe.eval(*RUN_ARGUMENTS)
            stored, run = pipe.execute()
        require_checked(run)
        return [job for job in map(serialization.parse, stored[::2], stored[1::2]) if job]

    def cancel_sweep(self, sweep: SweepRecord) -> None:
        """The wish is noted first, so that any replica finishes what this one begins.

        One transaction would have to watch every member, and running ones change twice a second.
        """
        self._redis.zadd(keys.CANCELLING, {sweep.id: self.now()})
        with suppress(OSError):  # A full disk must not keep it from being cancelled.
            self._stored.cancellations.write(sweep.id, b"")
        self._cancel_members(sweep)

    def finish_cancellations(self, cancelling_seconds: float = 3) -> None:
        """After `cancelling_seconds`, whoever began one is taken to have died."""
        self.require_whole()
        for sweep_id in self._redis.zrangebyscore(keys.CANCELLING, "-inf", self.now() - cancelling_seconds):
            if sweep := sweep_records.find(self._redis, sweep_id):
                self._cancel_members(sweep)

    def _cancel_members(self, sweep: SweepRecord) -> None:
        # The waiting ones first, or they would take the slots that the others give up.
        for job in sorted(self.members(sweep), key=lambda job: job.status is Status.RUNNING):
            if not job.status.has_ended:
                with suppress(JobStateError, UnknownJobError):
                    self.apply(job.id, transitions.cancel, reason=_WITH_SWEEP)
        with suppress(OSError):  # It is tried again in the background.
            self._stored.cancellations.delete(sweep.id)
            self._redis.zrem(keys.CANCELLING, sweep.id)

    def delete_sweep(self, sweep: SweepRecord) -> None:
        """Its members go first, so that whatever a failure leaves is still a sweep that can be deleted."""
        jobs = self.members(sweep)
        if unfinished := next((job for job in jobs if not job.status.has_ended), None):
            raise JobStateError(
                f"{unfinished.id} is {unfinished.status}. Cancel {sweep.id}, and delete it once it has ended."
            )
        with self._redis.pipeline() as pipe:
            for job in jobs:
                self._require_unneeded(pipe, job.id)
        for job in jobs:
            with suppress(UnknownJobError):
                self.delete(job.id)
        self._stored.cancellations.delete(sweep.id)
        self._stored.records.delete(sweep.id)
        with self._redis.pipeline() as pipe:
            sweep_records.erase(pipe, sweep)
            pipe.execute()
