"""Summing the results of many passes on the device, to be read once."""

from typing import NamedTuple

import torch

from tuneyard.trainer.batching.micro_batch import MicroBatch
from tuneyard.trainer.losses.head import CROSS_ENTROPY, STATISTICS
from tuneyard.trainer.modeling.forward import Output
from tuneyard.trainer.ranks import Ranks


class Sums(NamedTuple):
    loss: float
    router_loss: float
    example_cross_entropy: float  # The sum of the examples' means.
    statistics: list[float]  # The head's, summed over real targets.


class Totals:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sums = torch.zeros(3 + STATISTICS, dtype=torch.float64, device=ranks.device)

    @torch.no_grad()
    def add(self, batch: MicroBatch, output: Output) -> None:
        statistics = output.statistics.double()
        scalars = [output.loss, output.router_loss, statistics[CROSS_ENTROPY] @ batch.example_shares]
        is_real = batch.example_shares > 0
        self._sums += torch.cat([torch.stack([value.double() for value in scalars]), (statistics * is_real).sum(1)])

    def over_ranks(self) -> Sums:
        sums = self._ranks.sum(self._sums) if self._ranks.count > 1 else self._sums
        loss, router_loss, example_cross_entropy, *statistics = sums.tolist()
        return Sums(loss, router_loss, example_cross_entropy, statistics)
