"""The workers: what they offer, and why one may be set aside."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel, Field

from ..hardware import Gpu, Machine
from ..spec.resources import DEFAULT_POOL
from .leases import Ticket


class SetAsideCode(StrEnum):
    SILENT = "silent"
    NOT_CONSUMING = "not_consuming"
    NO_GPU = "no_gpu"
    SELF_TEST_FAILED = "self_test_failed"
    CRASHES_JOBS = "crashes_jobs"
    STORAGE_FAULT = "storage_fault"
    DISK_FAULT = "disk_fault"
    DRAINED = "drained"

    @property
    def is_temporary(self) -> bool:
        """Whether the worker comes back by itself, once something around it is mended."""
        return self in (SetAsideCode.STORAGE_FAULT, SetAsideCode.DISK_FAULT)


class Drain(StrEnum):
    """What becomes of a drained worker's jobs."""

    MOVE = "move"
    FINISH = "finish"


class SetAside(BaseModel):
    code: SetAsideCode
    message: str


class WorkerRecord(BaseModel):
    name: str
    host: str
    pid: int
    version: str
    pool: str = DEFAULT_POOL
    address: str = Field(default="127.0.0.1", description="Where the other nodes of a job reach it.")
    gpus: list[Gpu]
    slots: int = Field(description="One per GPU, or the CPU slots of a machine without any. A rank takes one.")
    preparations: int = Field(default=1, description="How many jobs it prepares at once.")
    tools: list[str] = Field(default=[], description="The programs that it has for exports, such as `llama.cpp`.")
    host_memory_mib: int | None = Field(default=None, description="Its machine's memory, or its container's limit.")
    seen_at: datetime
    set_aside: SetAside | None = Field(default=None, description="Why it is offered no jobs.")
    drain: Drain | None = Field(default=None, description="If it is drained, what becomes of the jobs that it has.")

    @property
    def is_for_gpus(self) -> bool:
        return bool(self.gpus) or (self.set_aside is not None and self.set_aside.code is SetAsideCode.NO_GPU)

    def machine(self, slots: int) -> Machine | None:
        """What a job of that many slots has here: host memory by its share of the GPUs, or on a CPU all of it."""
        if self.host_memory_mib is None:
            return None
        return Machine.of(self.gpus, self.host_memory_mib * slots // self.slots if self.gpus else self.host_memory_mib)


class WorkerView(WorkerRecord):
    free_slots: int
    jobs: list[str] = Field(description="The jobs that it is preparing, training or exporting.")
    busy: bool = Field(default=False, description="Whether it has any job, also one that the key does not see.")


def slots_in_use(tickets: Iterable[Ticket]) -> defaultdict[str, dict[str, int]]:
    """How many slots each job holds, by worker."""
    held: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for ticket in tickets:
        for member in ticket.lease.present if ticket.lease else ():
            held[member.worker][ticket.job_id] = len(member.slots)
    return held
