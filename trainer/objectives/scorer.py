"""The log-probabilities that the model in training gives some examples, without a gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..batching.loader import Batch, Loader
from ..batching.micro_batch import MicroBatch
from ..runtime.ranks import Ranks
from .head import CROSS_ENTROPY
from .module import Output
from .sequence_loss import SequenceLoss

Forward = Callable[[MicroBatch, SequenceLoss | None], Output]


@dataclass(frozen=True)
class Scorer:
    """Collective. Every rank gets the whole result, on its device."""

    forward: Forward
    loader: Loader
    ranks: Ranks
    between: Callable[[], None] = lambda: None  # Called on all ranks before each micro-batch.

    @torch.no_grad()
    def targets(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Of each target, with the examples laid end to end: a micro-batch's `step_targets` point into it."""
        values = torch.zeros(int(batch.target_counts.sum()), device=self.ranks.device)
        for _, micro_batch in self.loader.in_parts(batch, np.zeros(len(batch.indices))):
            self.between()
            on_device = micro_batch.to(self.ranks.device)
            output = self.forward(on_device, SequenceLoss(temperature))
            if micro_batch.has_targets:
                values[on_device.step_targets] = -output.statistics[CROSS_ENTROPY]
        return self.ranks.sum(values)

    def examples(self, batch: Batch) -> Tensor:
        """Summed over each example, in fp64."""
        totals = self.targets(batch).double().cumsum(0)[np.cumsum(batch.target_counts) - 1]
        return totals.diff(prepend=totals.new_zeros(1))
