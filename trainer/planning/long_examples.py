"""The steps that fit a longer example than gradient checkpointing alone does."""

from typing import Any, NamedTuple

from tuneyard.core.spec import Resources

from .memory import Workload

# On a CPU and a GPU. If so few tokens do not fit, it is the model that is too large.
_SHORT = {False: 256, True: 4096}


class LongStep(NamedTuple):
    sequence_parallel: int
    tiled_mlp: bool
    offload_activations: bool


def long_steps(wanted: Resources, job: Workload, *, on_gpu: bool) -> list[LongStep]:
    """Fastest first, each holding less than the one before. Only the first is for examples that need no help."""
    degrees = _degrees(job) if wanted.sequence_parallel == "auto" else [wanted.sequence_parallel]
    tiling = _choices(wanted.tiled_mlp, can=job.size.can_tile)
    can_offload = job.size.can_recompute and wanted.gradient_checkpointing is not False
    is_of_use = on_gpu or wanted.offload_activations is True
    offloading = _choices(wanted.offload_activations, can=can_offload and is_of_use)
    # Between nodes, the exchanges of every layer would go over the network.
    in_a_node = [degree for degree in degrees if degree <= job.local_ranks] or degrees
    steps = [
        *(LongStep(degree, tiling[0], offloading[0]) for degree in in_a_node),
        LongStep(in_a_node[-1], tiling[-1], offloading[0]),
        *(LongStep(degree, tiling[-1], offloading[-1]) for degree in degrees[len(in_a_node) - 1 :]),
    ]
    return list(dict.fromkeys(steps)) if job.unsplit_tokens > _SHORT[on_gpu] else steps[:1]


def _choices(wanted: Any, *, can: bool) -> list[bool]:
    return [False] if not can else [False, True] if wanted == "auto" else [wanted]


def _degrees(job: Workload) -> list[int]:
    """Those whose groups lie within a node, or take whole nodes. With more ranks than heads, some would only wait."""
    most = min(job.ranks, max(1, job.size.heads.queries)) if job.can_split else 1
    dividing = (degree for degree in range(1, most + 1) if job.ranks % degree == 0)
    return [degree for degree in dividing if job.local_ranks % degree == 0 or degree % job.local_ranks == 0]
