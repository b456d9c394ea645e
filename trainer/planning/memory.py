"""Estimates of a run's peak memory, on a rank's device and on its host.

What DeepSpeed allocates is counted from its source, and tested against it. `benchmarks.memory` measures the whole.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..compression.calibration.memory import CalibrationNeed
from ..forward.saving_memory import MLP_TILES
from .size import ModelSize

Offload = Literal["none", "optimizer", "all"]

GIB = 1 << 30
# What each optimizer keeps beside a weight.
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "lion": ("exp_avg",)}
# How many logits an uncompiled loss works on at once, since each of its temporaries is that large.
CPU_BLOCK, GPU_BLOCK = 1 << 20, 1 << 26
_FOUR_BIT_BYTES = 0.5 + 4 / 64  # With a scale for each block.
_GATHERED_PARAMETERS = 1e9  # What stage 3 leaves gathered, by DeepSpeed's default.
_OFFLOADED_SUB_GROUP = 10**9  # In fp32 it is just short of 4 GiB, so pinning wastes little.
_LIBRARY_BYTES = {False: 0.6 * GIB, True: 2 * GIB}  # A rank's, without and with CUDA.


@dataclass(frozen=True)
class Execution:
    zero_stage: int
    offload: Offload
    gradient_checkpointing: bool
    micro_batch_tokens: int
    compile: bool
    head_chunk: int
    bucket: int  # How many gradients ZeRO reduces at a time.
    on_gpu: bool = False
    pinned: bool = False  # Whether what is offloaded is pinned, which is faster and takes more.
    staging_bytes: int = 0  # What a rank may hold of a checkpoint on its way to the disk.
    sequence_parallel: int = 1
    tiled_mlp: bool = False
    offload_activations: bool = False

    @property
    def sub_group(self) -> int:
        """How many values stage 3 updates at a time. Unless they are offloaded, it first copies their gradients."""
        return self.bucket if self.offload == "none" else _OFFLOADED_SUB_GROUP

    def stage_in_effect(self, ranks: int, *, in_fp32: bool) -> int:
        """One rank has nothing to partition, and is spared the copies. In fp32 it needs no master weights either."""
        if ranks > 1 or self.zero_stage == 3 or self.offload != "none":
            return self.zero_stage
        return 0 if in_fp32 else 1

    def reduces_in_fp32(self, ranks: int) -> bool:
        """One rank has nothing to sum, but what stage 1 reduces is already a sum of micro-batches."""
        return ranks > 1 or self.zero_stage == 1

    def __str__(self) -> str:
        further = {
            f"each shared by {self.sequence_parallel} ranks": self.sequence_parallel > 1,
            "tiled MLPs": self.tiled_mlp,
            "activations offloaded": self.offload_activations,
        }
        return (
            f"ZeRO stage {self.zero_stage}, offload {self.offload}, gradient checkpointing "
            f"{'on' if self.gradient_checkpointing else 'off'}, micro-batches of "
            f"{self.micro_batch_tokens * self.sequence_parallel} tokens"
        ) + "".join(f", {what}" for what, is_on in further.items() if is_on)


@dataclass(frozen=True)
class Workload:
    """All that the estimates need to know beside the `Execution`."""

    size: ModelSize
    ranks: int
    moments: int
    longest: int  # Of the training examples.
    share_tokens: int  # The most that a step can give one rank.
    nodes: int = 1
    trains: bool = True
    needs_whole_model: bool = False  # On each device, to calibrate or generate.
    calibration: CalibrationNeed = CalibrationNeed()  # noqa: RUF009 (it is a tuple)
    group_tokens: int = 0  # Of the largest group, if any has several examples that could share their start.
    pair_tokens: int = 0  # Of the largest pair, which is never split.
    can_split: bool = True  # An example, between ranks.

    @property
    def unsplit_tokens(self) -> int:
        """What a micro-batch must hold, however small its capacity."""
        return max(self.longest, self.pair_tokens)

    def fewest_tokens(self, plan: Execution) -> int:
        """A rank's part of that."""
        return math.ceil(self.unsplit_tokens / plan.sequence_parallel)

    def most_tokens(self, plan: Execution) -> int:
        """That a rank has of one micro-batch."""
        return max(min(plan.micro_batch_tokens, self.share_tokens), self.fewest_tokens(plan))

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.nodes

    @property
    def checkpoint_bytes(self) -> float:
        """A rank's share."""
        return 4 * (1 + self.moments) * self.size.trainable / self.ranks


