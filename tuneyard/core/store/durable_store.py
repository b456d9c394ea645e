"""The job store that the service and the workers use: Redis, followed by a copy in storage."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

from redis import RedisError

from ..jobs.projects import DEFAULT_PROJECT
from ..jobs.records import JobRecord
from ..jobs.reruns import REPEATED
from ..jobs.transitions import JobStateError
from ..provenance import Recorded
from ..redis import keys
from ..redis.connections import RUN_ARGUMENTS, SOCKET_TIMEOUT_SECONDS, RebuildingError, connect, require_checked
from ..redis.types import Commands
from ..spec import AnySpec
from ..storage import Storage
from . import notifications, pairing, serialization
from .history import History, Snapshot
from .job_store import JobStore, parse_events
from .rebuilding import Rebuilder

log = logging.getLogger(__name__)

_BATCH = 200


class DurableStore(JobStore):
    """It raises `RebuildingError` until Redis has been compared with storage. Its `workers` do not wait for that."""

    def __init__(
        self, url: str, storage: Storage, timeout: float = SOCKET_TIMEOUT_SECONDS, bucket_wait_seconds: float = 1
    ) -> None:
        super().__init__(url, timeout)
        self._unchecked, self._redis = self._redis, connect(url, timeout, only_checked=True)
        self._storage = storage
        self._history = History(storage)
        self._rebuilder = Rebuilder(url, storage, timeout)
        self._bucket_wait_seconds = bucket_wait_seconds
        self._overdue: threading.Thread | None = None
        self._warned: set[str] = set()  # Of what is left undone, which is tried again every second.

    def pair_storage(self) -> None:
        pairing.pair(self._storage, self._unchecked)

    def follow_storage(self) -> None:
        pairing.follow(self._storage, self._unchecked)

    def rebuild_if_needed(self, lease_seconds: float) -> int:
        """Returns how many jobs were restored."""
        return self._rebuilder.rebuild_if_needed(lease_seconds)

    def uptime(self) -> float:
        """No lease could be renewed before the comparison."""
        return self.now() - float(self._redis.get(keys.CHECKED_AT) or "inf")

    def require_whole(self) -> None:
        self._require_checked(self._redis)

    def _require_checked(self, client: Commands) -> None:
        require_checked(client.eval(*RUN_ARGUMENTS))

    def get(self, job_id: str) -> JobRecord:
        self.require_whole()
        return super().get(job_id)

    def _miss(self, job_id: str) -> NoReturn:
        # Asked together, or a rebuild that ends in between would make a restored job look deleted.
        with self._redis.pipeline() as pipe:
            pipe.eval(*RUN_ARGUMENTS)
            pipe.exists(keys.job(job_id))
            run, is_back = pipe.execute()
        require_checked(run)
        if is_back:
            raise RebuildingError
        super()._miss(job_id)

    def submit(
        self,
        job_id: str,
        spec: AnySpec,
        idempotency_key: str | None,
        project: str = DEFAULT_PROJECT,
        jobs_by_alias: Mapping[str, str] = {},
        repeats: tuple[str, Recorded] | None = None,
    ) -> JobRecord:
        """The new job, or the one that the key has already made. Either is in storage by the time it is returned.

        A rerun `repeats` a job, given by its id and what it recorded of its inputs.
        """
        self.require_whole()
        self._storage.require_present()
        new = self.new_record(job_id, spec, idempotency_key, project, None, jobs_by_alias)
        try:
            if repeats is not None:
                new.rerun_of = repeats[0]
                self._storage.job(new.id).write(REPEATED, repeats[1].model_dump_json())
            self._storage.add_job(new)
            job = self.add(new)
        except (OSError, JobStateError):
            with suppress(OSError):
                self._storage.remove_job(new.id)
            raise
        if job.id != new.id:
            self._storage.remove_job(new.id)
        self.save(job.id)
        self._redis.zrem(keys.UNSAVED, f"{job.id} {new.revision}")
        return job

    def _changed(self, job: JobRecord) -> None:
        self._briefly(lambda: self._try_to_save(f"{job.id} {job.revision}"))

    def _briefly(self, work: Callable[[], None]) -> None:
        """A bucket that does not answer must hold up no lease and no placement. `catch_up` does what is skipped."""
        if not self._storage.is_remote:
            work()
        elif self._overdue is None or not self._overdue.is_alive():
            thread = threading.Thread(target=work, name="saving", daemon=True)
            thread.start()
            thread.join(self._bucket_wait_seconds)
            if thread.is_alive():
                self._overdue = thread

    def _try_to_save(self, entry: str) -> None:
        """A full disk must not keep a job from failing, or from being cancelled."""
        job_id = entry.partition(" ")[0]
        try:
            self.save(job_id)
            self._redis.zrem(keys.UNSAVED, entry)
        except (OSError, RedisError) as error:
            self._warn_once(f"{job_id}: its state is not yet in storage", error)

    def _warn_once(self, message: str, error: Exception) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s: %s", message, error)

    def save(self, job_id: str) -> JobRecord | None:
        """Bring storage up to date with a job, and return what it now has."""
        self._storage.require_present()
        saved = self._redis.get(keys.last_saved_event(job_id))
        with self._redis.pipeline() as pipe:
            pipe.mget(keys.job(job_id), keys.spec(job_id))
            pipe.xrange(keys.events(job_id), f"({saved or '0-0'}")
            pipe.hgetall(keys.unsaved_notifications(job_id))
            stored, entries, ends = pipe.execute()
        # First, so that no job is restored as ended without its notification.
        for notification_id, notification in ends.items():
            self._storage.records(notifications.RECORDS).write(notification_id, notification)
            self._redis.hdel(keys.unsaved_notifications(job_id), notification_id)
        job = serialization.parse(*stored)
        if job is not None and self._history.write(Snapshot(job=job, events=parse_events(entries))) and entries:
            self._redis.set(keys.last_saved_event(job_id), entries[-1][0])
        return job

    def delete(self, job_id: str) -> None:
        self._storage.require_present()
        super().delete(job_id)
        self._remove(job_id)

    def _remove(self, job_id: str) -> None:
        self._storage.require_present()
        if self._history.delete(job_id):
            with suppress(RedisError):  # Its disk may be full. Then `catch_up` comes by again.
                self._redis.zrem(keys.UNREMOVED, job_id)

    def catch_up(self, saving_seconds: float = 3) -> None:
        """Finish the writes to storage that a dead process, or a full disk, left undone.

        Whoever makes a change also saves it. After `saving_seconds`, they are taken to have died in between.
        """
        before = self.now() - saving_seconds
        unsaved = self._redis.zrangebyscore(keys.UNSAVED, "-inf", before, 0, _BATCH)
        unremoved = self._redis.zrangebyscore(keys.UNREMOVED, "-inf", before, 0, _BATCH)

        def finish() -> None:
            for entry in unsaved:
                self._try_to_save(entry)
            for job_id in unremoved:
                try:
                    self._remove(job_id)
                except (OSError, RedisError) as error:
                    self._warn_once(f"{job_id}: its files are not yet deleted", error)

        if unsaved or unremoved:
            self._briefly(finish)
        else:
            self._warned.clear()
