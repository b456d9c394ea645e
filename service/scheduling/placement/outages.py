"""Why jobs wait for something other than slots: a fault of the cluster, or a project's storage."""

from collections.abc import Iterable, Sequence

from tuneyard.core.jobs.leases import Ticket
from tuneyard.core.jobs.records import Waiting, WaitingCode
from tuneyard.core.jobs.workers import WorkerRecord
from tuneyard.core.spec import Stage

_BACK_OFF = Waiting(code=WaitingCode.BACK_OFF, message="Its last attempt crashed, and it will be tried again shortly.")
_RATE_LIMITED = Waiting(
    code=WaitingCode.OUTAGE, message="The model hub has asked for a pause in requests. The job is prepared after it."
)
_OVER_LIMIT = Waiting(
    code=WaitingCode.QUOTA,
    message="Its project has reached its limit on stored bytes. Delete jobs or files, or have the limit raised.",
)


class Blockers:
    def __init__(self, tickets: Iterable[Ticket], now: float, full_projects: Iterable[str]) -> None:
        self._now = now
        self._full_projects = frozenset(full_projects)
        # All workers use one token or address, so what the hub has asked of one job it has asked of all.
        self._is_rate_limited = any(each.rate_limited_until > now for each in tickets)

    def reason(self, ticket: Ticket) -> Waiting | None:
        if ticket.not_before > self._now:
            if ticket.outage is None:
                return _BACK_OFF
            return Waiting(code=WaitingCode.OUTAGE, message=f"{ticket.outage.message} It will be tried again.")
        if self._is_rate_limited and ticket.uses_hub and ticket.stage is Stage.PREPARE:
            return _RATE_LIMITED
        # One that has begun is let finish: it is its own checkpoints that take the room.
        takes_room = not ticket.has_trained and not ticket.is_server
        return _OVER_LIMIT if ticket.project in self._full_projects and takes_room else None


def fault_of(workers: Sequence[WorkerRecord]) -> Waiting | None:
    """For a job that none of `workers` takes."""
    for worker in workers:
        if worker.set_aside and worker.set_aside.code.is_temporary:
            message = f"No worker can take it until a fault is mended. {worker.name}: {worker.set_aside.message}"
            return Waiting(code=WaitingCode.OUTAGE, message=message)
    return None
