"""The workers' places for stages that take no slot, such as preparation, during one round of placement."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

from tuneyard.core.jobs.leases import Ticket
from tuneyard.core.jobs.workers import WorkerRecord


class Preparers:
    """A project has at most one place on each worker, which leaves the rest to others however long it takes."""

    def __init__(self, workers: Iterable[WorkerRecord], preparing: Iterable[Ticket]) -> None:
        self._projects: defaultdict[str, list[str]] = defaultdict(list)
        for ticket in preparing:
            if ticket.lease:
                self._projects[ticket.lease.members[0].worker].append(ticket.project)
        # The workers with a free place: by pool, then by how many jobs they prepare and whether they train.
        self._free: dict[str, dict[tuple[int, bool], dict[str, WorkerRecord]]] = {}
        for worker in workers:
            self._add(worker)
        self._refused: set[tuple[str, str | None]] = set()

    def take(self, ticket: Ticket) -> str | None:
        """The worker that is to prepare the job. Its pool comes first, for the weights that it fetches."""
        if (ticket.project, ticket.tool) in self._refused:
            return None
        for pool in sorted(self._free, key=lambda pool: pool != ticket.pool):
            suited = self._suited(pool, ticket)
            if first := next(suited, None):
                worker = next((each for each in chain([first], suited) if each.name not in ticket.suspects), first)
                del self._free[pool][self._load(worker)][worker.name]
                self._projects[worker.name].append(ticket.project)
                self._add(worker)
                return worker.name
        self._refused.add((ticket.project, ticket.tool))
        return None

    def _suited(self, pool: str, ticket: Ticket) -> Iterator[WorkerRecord]:
        for _, workers in sorted(self._free[pool].items()):
            free = (worker for name, worker in workers.items() if ticket.project not in self._projects[name])
            yield from (worker for worker in free if ticket.tool is None or ticket.tool in worker.tools)

    def _load(self, worker: WorkerRecord) -> tuple[int, bool]:
        return len(self._projects[worker.name]), worker.slots > 0

    def _add(self, worker: WorkerRecord) -> None:
        if len(self._projects[worker.name]) < worker.preparations:
            self._free.setdefault(worker.pool, {}).setdefault(self._load(worker), {})[worker.name] = worker
