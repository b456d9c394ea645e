"""Keeping each project's total of stored bytes true, and free of the precomputation of jobs that have succeeded."""

import logging
from contextlib import suppress

from redis import RedisError

from tuneyard.core import runs
from tuneyard.core.jobs.records import JobRecord, is_id
from tuneyard.core.redis import keys
from tuneyard.core.redis.types import Redis
from tuneyard.core.storage import Storage
from tuneyard.core.storage.outputs import is_dropped
from tuneyard.core.storage.uploads import Upload
from tuneyard.core.store.durable_store import DurableStore
from tuneyard.core.store.job_store import UnknownJobError
from tuneyard.core.store.stored_bytes import set_size

log = logging.getLogger(__name__)

_JOBS_A_ROUND = 200
# For an upload or a deletion that Redis did not hear of.
_FILES_SECONDS = 24 * 3600


class StorageUse:
    def __init__(self, storage: Storage, store: DurableStore, client: Redis) -> None:
        self._storage = storage
        self._store = store
        self._redis = client

    def totals(self) -> dict[str, int]:
        return {project: int(total) for project, total in self._redis.hgetall(keys.STORED_BYTES).items()}

    def total(self, project: str) -> int:
        return int(self._redis.hget(keys.STORED_BYTES, project) or 0)

    def note_size(self, file: Upload, size: int) -> None:
        """Files that share their bytes count as one."""
        with suppress(RedisError):
            set_size(self._redis, file.project, file.stored_as.id, size)

    def file_sizes(self, project: str) -> list[int]:
        return [int(size) for item, size in self._redis.hgetall(keys.sizes(project)).items() if is_id("file", item)]

    def measure(self) -> None:
        """The jobs that have changed; and all files, daily and after a restart of Redis."""
        self._storage.require_present()
        run, measured = self._redis.mget(keys.CHECKED_RUN, keys.FILES_MEASURED_RUN)
        if run is not None and run != measured:
            self._measure_files()
            self._redis.set(keys.FILES_MEASURED_RUN, run, ex=_FILES_SECONDS)
        # Those that a round did not finish, as when the store was being rebuilt. Measuring one twice does no harm.
        for job_id in self._redis.smembers(keys.MEASURING):
            self._redis.smove(keys.MEASURING, keys.UNMEASURED, job_id)
        for job_id in self._redis.srandmember(keys.UNMEASURED, _JOBS_A_ROUND):
            # Moved first, so that a change during the measurement asks for another.
            if self._redis.smove(keys.UNMEASURED, keys.MEASURING, job_id):
                self._measure_job(job_id)
                self._redis.srem(keys.MEASURING, job_id)

    def _measure_job(self, job_id: str) -> None:
        with suppress(UnknownJobError):
            if (job := self._store.get(job_id)).output is not None:
                artifacts = self._storage.outputs.artifacts(job)
                if any(is_dropped(job, each) for each in artifacts):
                    self._drop_precomputed(job)
                size = sum(each.bytes for each in artifacts if not is_dropped(job, each))
                set_size(self._redis, job.project, job.id, size, keys.job(job.id))

    def _drop_precomputed(self, job: JobRecord) -> None:
        """Only once storage knows of the success, or the loss of Redis would have the job go on without it."""
        if (saved := self._store.save(job.id)) is not None and saved.drops_precomputed:
            self._storage.outputs.remove(saved, [runs.PRECOMPUTED], lambda: True)

    def _measure_files(self) -> None:
        # Read first, so that a file that is uploaded meanwhile is not taken for deleted.
        counted = {item: project for project in self.totals() for item in self._redis.hkeys(keys.sizes(project))}
        files = self._storage.uploads.listed(1 << 62)
        for file in files:
            counted.pop(file.stored_as.id, None)
            set_size(self._redis, file.project, file.stored_as.id, file.bytes)
        for item, project in counted.items():
            if is_id("file", item):
                set_size(self._redis, project, item, 0)
        try:
            self._storage.uploads.mend_claims(files)
        except OSError as error:  # A full disk must not keep jobs from being measured.
            log.warning("The index of the uploads' contents is brought up to date tomorrow: %s", error)
