"""Whether a plan fits a machine: with room to spare, perhaps, or clearly not."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tuneyard.core.hardware import Machine

from .memory import Execution, Workload, estimate_host_memory, estimate_memory

# The rest is for the allocator's slack, NCCL's buffers and the estimate's error.
_USABLE_OF_GPU = 0.85
_USABLE_OF_HOST = 0.9
# Of the host memory that a plan leaves, what checkpoints may take. The page cache needs some, to write them.
_STAGING_SHARE = 0.75
# What a run holds throughout is counted. The rest is estimated, and may be much too high.
_CERTAIN_SHARE = 0.5


class Need(NamedTuple):
    """In bytes."""

    gpu: float
    host: float


def need_of(plan: Execution, job: Workload, *, at_least: bool = False) -> Need:
    """The estimated peaks, or with `at_least` only as much of them as is beyond doubt."""
    memory, host = estimate_memory(plan, job), estimate_host_memory(plan, job)
    device = memory.peak
    if at_least:
        device = memory.resident + _CERTAIN_SHARE * (memory.peak - memory.resident)
        host = host._replace(staging=0, libraries=0)
    if not job.trains:
        device, host = 0, host._replace(offloaded=0, staging=0)
    whole: float = job.needs_whole_model * job.size.parameters * job.size.bytes_per_value
    whole += job.calibration.device * (_CERTAIN_SHARE if at_least else 1)
    on_host = 0 if plan.on_gpu else job.local_ranks
    training = host.offloaded + host.staging + on_host * device
    calibrating = job.calibration.host / job.nodes + on_host * whole
    return Need(max(device, whole) if plan.on_gpu else 0, host.libraries + max(host.model, training, calibrating))


@dataclass(frozen=True)
class MemoryBudget:
    """One node's memory, in bytes. What is not known is infinite."""

    gpu: float | None  # Of each GPU, or None on a CPU.
    host: float = math.inf

    @classmethod
    def of(cls, machine: Machine) -> Self:
        gpu = machine.gpu_memory_mib << 20 if machine.gpu_memory_mib else math.inf
        return cls(None if machine.gpu is None else gpu, machine.host_memory_mib << 20)

    @property
    def on_gpu(self) -> bool:
        return self.gpu is not None

    def excess(self, plan: Execution, job: Workload) -> float:
        """How far the estimate is over what can be used, as a share of that. 0 if the plan fits."""
        need = need_of(plan, job)
        loads = (need.gpu / (_USABLE_OF_GPU * (self.gpu or math.inf)), need.host / (_USABLE_OF_HOST * self.host))
        return sum(max(0, load - 1) for load in loads)

    def fits(self, plan: Execution, job: Workload) -> bool:
        return not self.excess(plan, job)

    def might_fit(self, plan: Execution, job: Workload) -> bool:
        need = need_of(plan, job, at_least=True)
        return need.gpu <= (self.gpu or math.inf) and need.host <= self.host

    def with_host_for(self, plan: Execution, job: Workload) -> Self:
        """With just enough host memory."""
        return replace(self, host=need_of(plan, job).host / _USABLE_OF_HOST)

    def with_staging(self, plan: Execution, job: Workload) -> Execution:
        """Lend spare host memory to checkpoints. On a CPU it would add most of the state's size to the run's peak."""
        if not self.on_gpu:
            return plan
        host = estimate_host_memory(plan, job)
        spare = _STAGING_SHARE * (_USABLE_OF_HOST * self.host - host.libraries - host.offloaded) / job.local_ranks
        # The first node's ranks may have to write the other nodes' shares too.
        return replace(plan, staging_bytes=math.ceil(max(0, min(spare, 2 * job.nodes * job.checkpoint_bytes))))
