"""What the `auto` resources mean for a model on some hardware. None of these choices changes the result."""

from dataclasses import dataclass
from typing import Literal

from tuneyard.core.spec import Resources

Offload = Literal["none", "optimizer", "all"]

_CPU_TOKENS = 1024
_GPU_TOKENS = (16_384, 8_192, 4_096)
_USABLE_SHARE = 0.85
# Values kept for the backward pass, per token, block and unit of width.
_ACTIVATIONS = 24


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    trainable: int
    layers: int
    width: int
    vocabulary: int
    bytes_per_value: int
    teacher_bytes: int = 0
    rounded_bytes: int = 0  # Of quantized layers' copies, which stages 1 and 2 hold through a step.


@dataclass(frozen=True)
class Execution:
    zero_stage: int
    offload: Offload
    gradient_checkpointing: bool
    micro_batch_tokens: int
    compile: bool
    head_chunk: int


def head_chunk(on_gpu: bool) -> int:
    return 4096 if on_gpu else 512


def _capacities(wanted: Resources, on_gpu: bool) -> list[int]:
    if wanted.micro_batch_tokens != "auto":
        return [wanted.micro_batch_tokens]
    return list(_GPU_TOKENS) if on_gpu else [_CPU_TOKENS]


def smallest_capacity(wanted: Resources, on_gpu: bool) -> int:
    return _capacities(wanted, on_gpu)[-1]


def plan_execution(wanted: Resources, size: ModelSize, longest: int, gpu_bytes: int | None) -> Execution:
    """The fastest settings that should fit, or else the smallest. `gpu_bytes` is None on a CPU."""
    on_gpu = gpu_bytes is not None
    # With one rank there is nothing to partition, and stage 1 copies gradients once a step, not once a pass.
    stages = [wanted.zero_stage] if wanted.zero_stage != "auto" else [2, 3] if wanted.ranks > 1 else [1, 3]
    offloads: list[Offload] = ["none", "optimizer", "all"]
    if isinstance(wanted.offload, bool):
        offloads = ["optimizer" if wanted.offload else "none"]
    elif wanted.offload != "auto":
        offloads = [wanted.offload]
    recomputing = [False, True] if wanted.gradient_checkpointing == "auto" else [wanted.gradient_checkpointing]
    compiled = on_gpu if wanted.compile == "auto" else wanted.compile

    fastest_first = [
        Execution(stage, offload, recompute, tokens, compiled, head_chunk(on_gpu))
        for offload in offloads
        for recompute in recomputing
        for stage in stages
        for tokens in _capacities(wanted, on_gpu)
        if offload != "all" or stage == 3
    ]
    if gpu_bytes is None:
        return fastest_first[0]
    budget = _USABLE_SHARE * gpu_bytes
    fitting = (plan for plan in fastest_first if estimate_bytes(plan, size, longest, wanted.ranks) <= budget)
    return next(fitting, fastest_first[-1])


def estimate_bytes(plan: Execution, size: ModelSize, longest: int, ranks: int) -> float:
    """A rough figure for one GPU's peak memory."""
    whole = size.parameters * size.bytes_per_value
    weights: float = whole
    if plan.zero_stage == 3:
        # Gathered weights are kept for the backward pass, unless that recomputes their block.
        gathered = whole / size.layers if plan.gradient_checkpointing else whole
        weights = gathered + (0 if plan.offload == "all" else whole / ranks)
    is_offloaded = plan.offload != "none"
    # Only stage 3 sums its fp32 gradients on the host.
    gradients = (
        0 if is_offloaded and plan.zero_stage == 3 else 4 * size.trainable / (ranks if plan.zero_stage > 1 else 1)
    )
    masters_and_moments = 0 if is_offloaded else 12 * size.trainable / ranks
    per_token = size.layers + _ACTIVATIONS if plan.gradient_checkpointing else size.layers * _ACTIVATIONS
    activations = max(plan.micro_batch_tokens, longest) * per_token * size.width * size.bytes_per_value
    head = (16 if size.teacher_bytes else 8) * plan.head_chunk * size.vocabulary
    # Under stage 3 the backward pass keeps them, unless it recomputes their block.
    rounded = 0 if plan.zero_stage == 3 and plan.gradient_checkpointing else size.rounded_bytes
    return size.teacher_bytes + rounded + weights + gradients + masters_and_moments + activations + head
