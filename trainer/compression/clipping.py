"""BitDistiller's asymmetric clip search: for each group, the range whose rounding changes the output least."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .quantizers import WEIGHTS_AT_ONCE, Groups, Quantizer

_SHRINKS = [1 - step / 20 for step in range(10)]


@torch.no_grad()
def search_bounds(
    weight: Tensor, grams: Tensor, quantizer: Quantizer, between: Callable[[], None] = lambda: None, rows: int = 0
) -> tuple[Tensor, Tensor]:
    """The lower and upper bounds, each `[outputs, groups]`. `grams` is each group's X'X.

    A change d to a group changes its outputs by Xd, whose square is d'(X'X)d: the cost is the same for any number
    of tokens. It searches as many `rows` at a time as suit the device, unless told.
    """
    rows = rows or max(1, WEIGHTS_AT_ONCE[weight.device.type] // weight.shape[1])
    lows, highs = [], []
    for part in weight.split(rows):
        between()
        groups = Groups.of(part, grams.shape[-1]).map(lambda each: each.transpose(0, 1).contiguous())
        best_low, best_high = _search(groups, grams.to(groups.values.dtype), quantizer)
        lows.append(best_low.T)
        highs.append(best_high.T)
    return torch.cat(lows).to(weight.dtype), torch.cat(highs).to(weight.dtype)


def _search(groups: Groups, grams: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    """`groups` is `[groups, rows, group size]`. The first of the smallest errors wins."""
    best_low, best_high, least = groups.low, groups.high, torch.full_like(groups.low, torch.inf)
    for of_high, of_low in itertools.product(_SHRINKS, repeat=2):
        # The bounds as the weights will hold them.
        low, high = (
            (extreme * share).to(groups.stored_as).to(extreme.dtype)
            for extreme, share in ((groups.low, of_low), (groups.high, of_high))
        )
        clamped = groups.map(partial(torch.clamp, min=low, max=high))
        change = quantizer.round(clamped, training=False).sub_(groups.values)
        error = (change @ grams).mul_(change).sum(-1, keepdim=True)
        is_better = error < least
        least = error.minimum(least)
        best_low, best_high = low.where(is_better, best_low), high.where(is_better, best_high)
    return best_low[..., 0], best_high[..., 0]


@torch.no_grad()
def clip(weight: Tensor, low: Tensor, high: Tensor) -> None:
    groups = weight.unflatten(1, (low.shape[1], -1))
    groups.copy_(groups.clamp(low[..., None], high[..., None]))
