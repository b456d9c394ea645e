"""One rank's micro-batches for a set of examples whose loss is normalised together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.examples import Example, Examples
from ..runtime.sequence_group import ALONE, SequenceGroup
from .bundles import Bundle, bundles, whole_groups
from .dealing import deal
from .micro_batch import MicroBatch, collate, collate_shared
from .slicing import slice_of
from .steps import Indices, groups_of
from .weights import Rule, example_weights

BUNDLES_PER_DEAL = 1024


@dataclass(frozen=True)
class Batch:
    """The same on all ranks."""

    examples: Examples
    indices: Indices
    bundles: list[Bundle]  # Each position in `indices` is in one of them.
    # The weight of each example's targets in the loss, if they are not to follow the objective's rule.
    weights: NDArray[np.float64] | None = None

    @cached_property
    def target_counts(self) -> Indices:
        return self.examples.target_counts[self.indices]

    @cached_property
    def is_counted(self) -> NDArray[np.bool_]:
        """Whether each example is in the head's statistics. Rejected answers are not, unless all are."""
        is_rejected = self.examples.is_rejected[self.indices]
        return is_rejected if is_rejected.all() else ~is_rejected

    def weights_by(self, weighting: Rule) -> NDArray[np.float64]:
        if self.weights is not None:
            return self.weights
        return example_weights(self.target_counts, weighting, groups_of(self.indices, self.examples.group_starts))


@dataclass(frozen=True)
class Step:
    """This rank's micro-batches, and the counts of the whole step."""

    number: int
    batch: Batch
    micro_batches: list[MicroBatch]
    examples: int
    tokens: int
    targets: int
    counted_targets: int
    pairs: int  # Of a token and one that it looks back at.


@dataclass(frozen=True)
class Loader:
    """In sequence parallelism it deals to groups: they are its `ranks`, and have its `capacity`."""

    rank: int
    ranks: int
    capacity: int
    packed: bool
    multiple: int
    shares_prefixes: bool = False
    keeps_groups: bool = False  # Whole, whatever the capacity.
    group: SequenceGroup = ALONE

    def batch(self, examples: Examples, indices: Indices) -> Batch:
        if self.keeps_groups:
            return Batch(examples, indices, list(whole_groups(examples, indices, shared=self.shares_prefixes)))
        lengths = examples.lengths[indices].tolist()
        if not self.shares_prefixes:  # A group would gain nothing by staying together, and balance ranks worse.
            return Batch(examples, indices, [Bundle.of_one(*each) for each in enumerate(lengths)])
        # A bundle of more than a rank's share would keep the others waiting for longer than it saves.
        capacity = min(self.capacity, sum(lengths) // self.ranks)
        return Batch(examples, indices, list(bundles(examples, indices, capacity)))

    def step(self, number: int, batch: Batch, weighting: Rule) -> Step:
        counts, lengths = batch.target_counts, batch.examples.lengths[batch.indices]
        return Step(
            number=number,
            batch=batch,
            micro_batches=list(self.micro_batches(batch, batch.weights_by(weighting))),
            examples=len(lengths),
            tokens=int(lengths.sum()),
            targets=int(counts.sum()),
            counted_targets=int(counts[batch.is_counted].sum()),
            pairs=int((lengths * (lengths + 1) // 2).sum()),
        )

    def micro_batches(self, batch: Batch, weights: NDArray[np.float64]) -> Iterator[MicroBatch]:
        starts = np.cumsum(batch.target_counts) - batch.target_counts
        for chosen in self._deal(batch):
            whole = self._micro_batch(batch, [batch.bundles[number] for number in chosen], weights, starts)
            yield slice_of(whole, self.group)

    def in_parts(self, batch: Batch, weights: NDArray[np.float64]) -> Iterator[tuple[float, MicroBatch]]:
        """For a batch of any size, since dealing takes quadratic time. Each comes with the share that is done."""
        count = len(batch.bundles)
        for first in range(0, count, BUNDLES_PER_DEAL):
            part = replace(batch, bundles=batch.bundles[first : first + BUNDLES_PER_DEAL])
            dealt = list(self.micro_batches(part, weights))
            for done, micro_batch in enumerate(dealt):
                yield (first + len(part.bundles) * done / len(dealt)) / count, micro_batch

    def _deal(self, batch: Batch) -> list[list[int]]:
        part = batch.bundles
        if self.packed:
            sizes = [each.size for each in part]
        else:
            sizes = [int(batch.examples.lengths[batch.indices[each.positions]].max()) for each in part]
        costs, rows = [each.cost for each in part], [len(each.positions) for each in part]
        return deal(sizes, self.ranks, self.capacity, packed=self.packed, costs=costs, rows=rows)[self.rank]

    def _micro_batch(
        self, batch: Batch, chosen: list[Bundle], weights: NDArray[np.float64], starts: Indices
    ) -> MicroBatch:
        if not chosen:
            return self.collate([], [])
        positions = np.array([position for each in chosen for position in each.positions])
        collated = self.collate(batch.examples.take(batch.indices[positions].tolist()), weights[positions].tolist())
        counts = batch.target_counts[positions]
        ends = np.cumsum(counts)
        return replace(
            collated,
            example_shares=collated.example_shares * torch.from_numpy(np.repeat(batch.is_counted[positions], counts)),
            step_examples=torch.from_numpy(positions),
            step_targets=collated.step_targets + torch.from_numpy(np.repeat(starts[positions] - ends + counts, counts)),
            bundle_ends=ends[np.cumsum([len(each.positions) for each in chosen]) - 1].tolist(),
        )

    def collate(self, examples: Sequence[Example], weights: Sequence[float]) -> MicroBatch:
        if self.shares_prefixes:
            return collate_shared(examples, weights, multiple=self.multiple)
        return collate(examples, weights, packed=self.packed, multiple=self.multiple)
