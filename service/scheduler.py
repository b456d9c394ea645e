"""Reaping expired leases and offering jobs to workers. Any number of replicas can do so at once."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from kombu.exceptions import OperationalError
from redis import RedisError

from tuneyard.core import transitions
from tuneyard.core.settings import Settings
from tuneyard.core.store import JobStore, PlacementRaceError, UnknownJobError
from tuneyard.core.transitions import ConflictError
from tuneyard.service.placement import place

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1

# Sends a worker a job's id and the token of its offer.
Invite = Callable[[str, str, int], None]


class Scheduler:
    def __init__(self, store: JobStore, invite: Invite, settings: Settings) -> None:
        self._store = store
        self._invite = invite
        self._settings = settings

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                self.reap()
                with suppress(PlacementRaceError):
                    self.offer()
                self._store.wait_for_change(_ROUND_SECONDS)
            except (RedisError, OperationalError) as error:
                log.warning("The scheduler is waiting for Redis: %s", error)
                stop.wait(_ROUND_SECONDS)
            except Exception:
                log.exception("A scheduling round failed.")
                stop.wait(_ROUND_SECONDS)

    def reap(self) -> None:
        now = self._store.now()
        expired = [ticket for ticket in self._store.tickets() if ticket.lease and ticket.lease.expires_at <= now]
        # After Redis restarts, live workers need one lease's time to show that they are.
        if expired and self._store.uptime() >= self._settings.lease_seconds:
            for ticket in expired:
                with suppress(ConflictError, UnknownJobError):
                    self._store.apply(ticket.job_id, transitions.expire)

    def offer(self) -> None:
        """A lost invitation needs no care: its offer expires, and the job is placed again."""
        placements = self._store.placements()
        capacities = {
            worker.name: worker.slots for worker in self._store.workers(self._settings.worker_silence_seconds)
        }
        for job_id, stage, worker, slots in place(self._store.tickets(), capacities, self._store.now()):
            with suppress(ConflictError, UnknownJobError):
                job = self._store.apply(
                    job_id,
                    transitions.offer,
                    placements=placements,
                    stage=stage,
                    worker=worker,
                    slots=slots,
                    seconds=self._settings.worker_silence_seconds,
                )
                placements += 1
                self._invite(worker, job_id, job.leases_given)
