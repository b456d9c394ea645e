"""Sequence parallelism within attention, as in DeepSpeed-Ulysses (arXiv 2309.14509).

Elsewhere a rank has a slice of the tokens. For attention it trades that for all the tokens of some of the heads.
"""

import operator
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ..modeling.config import Heads
from ..runtime.sequence_group import all_to_all


def attend_by_heads(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, ranks: int) -> Tensor:
    """All are `[tokens, heads, size]`. Collective."""
    ranks = operator.index(ranks)  # Or the compiler would take it for a size that varies.
    heads = Heads(query.shape[1], key.shape[1], key.shape[2], value.shape[2])
    own = heads.of_one_rank(ranks)
    if (copies := heads.queries // heads.keys // (own.queries // own.keys)) > 1:
        key, value = (part.repeat_interleave(copies, dim=1) for part in (key, value))
    output = attend(_to_heads(query, ranks, own.queries), *(_to_heads(part, ranks, own.keys) for part in (key, value)))
    by_rank: Tensor = all_to_all(output.unflatten(0, (ranks, -1)))
    return by_rank.transpose(0, 1).flatten(1, 2)[:, : heads.queries].contiguous()


def _to_heads(part: Tensor, ranks: int, each: int) -> Tensor:
    """Where the ranks do not divide the heads, the last ones get heads of zeros."""
    if missing := ranks * each - part.shape[1]:
        part = F.pad(part, (0, 0, 0, missing))
    return all_to_all(part.unflatten(1, (ranks, each)).transpose(0, 1)).flatten(0, 1)  # type: ignore[no-any-return]
