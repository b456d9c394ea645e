"""Who holds a job, and all that placement needs to know of it.

These are slotted dataclasses because every round reads thousands: as models they took twice as long.
"""

from collections.abc import Container
from dataclasses import dataclass
from enum import StrEnum

from pydantic import TypeAdapter

from ..errors import Failure
from ..hardware import Machine
from ..runs import Failed, Outcome, Rendezvous
from ..spec import Stage
from ..spec.resources import Device
from .projects import DEFAULT_PROJECT

# Below any that a spec can have.
SERVER_PRIORITY = -10_000


class StopReason(StrEnum):
    """Why a healthy attempt is asked to save a checkpoint and end."""

    CANCEL = "cancel"
    PAUSE = "pause"
    TIME_LIMIT = "time_limit"
    PREEMPTION = "preemption"
    DRAIN = "drain"


@dataclass(slots=True)
class Member:
    """One worker's part in a lease. Until it is claimed, it is an offer that holds the slots."""

    worker: str
    slots: list[int]
    expires_at: float
    claim: str | None = None
    # Set once its ranks are gone, or it is given up for lost.
    outcome: Outcome | None = None


@dataclass(slots=True)
class Lease:
    """The right of some workers, one per node, to run a stage together. The first leads, and alone publishes.

    A lease to train ends as one to export, in which the leader has no slots and the others only leave.
    """

    token: int
    stage: Stage
    members: list[Member]
    rendezvous: Rendezvous | None = None
    stop: StopReason | None = None
    # The member whose failure came first. Those after it have mostly just lost their peer.
    first_to_fail: str | None = None
    # Counts the renewals that saw ranks advance, so that a node that waits for a busy one is not taken for hung.
    advances: int = 0
    clocked_at: float = 0

    @property
    def has_started(self) -> bool:
        return all(member.claim is not None for member in self.members)

    @property
    def present(self) -> list[Member]:
        """The members that still hold their slots."""
        return [member for member in self.members if member.outcome is None]

    @property
    def slots_held(self) -> int:
        return sum(len(member.slots) for member in self.present)

    @property
    def is_broken(self) -> bool:
        """Whether the ranks that are left can only wait for ever."""
        has_lost_a_peer = any(isinstance(each.outcome, Failed) for each in self.members)
        return self.members[0].outcome is not None or (has_lost_a_peer and self.stage is not Stage.EXPORT)

    @property
    def workers(self) -> list[str]:
        return [member.worker for member in self.members]


@dataclass(slots=True)
class Ticket:
    """An unfinished job in the queue."""

    job_id: str
    sequence: int
    priority: int
    stage: Stage
    pool: str
    nodes: int
    slots: int
    paused: bool
    not_before: float
    parents: tuple[str, ...]
    suspects: tuple[str, ...]
    lease: Lease | None
    project: str = DEFAULT_PROJECT
    queued_at: float = 0
    device: Device = "auto"
    too_small: tuple[Machine, ...] = ()
    outage: Failure | None = None
    has_trained: bool = False
    uses_hub: bool = False
    rate_limited_until: float = 0
    is_refused: bool = False
    sweep: str | None = None
    is_server: bool = False
    # Whether that server gives its slot up to another.
    has_had_turn: bool = False
    tool: str | None = None

    @property
    def total_slots(self) -> int:
        return self.slots * self.nodes

    @property
    def slots_wanted(self) -> int:
        return self.lease.slots_held if self.lease else self.total_slots

    def needs_gpus(self, gpu_pools: Container[str]) -> bool:
        return self.device == "gpu" or (self.device == "auto" and self.pool in gpu_pools)

    def rules_out(self, machine: Machine | None) -> bool:
        return machine is not None and any(machine.is_within(each) for each in self.too_small)


TICKET = TypeAdapter(Ticket)
