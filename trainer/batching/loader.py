"""One rank's micro-batches for a set of examples whose loss is normalised together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuneyard.core.spec import Weighting
from tuneyard.trainer.batching.dealing import deal
from tuneyard.trainer.batching.micro_batch import MicroBatch, collate
from tuneyard.trainer.batching.steps import Indices
from tuneyard.trainer.data import Examples


def example_weights(target_counts: Indices, weighting: Weighting) -> NDArray[np.float64]:
    """The weight of each example's targets. Computed over the whole step, this is all the normalising there is."""
    examples = len(target_counts)
    if weighting == "sequence":
        return np.asarray(1 / (examples * target_counts))
    return np.full(examples, 1 / (examples if weighting == "sequence_sum" else int(target_counts.sum())))


@dataclass(frozen=True)
class Step:
    """This rank's micro-batches, and the counts of the whole step."""

    number: int
    micro_batches: list[MicroBatch]
    examples: int
    tokens: int
    targets: int


@dataclass(frozen=True)
class Loader:
    rank: int
    ranks: int
    capacity: int
    packed: bool
    multiple: int

    def step(self, number: int, examples: Examples, indices: Indices, weighting: Weighting) -> Step:
        counts = examples.target_counts[indices]
        batches = list(self.micro_batches(examples, indices, example_weights(counts, weighting)))
        return Step(number, batches, len(indices), int(examples.lengths[indices].sum()), int(counts.sum()))

    def micro_batches(self, examples: Examples, indices: Indices, weights: NDArray[np.float64]) -> Iterator[MicroBatch]:
        dealt = deal(examples.lengths[indices].tolist(), self.ranks, self.capacity, packed=self.packed)
        for group in dealt[self.rank]:
            taken = examples.take(indices[group].tolist()) if group else []
            yield collate(taken, weights[group].tolist(), packed=self.packed, multiple=self.multiple)
