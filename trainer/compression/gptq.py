"""Rounding that passes each weight's error on to the weights still to be rounded (GPTQ, arXiv 2210.17323).

The quantizers take a group's levels from its extremes. So the result is a weight whose plain rounding is what GPTQ
chose, and training, checkpoints and exports need to know nothing of it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .calibration import Piece
from .quantizers import WEIGHTS_AT_ONCE, Groups, Quantizer, quantize

_RANGES = 11
_COLUMNS_AT_ONCE = 64
# The share of its distance from its level that a weight keeps. Training can then move the doubtful ones first, while a
# small change of scale moves none.
_LEANING = 0.5


@dataclass(frozen=True)
class Rounder:
    """The `Fitter` of quantization."""

    quantizer: Quantizer
    group_size: int
    stored_as: torch.dtype

    def prepare(self, stage: list[str]) -> None:
        """It needs nothing beside the weights."""

    def fit(self, wanted: dict[str, Tensor], gram: Tensor) -> dict[str, Piece]:
        # Rows are independent, and a column takes as many steps however long it is.
        joined = torch.cat(list(wanted.values()))
        joined = round_with_feedback(joined, gram, self.quantizer, self.group_size, self.stored_as)
        weights = joined.split([len(each) for each in wanted.values()])
        return {name: {"weight": weight} for name, weight in zip(wanted, weights, strict=True)}

    def weight(self, name: str, piece: Piece) -> Tensor:
        return quantize(piece["weight"], self.quantizer, self.group_size, training=False)


@torch.no_grad()
def round_with_feedback(
    weight: Tensor, gram: Tensor, quantizer: Quantizer, group_size: int, stored_as: torch.dtype
) -> Tensor:
    """`gram` is the inputs' damped X'X."""
    size = weight.shape[1] if group_size == -1 else group_size
    # The last column is rounded first, so that the inputs that matter most have the most others to make up for them.
    order = gram.diagonal().argsort(stable=True)
    factor = torch.linalg.cholesky(gram[order[:, None], order])
    pivots = factor.diagonal().clone()
    groups = Groups.of(weight, size)._replace(stored_as=stored_as)
    groups = _with_best_ranges(groups, pivots.square()[order.argsort()].view(-1, size), quantizer)
    pull = _pull_to_ends(groups.values)

    levels = quantizer.levels(groups).transpose(0, 1).contiguous()
    columns, pulls = (each.flatten(1).T[order] for each in (groups.values, pull))
    rounded, wanted = _round_columns(columns, pulls, factor.div_(pivots), levels, (order // size).tolist())
    leaning = rounded.lerp_(wanted, _LEANING)[order.argsort()].T.reshape_as(pull)
    return leaning.add_(pull).clamp_(groups.low, groups.high).flatten(1).to(stored_as)


def _with_best_ranges(groups: Groups, costs: Tensor, quantizer: Quantizer) -> Groups:
    """Narrowed as far as gives the least squared error. `costs` is what an error in each column weighs."""
    rows = max(1, WEIGHTS_AT_ONCE[costs.device.type] // costs.numel())
    ends = []
    for values, low, high in zip(*(each.split(rows) for each in groups[:3]), strict=True):
        low, high = low.clamp_max(0), high.clamp_min(0)  # Every format holds 0.
        best, least = torch.ones_like(low), torch.full_like(low, torch.inf)
        for step in range(_RANGES):
            share = 1 - step / (10 * quantizer.bits)
            change = quantizer.round(Groups(values, low * share, high * share, groups.stored_as), training=False)
            error = change.sub_(values).square_().mul_(costs).sum(-1, keepdim=True)
            best, least = best.masked_fill(error < least, share), error.minimum(least)
        # Extremes that lie on levels are far from changing the zero point.
        levels = quantizer.levels(Groups(values, low * best, high * best, groups.stored_as))
        ends.append((levels[..., [0, -1]] * (high > low)).to(groups.stored_as).to(values.dtype))
    low, high = torch.cat(ends).split(1, -1)
    return groups._replace(low=low, high=high)


def _pull_to_ends(values: Tensor) -> Tensor:
    """Infinite for each group's smallest and largest weight, which must stay its extremes, and 0 for the others."""
    lowest = values.argmin(-1, keepdim=True)
    highest = values.scatter(-1, lowest, -torch.inf).argmax(-1, keepdim=True)
    return torch.zeros_like(values).scatter_(-1, lowest, -torch.inf).scatter_(-1, highest, torch.inf)


def _round_columns(
    columns: Tensor, pulls: Tensor, feedback: Tensor, levels: Tensor, group_of: list[int]
) -> tuple[Tensor, Tensor]:
    """Each column's levels, and the values that were rounded to them. `levels` is `[groups, outputs, levels]`.

    With X'X = LL', the outputs' squared error is that of (W - Q)L. `feedback` is L with a diagonal of 1, so a column
    takes in the errors of those after it. That is the paper's result, without its inverse.
    """
    between = (levels[..., 1:] + levels[..., :-1]) / 2
    wanted, rounded, errors = columns.clone(), torch.empty_like(columns), torch.empty_like(columns)
    for end in range(len(columns), 0, -_COLUMNS_AT_ONCE):
        start = max(0, end - _COLUMNS_AT_ONCE)
        for at in reversed(range(start, end)):
            wanted[at].addmv_(errors[at + 1 : end].T, feedback[at + 1 : end, at])
            codes = torch.searchsorted(between[group_of[at]], (wanted[at] + pulls[at])[:, None])
            torch.gather(levels[group_of[at]], 1, codes, out=rounded[at, :, None])
            torch.sub(columns[at], rounded[at], out=errors[at])
        wanted[:start].addmm_(feedback[start:end, :start].T, errors[start:end])
    return rounded, wanted
