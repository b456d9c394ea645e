"""This worker's part in a lease: claiming it, keeping it, and giving it up."""

import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from redis import RedisError
from tenacity import Retrying, retry_if_exception, wait_fixed

from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.leases import Lease, Member, StopReason
from tuneyard.core.jobs.records import JobChange, JobRecord
from tuneyard.core.jobs.transitions import StaleLeaseError
from tuneyard.core.runs import JobWarning, Outcome
from tuneyard.core.storage.retry_budget import RetryBudget
from tuneyard.core.storage.s3_client import S3Error, S3UnreachableError
from tuneyard.core.store.job_store import Transition, UnknownJobError

from ..host.context import Host

log = logging.getLogger(__name__)

T = TypeVar("T")

RENEW_EVERY_SECONDS = 0.5

_CANCEL_GRACE_SECONDS = 15
# For the answers that are under way.
_SERVER_GRACE_SECONDS = 5


class LeaseHolder:
    """`job` is the record as last seen. Any method raises `StaleLeaseError` once the lease has passed on."""

    def __init__(self, host: Host, job_id: str, token: int) -> None:
        self.host = host
        self._job_id = job_id
        self._token = token
        self._claim = claim = secrets.token_hex(8)
        self.job = self.retry(lambda: self._apply(transitions.claim, claim=claim, seconds=host.settings.lease_seconds))
        self.node = self.lease.workers.index(host.record.name)
        self.retry_budget = RetryBudget(self._retry_seconds)

    @property
    def lease(self) -> Lease:
        assert self.job.lease is not None
        return self.job.lease

    @property
    def member(self) -> Member:
        return self.lease.members[self.node]

    @property
    def should_stop(self) -> bool:
        return self.lease.stop is not None or self.lease.is_broken or self.host.is_draining()

    def _apply(self, transition: Transition, **arguments: Any) -> JobRecord:
        worker = self.host.record.name

        def as_claimant(job: JobRecord, now: float) -> JobChange | None:
            # A Redis with old data can give a token out twice, also to the same worker.
            members = job.lease.members if job.lease else ()
            if any(each.worker == worker and each.claim not in (None, self._claim) for each in members):
                raise StaleLeaseError(f"{worker} has claimed {job.id} anew.")
            return transition(job, now, token=self._token, worker=worker, **arguments)

        return self.host.store.apply(self._job_id, as_claimant)

    def renew(self, *, has_advanced: bool = False) -> None:
        self.job = self._apply(
            transitions.renew,
            seconds=self.host.settings.lease_seconds,
            has_advanced=has_advanced,
            is_draining=self.host.is_draining(),
        )

    def publish(self, **news: Any) -> None:
        self.job = self._apply(transitions.publish, **news)

    def warn(self, warning: JobWarning) -> None:
        self.job = self._apply(transitions.warn, warning=warning)

    def begin_export(self) -> None:
        self.job = self.retry(lambda: self._apply(transitions.begin_export))

    def release(self, outcome: Outcome) -> JobRecord:
        self.retry(self.renew)
        return self.retry(lambda: self._apply(transitions.release, outcome=outcome))

    def wait_until(self, condition: Callable[[Lease], object]) -> bool:
        """Wait for the other nodes. False if the attempt is to stop instead."""
        while not self.should_stop and not condition(self.lease):
            time.sleep(RENEW_EVERY_SECONDS / 2)
            self.retry(self.renew)
        return not self.should_stop

    def is_held(self) -> bool:
        """Asked afresh, from any thread."""
        try:
            lease = self.host.store.get(self._job_id).lease
        except UnknownJobError:
            return False
        holders = [member.worker for member in lease.present] if lease and lease.token == self._token else []
        return self.host.record.name in holders

    @property
    def grace_seconds(self) -> float:
        """How long a stop may take."""
        grace = self.host.settings.stop_grace_seconds
        if self.job.spec.is_server:
            return min(grace, _SERVER_GRACE_SECONDS)
        return min(grace, _CANCEL_GRACE_SECONDS) if self.job.cancel_requested else grace

    def _retry_seconds(self) -> float:
        seconds = self.host.settings.storage_patience_seconds
        is_urgent = self.host.is_draining() or self.lease.stop in (StopReason.CANCEL, StopReason.PREEMPTION)
        return min(seconds, self.grace_seconds) if is_urgent else seconds

    def while_renewing(
        self, work: Callable[[], T], *, unless_stopped: bool = False, despite: type[S3Error] = S3UnreachableError
    ) -> T:
        """For work on storage, which can take far longer than a lease. An outage of S3 or Redis has it repeated."""
        return self.keep_during(lambda: self.retry_budget.retry(work, despite), unless_stopped=unless_stopped)

    def keep_during(self, work: Callable[[], T], *, unless_stopped: bool = False) -> T:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self.retry, work)
            try:
                while not wait([future], RENEW_EVERY_SECONDS).done:
                    # The other nodes' ranks may be waiting for ours.
                    self.retry(lambda: self.renew(has_advanced=True))
                    if unless_stopped and self.should_stop:
                        self.retry_budget.abandon()
            except BaseException:
                self.retry_budget.abandon()
                raise
            return future.result()

    def retry(self, action: Callable[[], T]) -> T:
        """Wait out a Redis outage, unless the worker is shutting down."""
        return Retrying(retry=retry_if_exception(self._waits_out), wait=wait_fixed(1))(action)

    def _waits_out(self, error: BaseException) -> bool:
        if waits := isinstance(error, RedisError) and not self.host.is_draining():
            log.warning("%s: waiting for Redis: %s", self._job_id, error)
        return waits
