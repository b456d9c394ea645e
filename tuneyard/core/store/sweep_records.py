"""Where sweeps are kept.

records/sweeps/<id>               its record, written before Redis learns of it
records/cancelled-sweeps/<id>     marks a cancellation that has yet to reach every member
"""

import logging
from dataclasses import dataclass

from ..jobs.records import is_id
from ..jobs.sweeps import SweepRecord
from ..redis import keys
from ..redis.types import Commands, Pipeline
from ..storage import Storage
from ..storage.blobs import Blobs
from .job_store import IDEMPOTENCY_SECONDS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredSweeps:
    storage: Storage

    @property
    def records(self) -> Blobs:
        return self.storage.records("sweeps")

    @property
    def cancellations(self) -> Blobs:
        return self.storage.records("cancelled-sweeps")

    def ids(self) -> list[str]:
        return [name for name in self.records.names() if is_id("sweep", name)]

    def read(self, sweep_id: str) -> SweepRecord | None:
        stored = self.records.read(sweep_id)
        try:
            return None if stored is None else SweepRecord.model_validate_json(stored)
        except ValueError:
            log.error("records/sweeps/%s is damaged, or from a newer release. Its jobs are kept.", sweep_id)
            return None


def find(client: Commands, sweep_id: str) -> SweepRecord | None:
    stored = client.get(keys.sweep(sweep_id)) if is_id("sweep", sweep_id) else None
    return None if stored is None else SweepRecord.model_validate_json(stored)


def write(pipe: Pipeline, sweep: SweepRecord, now: float) -> None:
    pipe.set(keys.sweep(sweep.id), sweep.model_dump_json())
    for project in (None, sweep.project):
        pipe.zadd(keys.sweeps(project), {sweep.id: sweep.sequence})
    if sweep.idempotency_hash and (left := int(sweep.created_at.timestamp() + IDEMPOTENCY_SECONDS - now)) > 0:
        pipe.set(keys.sweep_idempotency(sweep.idempotency_hash), sweep.id, ex=left)


def erase(pipe: Pipeline, sweep: SweepRecord) -> None:
    pipe.delete(keys.sweep(sweep.id))
    for index in (keys.sweeps(None), keys.sweeps(sweep.project), keys.CANCELLING):
        pipe.zrem(index, sweep.id)
