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


class AcrossSlices(SequenceLoss):
    """Each rank of a sequence group takes the whole micro-batch's loss, and the gradient at its own targets."""

    def __init__(self, loss: SequenceLoss) -> None:
        super().__init__(loss.temperature)
        self._loss = loss

    def term_ends(self, batch: MicroBatch) -> list[int]:
        return [len(batch.targets)]  # So it is asked once on every rank, as a collective must be.

    def __call__(self, log_probabilities: Tensor, batch: MicroBatch) -> tuple[Tensor, Figures]:
        assert batch.own_targets is not None
        places, own, ranks = batch.own_targets, log_probabilities[: len(batch.own_targets)], batch.group.size
        everyones = batch.group.sum(own.new_zeros(len(batch.whole.targets)).index_copy_(0, places, own.detach()))
        value, figures = self._loss(everyones.index_copy(0, places, own), batch.whole)
        # The ranks' values are summed, and so are their gradients, but those are already shares.
        value = value - value.detach() + value.detach() / ranks
        return value, {name: share / ranks for name, share in figures.items()}


def sum_by_example(values: Tensor, batch: MicroBatch) -> Tensor:
    """From a value for each target. In fp64, since a loss takes the small difference of two large sums."""
    sums = torch.zeros(len(batch.step_examples), dtype=torch.float64, device=values.device)
    return sums.index_add(0, batch.example_numbers, values.double())
