"""The code behind each name in `core/launch/doctor_checks.py`, but for the prerequisites."""

import gc
from collections.abc import Callable
from functools import partial

from tuneyard.core.launch.doctor_checks import COMPILED_BLOCKS, COMPILER, CheckRequest, Finding
from tuneyard.core.spec import CrossEntropyLoss, GemLoss, Loss

from ..forward.kernels import GPU_KERNELS
from . import distributed, fast_paths
from .harness import Harness, skipped

_EACH_LOSS: list[Loss] = [CrossEntropyLoss(), GemLoss(), fast_paths.DIVERGENCES[0]]
_CHECKS: dict[str, Callable[[Harness], Finding]] = {
    **{f"attention: {name}": partial(fast_paths.attention_kernel, name=name) for name in GPU_KERNELS},
    "packing": fast_paths.layout,
    "padding": partial(fast_paths.layout, batching="pad"),
    "shared prefixes": partial(fast_paths.layout, share=True),
    "trimmed last block": partial(fast_paths.layout, trim=True),
    "head: cross-entropy": partial(fast_paths.head, losses=[CrossEntropyLoss()]),
    "head: GEM": partial(fast_paths.head, losses=[GemLoss()]),
    "head: distillation": partial(fast_paths.head, losses=fast_paths.DIVERGENCES),
    "collectives": distributed.collectives,
    "transport": distributed.transport,
    COMPILER.name: fast_paths.compiler,
    COMPILED_BLOCKS.name: partial(fast_paths.head, losses=_EACH_LOSS, compiled=True),
    "gradient checkpointing": fast_paths.gradient_checkpointing,
    "optimizer step": distributed.optimizer_step,
    "fp8": fast_paths.fp8,
    "4-bit base": fast_paths.four_bit_base,
    "speed": distributed.speed,
}


def run_check(order: CheckRequest, harness: Harness) -> Finding:
    if order.check == COMPILED_BLOCKS.name and COMPILER.name not in order.passed:
        return skipped("the compiler does not work")
    harness.compiles = harness.device.type == "cuda" and COMPILED_BLOCKS.name in order.passed
    gc.collect()  # An earlier check's engine.
    return _CHECKS[order.check](harness)
