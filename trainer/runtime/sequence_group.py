"""The ranks that share each micro-batch, in sequence parallelism.

ZeRO knows nothing of them. Each rank's loss is a share of the step's, so gradients are summed over all ranks as ever.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .ranks import TIMEOUT, Ranks

# This rank's, by size. An operator cannot be given one.
_PROCESS_GROUPS: dict[int, Any] = {}


@dataclass(frozen=True)
class SequenceGroup:
    index: int = 0
    size: int = 1

    @classmethod
    def of(cls, ranks: Ranks, size: int) -> Self:
        """Neighbouring ranks, which share a node where they can. Collective."""
        if size > 1 and size not in _PROCESS_GROUPS:
            _PROCESS_GROUPS[size], _ = dist.new_subgroups(size, timeout=TIMEOUT)
        return cls(ranks.index % size, size)

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values, group=_PROCESS_GROUPS[self.size])
        return values


ALONE = SequenceGroup()


@torch.library.custom_op("tuneyard::all_to_all", mutates_args=())
def all_to_all(parts: Tensor) -> Tensor:
    """From a part for each rank of the group, to a part from each. As an operator, it leaves a compiled block whole."""
    received = _like(parts)
    dist.all_to_all_single(received, parts.contiguous(), group=_PROCESS_GROUPS[len(parts)])
    return received


def _like(parts: Tensor) -> Tensor:
    return parts.new_empty(parts.shape)


all_to_all.register_fake(_like)
all_to_all.register_autograd(lambda _, upstream: all_to_all(upstream))