class Memory(NamedTuple):
    """A rank's bytes on its device. The first three are always held, and the last two never at once."""

    weights: float
    gradients: float
    optimizer: float
    activations: float  # With the buffers of a micro-batch.
    step: float  # The optimizer step's buffers.

    @property
    def resident(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> float:
        return self.resident + max(self.activations, self.step)


class HostMemory(NamedTuple):
    """A node's bytes, beside what its devices hold."""

    model: float  # The one copy that is loaded before training, and exported after it.
    offloaded: float
    staging: float
    libraries: float


def estimate_memory(plan: Execution, job: Workload) -> Memory:
    size = job.size
    gradients, reducing, step = _gradients(plan, job)
    # In fp32, stages 0 and 3 update the weights themselves.
    has_master = size.bytes_per_value < 4 or plan.stage_in_effect(job.ranks, in_fp32=True) in (1, 2)
    optimizer = 4 * (has_master + job.moments) * size.trainable / job.ranks if plan.offload == "none" else 0
    activations = _activations(plan, size, job.most_tokens(plan)) + _gathered(plan, job) + reducing
    return Memory(_weights(plan, job), gradients, optimizer, activations, step)


def _weights(plan: Execution, job: Workload) -> float:
    size = job.size
    values: float = size.parameters - size.four_bit
    if plan.zero_stage < 3:
        values += size.rounded
    else:
        values = 0 if plan.offload == "all" else values / job.ranks
    values += sum(each.parameters for each in size.extra_models)
    return values * size.bytes_per_value + size.four_bit * _FOUR_BIT_BYTES


def _copies_to_gather(plan: Execution, job: Workload) -> bool:
    return plan.zero_stage == 3 and (job.ranks > 1 or plan.offload == "all")


def _gathered(plan: Execution, job: Workload) -> float:
    """Stage 3's backward pass keeps each block's gathered weights, unless it recomputes the block."""
    size = job.size
    values = (size.parameters - size.four_bit) * _copies_to_gather(plan, job)
    gathered = min(values, _GATHERED_PARAMETERS) if plan.gradient_checkpointing else values + size.rounded
    return gathered * size.bytes_per_value if plan.zero_stage == 3 else 0


def _gradients(plan: Execution, job: Workload) -> tuple[float, float, float]:
    """The sums that last a whole step, and the buffers beside them in a backward pass and in the optimizer step."""
    size, is_offloaded = job.size, plan.offload != "none"
    own, largest, width = size.trainable / job.ranks, max(size.trained, default=0), size.bytes_per_value
    at_once = min(max(plan.bucket, largest), size.trainable)  # A tensor that is larger than the bucket goes alone.
    is_widened = width < 4 and plan.reduces_in_fp32(job.ranks)
    norm = 8 * min(largest, own)  # It is taken of one tensor at a time, in fp64.
    stage = plan.stage_in_effect(job.ranks, in_fp32=width == 4)
    if stage == 0:
        return 4 * size.trainable, 4 * largest, 0
    if stage == 3:
        reducing = (4 if is_widened else width) * (plan.bucket + at_once) + 4 * at_once * (width < 4)
        copied = 0 if is_offloaded else 4 * max(_sub_groups(plan, job), default=0)
        step = max(8 * largest / job.ranks, copied, width * size.in_small_tensors * _copies_to_gather(plan, job))
        return 0 if is_offloaded else 4 * own, reducing, 4 * plan.bucket + step
    if stage == 2:
        reducing = width * plan.bucket + (width + 4 * is_widened) * at_once
        # In fp32, each micro-batch's gradients are a partition of their own, and the step copies the sums once more.
        second = 4 * own if width == 4 and not is_offloaded else 0
        sums = 0 if width == 4 and is_offloaded else 4 * own
        return sums, reducing + second, max(norm, second)
    if width < 4 and not is_offloaded:
        # Few enough gradients are joined into one copy, to be summed over ranks.
        joined = 4 * size.trainable if job.ranks > 1 and size.trainable < 5e8 else 0
        # A CPU widens a gradient before it adds it.
        return 4 * size.trainable, (2 if plan.on_gpu else 6) * largest, joined
    partition = 0 if width == 4 and is_offloaded else 4 * own
    return 4 * size.trainable, 4 * largest, partition + 4 * (plan.bucket + at_once)


def _sub_groups(plan: Execution, job: Workload) -> list[int]:
    """Stage 3 ends each with the slice that fills it."""
    groups = [0]
    for values in job.size.trained:
        if groups[-1] >= plan.sub_group:
            groups.append(0)
        groups[-1] += math.ceil(values / job.ranks)
    return groups


def _activations(plan: Execution, size: ModelSize, tokens: int) -> float:
    # What a gated block keeps for the backward pass, per token. The compiler recomputes norms and activations.
    attention, mlp = _attention(plan, size), (3 if plan.compile else 4) * size.mlp_width
    block = 4 * size.width + attention + (0 if plan.tiled_mlp else mlp)
    if not plan.compile:
        block += 2 * size.width * 4 // size.bytes_per_value
    inputs = size.width * (1 if plan.offload_activations else size.layers)
    kept = inputs + block if plan.gradient_checkpointing else size.layers * block
    logits = min(plan.head_chunk, tokens) * size.vocabulary
    # Compiled, a chunk's logits and their gradient. Uncompiled, one overwrites the other, a widened block at a time.
    head = logits * size.bytes_per_value * (2 if plan.compile else 1) * (1 + len(size.extra_models))
    head += 0 if plan.compile else 20 * min(logits, GPU_BLOCK if plan.on_gpu else CPU_BLOCK)
    head_gradient = size.width * size.vocabulary * size.bytes_per_value * size.trains_head
    through_mlp = (mlp + 3 * size.mlp_width) / MLP_TILES + 3 * size.width if plan.tiled_mlp else 3 * size.mlp_width
    backward = tokens * max(through_mlp, attention) * size.bytes_per_value
    # The backward pass needs each adapted copy of the experts, and makes a gradient of one block's at a time.
    experts = size.adapted_experts + (size.adapted_experts if plan.gradient_checkpointing else size.all_adapted_experts)
    return (tokens * kept + experts) * size.bytes_per_value + head_gradient + max(head, backward)


def _attention(plan: Execution, size: ModelSize) -> int:
    """Queries, keys, values and the result, by a rank's token. Shared out by heads, the result is held twice."""
    heads, ranks = size.heads, plan.sequence_parallel
    if ranks == 1 or not heads.queries:
        return 2 * heads.query_width + 2 * heads.key_width
    own = heads.of_one_rank(ranks)
    return 2 * ranks * (own.query_width + own.key_width) + heads.query_width


def estimate_host_memory(plan: Execution, job: Workload) -> HostMemory:
    size, share = job.size, job.checkpoint_bytes
    model = sum(each.parameters + each.towers for each in (size, *size.extra_models)) * size.bytes_per_value
    staging = min(share, max(plan.staging_bytes, min(share / 8, 2 * GIB)))
    inputs = plan.offload_activations * job.most_tokens(plan) * size.layers * size.width * size.bytes_per_value
    each_rank = (_offloaded(plan, job) + inputs, staging, _LIBRARY_BYTES[plan.on_gpu])
    return HostMemory(model, *(job.local_ranks * each for each in each_rank))


def _pinned(size: float) -> float:
    """PyTorch rounds each pinned buffer up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length() if size else 0


def _offloaded(plan: Execution, job: Workload) -> float:
    if plan.offload == "none":
        return 0
    size, buffer = job.size, _pinned if plan.pinned else float
    own, width = size.trainable / job.ranks, size.bytes_per_value
    moments = 4 * job.moments * own
    if plan.zero_stage < 3:
        # Weights and gradients in fp32, in fp32 training their sums too, and what goes back to the device.
        flat = (2 + (width == 4)) * buffer(4 * own) + buffer(width * own)
        return moments + flat + buffer(width * max(size.trained, default=0))
    # The gradients' sums, and each sub-group's weights and gradients.
    total = moments + buffer(4 * own) + 2 * sum(buffer(4 * group) for group in _sub_groups(plan, job))
    if plan.offload == "all":
        # Trained slices move into one buffer that is always pinned. PyTorch keeps the pinned ones that they came from.
        slices = size.frozen + size.trained if plan.pinned else size.frozen
        total += sum(buffer(width * each / job.ranks) for each in slices)
        total += _pinned(width * own) if plan.on_gpu else width * own
    return total
