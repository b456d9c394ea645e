"""One round: each waiting job, in its turn, gets its workers or a reason to wait."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from tuneyard.core.hardware import Machine
from tuneyard.core.jobs.leases import SERVER_PRIORITY, Ticket
from tuneyard.core.jobs.records import Waiting, WaitingCode
from tuneyard.core.jobs.workers import WorkerRecord
from tuneyard.core.llama_cpp import HOW_TO_INSTALL
from tuneyard.core.spec import Stage

from . import servers
from .fair_queue import FairQueue
from .fleet import Lane, Node, NodeGroup, groups_by_lane
from .outages import Blockers, fault_of
from .preemption import cheapest_evictions, leaving_jobs
from .preparers import Preparers
from .quotas import Quotas

# Each search looks at every worker of a pool.
_PREEMPTION_SEARCHES = 4

_PREEMPTING = Waiting(code=WaitingCode.PREEMPTING, message="Other jobs are saving checkpoints, to make room for it.")
_DISPLACING = Waiting(code=WaitingCode.PREEMPTING, message="A job that serves chats is giving its slot up to it.")
_NO_SPARE_SLOT = Waiting(
    code=WaitingCode.BUSY, message="Every slot of its pool is in use or kept for training, which goes first."
)
_NEXT = Waiting(code=WaitingCode.BUSY, message="It is next in its pool, and slots are kept for it as they free up.")
_BEHIND = Waiting(code=WaitingCode.BUSY, message="The slots are in use, or kept for a job ahead of it.")
_NEXT_FOR_MEMORY, _BEHIND_FOR_MEMORY = (
    Waiting(code=each.code, message=f"{each.message} Some workers have too little memory for it.")
    for each in (_NEXT, _BEHIND)
)
_ALL_PREPARING = Waiting(
    code=WaitingCode.BUSY,
    message="Every worker is preparing or exporting another job of its project, or as many jobs as it can.",
)

# All that decides which workers could run a job.
_Shape = tuple[Lane, int, int, tuple[Machine, ...]]


class Placement(NamedTuple):
    ticket: Ticket
    slots: dict[str, list[int]]  # By worker, node 0 first.


class Preemption(NamedTuple):
    victim: Ticket
    in_favour_of: Ticket


@dataclass
class Plan:
    placements: list[Placement] = field(default_factory=list)
    preemptions: list[Preemption] = field(default_factory=list)
    waiting: dict[str, Waiting] = field(default_factory=dict)
    # By placed job, the turn that it takes once it is offered.
    turns: dict[str, str] = field(default_factory=dict)


def place(
    tickets: Sequence[Ticket],
    workers: Sequence[WorkerRecord],
    now: float,
    *,
    preempt: bool = False,
    quotas: Mapping[str, int] | None = None,
    gpu_pools: Collection[str] = (),
    turns: Mapping[str, float] | None = None,
    priority_between_projects: bool = False,
    full_projects: Collection[str] = (),
) -> Plan:
    """`tickets` are all unfinished jobs. `quotas` has the most slots of each project that has a limit.

    `gpu_pools` count as having GPU workers even while none is among `workers`. `turns` has the time of each turn that
    earlier plans took. To `preempt` is to let priority count between projects. `full_projects` may store no more.
    """
    running = [ticket for ticket in tickets if ticket.lease]
    round_ = _Round(workers, running, preempt, quotas or {}, gpu_pools)
    plan, unfinished = round_.plan, {ticket.job_id for ticket in tickets}
    queued = [ticket for ticket in tickets if ticket.lease is None and not ticket.paused]
    queued.sort(key=attrgetter("sequence"))
    queued.sort(key=attrgetter("priority"), reverse=True)

    # By lane, or None for preparation.
    ready: defaultdict[Lane | None, list[Ticket]] = defaultdict(list)
    holding: defaultdict[Lane | None, list[Ticket]] = defaultdict(list)
    order, blockers = [], Blockers(tickets, now, full_projects)
    for ticket in (each for each in queued if not each.is_server):
        lane = round_.lane(ticket)
        if (
            reason := _parent_job(ticket, unfinished)
            or blockers.reason(ticket)
            or (lane and round_.admit(ticket, lane))
        ):
            plan.waiting[ticket.job_id] = reason
        else:
            ready[lane].append(ticket)
            order.append(lane)
    for ticket in (each for each in running if not each.is_server):
        holding[round_.lane(ticket)].append(ticket)
    between = priority_between_projects or preempt
    queues = {
        lane: FairQueue(str(lane or Stage.PREPARE), own, holding[lane], turns or {}, priority_between_projects=between)
        for lane, own in ready.items()
    }

    # The lanes advance together, by priority and age, since a quota spans them.
    for lane in order:
        queue = queues[lane]
        ticket = queue.first
        if reason := round_.train(ticket, lane) if lane else round_.prepare(ticket):
            plan.waiting[ticket.job_id] = reason
            queue.skipped()
        elif turn := queue.started():
            plan.turns[ticket.job_id] = turn
    for ticket in (each for each in queued if each.is_server):
        if reason := blockers.reason(ticket) or round_.serve(ticket):
            plan.waiting[ticket.job_id] = reason
    return plan


def _parent_job(ticket: Ticket, unfinished: Collection[str]) -> Waiting | None:
    if ticket.parents and (parent := next((each for each in ticket.parents if each in unfinished), None)):
        return Waiting(code=WaitingCode.PARENT_JOB, message=f"It needs the model of {parent}, which has not ended.")
    return None


class _Round:
    def __init__(
        self,
        workers: Sequence[WorkerRecord],
        running: list[Ticket],
        preempt: bool,
        quotas: Mapping[str, int],
        gpu_pools: Collection[str],
    ) -> None:
        self.plan = Plan()
        self._workers = workers
        self._trusted = [worker for worker in workers if worker.set_aside is None]
        self._tools = {tool for worker in self._trusted for tool in worker.tools}
        self._gpu_pools = {*gpu_pools, *(worker.pool for worker in workers if worker.is_for_gpus)}
        self._lanes = groups_by_lane(self._trusted, running)
        self._quotas = Quotas(quotas, running)
        self._lanes_with_a_hold: set[Lane] = set()
        # Slots only get fewer during a round, so a size that did not fit will not fit later in it.
        self._refused: dict[_Shape, Waiting] = {}
        self._groups: dict[_Shape, list[NodeGroup]] = {}
        self._too_small: dict[tuple[int, tuple[Machine, ...]], frozenset[str]] = {}

        self._searches_left = _PREEMPTION_SEARCHES if preempt else 0
        self._lowest_priority = min((ticket.priority for ticket in running if not ticket.is_server), default=0)
        self._servers = [ticket for ticket in running if ticket.is_server]
        self._leaving = leaving_jobs(running if preempt else self._servers)
        # The servers whose part of a quota, or whose slot, a waiting job counts on.
        self._promised: set[str] = set()
        self._preparers = Preparers(self._trusted, (each for each in running if not each.stage.holds_slots))

    def lane(self, ticket: Ticket) -> Lane | None:
        return Lane(ticket.pool, ticket.needs_gpus(self._gpu_pools)) if ticket.stage.holds_slots else None

    def prepare(self, ticket: Ticket) -> Waiting | None:
        if (name := self._preparers.take(ticket)) is None:
            if self._trusted and ticket.tool and ticket.tool not in self._tools:
                message = f"No worker that takes jobs has {ticket.tool}. Run {HOW_TO_INSTALL} on one."
                return Waiting(code=WaitingCode.NO_WORKER, message=message)
            return _ALL_PREPARING if self._trusted else self._no_worker(None)
        self.plan.placements.append(Placement(ticket, {name: []}))
        return None

    def admit(self, ticket: Ticket, lane: Lane) -> Waiting | None:
        """Why the job could not train even if nothing else did. Such a job holds up no other."""
        shape = (lane, ticket.slots, ticket.nodes, ticket.too_small)
        if (groups := self._groups.get(shape)) is None:
            too_small = self._ruled_out(ticket)
            groups = self._groups[shape] = [
                each for each in self._lanes.get(lane, ()) if each.could_fit(ticket, too_small)
            ]
            if not groups:
                self._refused[shape] = self._unfit(ticket, lane)
        if groups and self._quotas.admit(ticket):
            return None
        return self._refused[shape] if self._quotas.allows(ticket) else self._quotas.reason(ticket)

    def train(self, ticket: Ticket, lane: Lane) -> Waiting | None:
        if not self._quotas.allows(ticket):  # It keeps no slots idle, and preempts only servers.
            return self._over_quota(ticket)
        shape = (lane, ticket.slots, ticket.nodes, ticket.too_small)
        if reason := self._refused.get(shape):
            return reason
        shunned = too_small = self._ruled_out(ticket)
        groups = self._groups[shape]

        # After a crash a job prefers another worker. After two on one worker it waits for another, if there is one.
        if ticket.suspects:
            if self._start(ticket, groups, too_small.union(ticket.suspects)):
                return None
            twice = too_small.union(name for name in ticket.suspects if ticket.suspects.count(name) > 1)
            if others := [group for group in groups if group.could_fit(ticket, twice)]:
                groups, shunned = others, twice
        if self._start(ticket, groups, shunned):
            return None
        if self._servers and self._evict(ticket, groups, shunned, SERVER_PRIORITY + 1, self._leaving_servers()):
            return _DISPLACING
        if self._preempt(ticket, groups, shunned):
            return _PREEMPTING
        behind, first = (_BEHIND_FOR_MEMORY, _NEXT_FOR_MEMORY) if too_small else (_BEHIND, _NEXT)
        if shunned == too_small:
            self._refused[shape] = behind
        if lane in self._lanes_with_a_hold:
            return behind
        # Or a stream of small jobs would starve this one. Only the first in line holds, so that the other gaps fill.
        self._lanes_with_a_hold.add(lane)
        choices = [(group, group.nearest(ticket, shunned)) for group in groups]
        self._hold(ticket, *max(choices, key=lambda each: sum(min(len(node.free), ticket.slots) for node in each[1])))
        return first

    def serve(self, ticket: Ticket) -> Waiting | None:
        """After all training, in the slots that are left over or that another server can spare."""
        lane = self.lane(ticket)
        assert lane is not None
        if reason := self.admit(ticket, lane):
            return reason
        if not self._quotas.allows(ticket):
            return self._over_quota(ticket)
        groups, shunned = self._groups[lane, ticket.slots, ticket.nodes, ticket.too_small], self._ruled_out(ticket)
        if self._start(ticket, groups, shunned):
            return None
        nodes = (node for group in groups for node in group.nodes if not node.is_held and node.name not in shunned)
        tenants = (tenant for node in nodes for tenant, _ in node.tenants if tenant.job_id not in self._promised)
        if (victim := servers.for_server(ticket, tenants, self._leaving)) is None:
            self._quotas.pass_over(ticket)
            return _NO_SPARE_SLOT
        self._stop([victim], ticket)
        self._quotas.take(ticket)
        return _DISPLACING

    def _over_quota(self, ticket: Ticket) -> Waiting:
        unpromised = (each for each in self._servers if each.job_id not in self._promised)
        victims = servers.for_quota(ticket, self._quotas.lacking(ticket), unpromised, self._leaving)
        self._quotas.keep_turn(ticket)
        self._stop(victims or [], ticket)
        return _DISPLACING if victims else self._quotas.reason(ticket)

    def _stop(self, victims: Iterable[Ticket], ticket: Ticket) -> None:
        for victim in victims:
            self._promised.add(victim.job_id)
            if victim.job_id not in self._leaving:
                self._leaving.add(victim.job_id)
                self.plan.preemptions.append(Preemption(victim, ticket))

    def _ruled_out(self, ticket: Ticket) -> frozenset[str]:
        """The workers that have too little memory for it."""
        if not ticket.too_small:
            return frozenset()
        if (key := (ticket.slots, ticket.too_small)) not in self._too_small:
            names = (worker.name for worker in self._trusted if ticket.rules_out(worker.machine(ticket.slots)))
            self._too_small[key] = frozenset(names)
        return self._too_small[key]

    def _start(self, ticket: Ticket, groups: list[NodeGroup], shunned: Collection[str]) -> bool:
        best: tuple[NodeGroup, list[Node]] | None = None
        for group in groups:
            nodes = group.tightest(ticket, shunned)
            if nodes and (best is None or len(nodes[-1].free) < len(best[1][-1].free)):
                best = group, nodes
        if best is not None:
            slots = {node.name: best[0].take(node, ticket.slots) for node in best[1]}
            self.plan.placements.append(Placement(ticket, slots))
            self._quotas.take(ticket)
        return best is not None

    def _hold(self, ticket: Ticket, group: NodeGroup, nodes: list[Node]) -> None:
        self._quotas.take(ticket)
        for node in nodes:
            node.is_held = True
            group.take(node, ticket.slots)

    def _preempt(self, ticket: Ticket, groups: list[NodeGroup], shunned: Collection[str]) -> bool:
        if not self._searches_left or ticket.priority <= self._lowest_priority:
            return False
        self._searches_left -= 1
        return self._evict(ticket, groups, shunned, ticket.priority, self._leaving)

    def _leaving_servers(self) -> set[str]:
        return self._leaving.intersection(each.job_id for each in self._servers)

    def _evict(
        self, ticket: Ticket, groups: list[NodeGroup], shunned: Collection[str], below: int, leaving: Collection[str]
    ) -> bool:
        searches = ((group, cheapest_evictions(group, ticket, shunned, leaving, below)) for group in groups)
        choices = [(group, found) for group, found in searches if found]
        if not choices:
            return False
        group, evictions = min(choices, key=lambda choice: choice[1][-1].cost)
        self._stop((victim for eviction in evictions for victim in eviction.victims), ticket)
        self._hold(ticket, group, [eviction.node for eviction in evictions])
        return True

    def _no_worker(self, lane: Lane | None) -> Waiting:
        in_pool = [worker for worker in self._workers if lane is None or worker.pool == lane.pool]
        own = [worker for worker in in_pool if lane is None or worker.is_for_gpus == lane.on_gpus]
        if fault := fault_of([worker for worker in own if lane is None or worker.slots]):
            return fault
        what = "No worker is up" if lane is None else f"No {lane} takes training"
        advice = "GET /workers says why some are set aside" if any(each.set_aside for each in own) else "Start one"
        if lane is not None and lane.on_gpus and any(each.slots and not each.gpus for each in in_pool):
            advice += '. The pool\'s CPU workers take only jobs whose resources.device is "cpu"'
        return Waiting(code=WaitingCode.NO_WORKER, message=f"{what}. {advice}.")

    def _unfit(self, ticket: Ticket, lane: Lane) -> Waiting:
        groups = self._lanes.get(lane)
        if not groups:
            return self._no_worker(lane)
        large_enough = [each for each in self._workers if each.pool == lane.pool and each.slots >= ticket.slots]
        if fault := fault_of([each for each in large_enough if each.is_for_gpus == lane.on_gpus]):
            return fault
        largest = max(node.size for group in groups for node in group.nodes)
        if largest < ticket.slots:
            lack = f"It needs {ticket.slots} slots on a worker, and the largest {lane} has {largest}"
        elif any(group.could_fit(ticket) for group in groups):
            lack = f"Too few workers of the pool {ticket.pool} have the GPU and host memory that it needs"
        else:
            most = max(sum(node.size >= ticket.slots for node in group.nodes) for group in groups)
            lack = f"It needs {ticket.nodes} such workers of one kind, and the pool {ticket.pool} has {most}"
        message = f"{lack}. Add workers, or pause it and resume it with other resources."
        return Waiting(code=WaitingCode.TOO_LARGE, message=message)
