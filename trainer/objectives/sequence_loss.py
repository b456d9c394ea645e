"""A loss that compares whole sequences, by their targets' log-probabilities."""

import torch
from torch import Tensor

from ..batching.micro_batch import MicroBatch

# By name, a micro-batch's share of each of the step's figures. As with the loss, the shares only add up.
Figures = dict[str, Tensor]


class SequenceLoss:
    """One step's, or one evaluation's. As it stands it is 0, for a pass that wants only the log-probabilities."""

    def __init__(self, temperature: float = 1.0) -> None:
        self.temperature = temperature  # It divides the logits.

    def term_ends(self, batch: MicroBatch) -> list[int]:
        """How many targets there are up to the end of each of its terms. The head's chunks end where these do."""
        return batch.bundle_ends

    def __call__(self, log_probabilities: Tensor, batch: MicroBatch) -> tuple[Tensor, Figures]:
        """The micro-batch's share of the loss, from a value for each target. An idle rank's dummy never comes here.

        No term may depend on another's targets. The head relies on that, and asks before it has all the values.
        """
        return 0 * log_probabilities.sum(), {}


def sum_by_example(values: Tensor, batch: MicroBatch) -> Tensor:
    """From a value for each target. In fp64, since a loss takes the small difference of two large sums."""
    sums = torch.zeros(len(batch.step_examples), dtype=torch.float64, device=values.device)
    return sums.index_add(0, batch.example_numbers, values.double())
