"""Summing the results of many micro-batches on the device, to be read once."""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..batching.micro_batch import MicroBatch
from ..runtime.ranks import Ranks
from .head import CROSS_ENTROPY
from .module import Output
from .sequence_loss import Figures


class Sums(NamedTuple):
    loss: float
    router_loss: float
    example_cross_entropy: float  # The sum of the examples' means.
    computed_tokens: int  # Without padding, and with a shared prefix counted once.
    statistics: list[float]  # The head's, summed over the counted targets.
    figures: dict[str, float]  # A sequence loss's own.


class Totals:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sums = torch.zeros((), dtype=torch.float64, device=ranks.device)
        self._figures: Figures = {}

    @torch.no_grad()
    def add(self, batch: MicroBatch, output: Output) -> None:
        statistics = output.statistics.double()
        is_counted = batch.example_shares > 0
        tokens = batch.attention_mask.sum() * (not batch.is_dummy)
        scalars = [output.loss, output.router_loss, statistics[CROSS_ENTROPY] @ batch.example_shares, tokens]
        sums = torch.cat([torch.stack([value.double() for value in scalars]), (statistics * is_counted).sum(1)])
        self._sums = self._sums + sums
        for name, share in output.figures.items():
            self._figures[name] = share.double() + self._figures.get(name, 0)

    def over_ranks(self) -> Sums:
        sums = self._ranks.sum(F.pad(self._sums, (1, 0), value=len(self._figures)))
        has_figures, loss, router_loss, example_cross_entropy, computed_tokens, *statistics = sums.tolist()
        figures: defaultdict[str, float] = defaultdict(float)
        if has_figures:  # By name, since an idle rank has none.
            for of_rank in self._ranks.gather({name: float(share) for name, share in self._figures.items()}):
                for name, total in of_rank.items():
                    figures[name] += total
        return Sums(loss, router_loss, example_cross_entropy, round(computed_tokens), statistics, dict(figures))
