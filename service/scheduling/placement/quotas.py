"""What is left of each project's GPU quota during one round of placement."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from tuneyard.core.jobs.leases import Ticket
from tuneyard.core.jobs.records import Waiting, WaitingCode


def slots_by_project(tickets: Iterable[Ticket]) -> Counter[str]:
    held: Counter[str] = Counter()
    for ticket in tickets:
        if ticket.lease:
            held[ticket.project] += ticket.lease.slots_held
    return held


class Quotas:
    def __init__(self, quotas: Mapping[str, int], running: Iterable[Ticket]) -> None:
        held = slots_by_project(ticket for ticket in running if ticket.project in quotas)
        self._quotas = quotas
        self._left = {project: quota - held[project] for project, quota in quotas.items()}
        # Each project's first job, until it takes its part: a later one, in another lane, may come up before it.
        self._first: dict[str, Ticket | None] = {}

    def admit(self, ticket: Ticket) -> bool:
        """Whether the whole quota is enough for it. Call it in the order of the project's jobs."""
        if ticket.project not in self._quotas:
            return True
        if fits := ticket.total_slots <= self._quotas[ticket.project]:
            self._first.setdefault(ticket.project, ticket)
        return fits

    def allows(self, ticket: Ticket) -> bool:
        return self.lacking(ticket) <= 0

    def lacking(self, ticket: Ticket) -> int:
        left = self._left.get(ticket.project)
        return 0 if left is None else ticket.total_slots + self._kept_from(ticket) - left

    def take(self, ticket: Ticket) -> None:
        if ticket.project in self._left:
            self._left[ticket.project] -= ticket.total_slots
            self.pass_over(ticket)

    def pass_over(self, ticket: Ticket) -> None:
        """Keep nothing for it."""
        if self._first.get(ticket.project) is ticket:
            self._first[ticket.project] = None

    def keep_turn(self, ticket: Ticket) -> None:
        """Or the project's smaller jobs would take its quota as it frees up, for ever."""
        if ticket.total_slots <= self._quotas[ticket.project]:
            self._left[ticket.project] = min(self._left[ticket.project], self._kept_from(ticket))

    def _kept_from(self, ticket: Ticket) -> int:
        first = self._first.get(ticket.project)
        return 0 if first is None or first is ticket else first.total_slots

    def reason(self, ticket: Ticket) -> Waiting:
        return _reason(ticket.project, self._quotas[ticket.project], ticket.total_slots)


@lru_cache(maxsize=1 << 12)
def _reason(project: str, quota: int, needed: int) -> Waiting:
    if needed > quota:
        cause = f"it needs {needed}. Ask for a higher quota, or pause it and resume it with other resources"
    else:
        cause = "the project's jobs that run, or are ahead of it, leave too few"
    return Waiting(code=WaitingCode.QUOTA, message=f"The GPU quota of the project {project} is {quota}, and {cause}.")
