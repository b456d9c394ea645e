"""One stage of one job on this worker, from the claim to the release of its lease."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from redis import RedisError

from tuneyard.core import transitions
from tuneyard.core.errors import ErrorCode, Failure
from tuneyard.core.files import remove_folder
from tuneyard.core.jobs import JobRecord, Lease, WorkerRecord
from tuneyard.core.launch import RankGroup
from tuneyard.core.locations import Locator
from tuneyard.core.runs import Advanced, Failed, Outcome, RunRequest, Stage
from tuneyard.core.settings import Settings
from tuneyard.core.spec_parsing import SpecError
from tuneyard.core.storage import Storage
from tuneyard.core.store import JobStore, UnknownJobError
from tuneyard.core.transitions import StaleLeaseError
from tuneyard.worker.environment import rank_environment

log = logging.getLogger(__name__)

T = TypeVar("T")

_RENEW_EVERY_SECONDS = 0.5
_CANCEL_GRACE_SECONDS = 15


@dataclass(frozen=True)
class Host:
    """What all of a worker's attempts share."""

    record: WorkerRecord
    settings: Settings
    store: JobStore
    storage: Storage
    is_draining: Callable[[], bool]


def take_up_offer(host: Host, job_id: str, token: int) -> None:
    if host.is_draining():
        return
    try:
        job = host.store.apply(
            job_id, transitions.claim, token=token, worker=host.record.name, seconds=host.settings.lease_seconds
        )
        assert job.lease is not None
        log.info("%s: claimed to %s", job_id, job.lease.stage)
        ended = _Attempt(host, job, job.lease).run()
        log.info("%s: released, and now %s", job_id, ended.status)
    except (StaleLeaseError, UnknownJobError) as error:
        log.info("%s: %s", job_id, error)
    except RedisError as error:
        log.warning("%s: Redis is out of reach, so the lease is left to expire: %s", job_id, error)


class _Attempt:
    def __init__(self, host: Host, job: JobRecord, lease: Lease) -> None:
        self._host = host
        self._job = job
        self._lease = lease
        self._advanced: Advanced | None = None
        self._checkpoint_step: int | None = None

    def run(self) -> JobRecord:
        outcome: Outcome
        try:
            outcome = self._supervise(self._request())
        except SpecError as error:
            outcome = Failed(failure=Failure(code=ErrorCode.INVALID_SPEC, message=str(error)))
        except OSError as error:
            log.exception("%s: the trainer could not be started", self._job.id)
            message = f"The worker could not start the trainer ({error.strerror}). Check its storage and its log."
            outcome = Failed(failure=Failure(code=ErrorCode.TRAINER_CRASHED, message=message))
        self._insist(self._renew)
        return self._insist(
            lambda: self._host.store.apply(self._job.id, transitions.release, token=self._lease.token, outcome=outcome)
        )

    def _request(self) -> RunRequest:
        host, job, trains = self._host, self._job, self._lease.stage is Stage.TRAIN
        return RunRequest(
            stage=self._lease.stage,
            spec=job.spec,
            locations=self._insist(lambda: Locator(host.settings, host.storage, host.store).locate(job.spec)),
            output=self._begin_output(str(job.attempt) if trains else f"prepare-{self._lease.token}"),
            cache=host.settings.cache_settings.model_copy(update={"refresh": False} if trains else {}),
            device="cuda" if trains and host.record.gpus else "cpu",
            may_start_over=not trains,
        )

    def _begin_output(self, name: str) -> Path:
        storage = self._host.storage
        earlier, output = storage.output(self._job), storage.attempt_folder(self._job, name)
        try:
            self._while_renewing(lambda: storage.begin_attempt(self._job, name))
        except (StaleLeaseError, OSError):
            remove_folder(output)
            raise
        self._insist(lambda: self._renew(output=name))
        if earlier is not None:
            self._while_renewing(lambda: remove_folder(earlier))
        return output

    def _while_renewing(self, work: Callable[[], object]) -> None:
        """Without hard links, copying checkpoints can take far longer than a lease."""
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(work)
            while not wait([future], _RENEW_EVERY_SECONDS).done:
                self._insist(self._renew)
            future.result()

    def _supervise(self, request: RunRequest) -> Outcome:
        settings, gpus = self._host.settings, self._host.record.gpus
        gpu_ids = [gpus[slot].id for slot in self._lease.slots] if gpus else []
        with RankGroup(request, rank_environment(os.environ, settings.pass_env), gpu_ids) as ranks:
            renewed_at = time.monotonic()
            while ranks.running:
                for update in ranks.poll(0.1):
                    if isinstance(update, Advanced):
                        self._advanced = update
                    else:
                        self._checkpoint_step = update.step
                if self._host.is_draining():
                    ranks.stop(settings.stop_grace_seconds)
                if time.monotonic() - renewed_at < _RENEW_EVERY_SECONDS:
                    continue
                try:
                    job = self._renew()
                except RedisError:
                    # The job may be given to another worker meanwhile, so the ranks wait until we know.
                    ranks.freeze(True)
                    job = self._insist(self._renew)
                    ranks.freeze(False)
                renewed_at = time.monotonic()
                if job.cancel_requested:
                    ranks.stop(_CANCEL_GRACE_SECONDS)
            return ranks.outcome()

    def _renew(self, output: str | None = None) -> JobRecord:
        return self._host.store.apply(
            self._job.id,
            transitions.renew,
            token=self._lease.token,
            seconds=self._host.settings.lease_seconds,
            output=output,
            advanced=self._advanced,
            checkpoint_step=self._checkpoint_step,
        )

    def _insist(self, action: Callable[[], T]) -> T:
        """Wait out a Redis outage, unless the worker is shutting down."""
        while True:
            try:
                return action()
            except RedisError as error:
                if self._host.is_draining():
                    raise
                log.warning("%s: waiting for Redis: %s", self._job.id, error)
                time.sleep(1)
