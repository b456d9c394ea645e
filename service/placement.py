"""Which waiting job goes to which worker: a pure function of the queue and the workers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tuneyard.core.jobs import Ticket
from tuneyard.core.runs import Stage


class Placement(NamedTuple):
    job_id: str
    stage: Stage
    worker: str
    slots: list[int]


def place(tickets: Sequence[Ticket], capacities: Mapping[str, int], now: float) -> list[Placement]:
    """Priority, then age. `tickets` are all unfinished jobs, and `capacities` each live worker's slots."""
    free = {worker: list(range(slots)) for worker, slots in capacities.items()}
    can_prepare = dict.fromkeys(capacities)
    for lease in (ticket.lease for ticket in tickets if ticket.lease and ticket.lease.worker in free):
        free[lease.worker] = [slot for slot in free[lease.worker] if slot not in lease.slots]
        if lease.stage is Stage.PREPARE:
            can_prepare.pop(lease.worker, None)

    unfinished = {ticket.job_id for ticket in tickets}
    ready = (each for each in tickets if each.lease is None and each.not_before <= now and each.after not in unfinished)
    placements = []
    for ticket in sorted(ready, key=lambda ticket: (-ticket.priority, ticket.sequence)):
        if ticket.stage is Stage.PREPARE:
            if can_prepare:
                placements.append(Placement(ticket.job_id, ticket.stage, can_prepare.popitem()[0], []))
        elif roomy := [worker for worker, slots in free.items() if len(slots) >= ticket.slots]:
            # The tightest fit leaves whole machines for large jobs.
            worker = min(roomy, key=lambda worker: len(free[worker]))
            placements.append(Placement(ticket.job_id, ticket.stage, worker, free[worker][: ticket.slots]))
            del free[worker][: ticket.slots]
        elif large_enough := [worker for worker in free if capacities[worker] >= ticket.slots]:
            # Hold the worker that is nearest to having room, or a stream of small jobs would starve this one.
            del free[max(large_enough, key=lambda worker: len(free[worker]))]
    return placements
