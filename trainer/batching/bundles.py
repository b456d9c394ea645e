"""Keeping a group's examples in one micro-batch, where their common start is computed once and a loss sees them all."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from ..data.examples import Examples
from .dealing import Positions, work
from .prefixes import common_length
from .steps import Indices, groups_of

# Only attention sees a shared token again. What it keeps of one is under a third of a block's activations.
_REPEATS_PER_TOKEN = 3
_SAMPLED_GROUPS = 64


class Bundle(NamedTuple):
    """Examples that are never split between ranks or micro-batches."""

    positions: Positions
    tokens: int
    repeated: int  # Of the tokens, those that an example has in common with the next.
    cost: float

    @classmethod
    def of_one(cls, position: int, tokens: int) -> "Bundle":
        return cls([position], tokens, 0, work(tokens))

    @property
    def size(self) -> int:
        """How much of a micro-batch's capacity it takes."""
        return self.tokens - self.repeated * (_REPEATS_PER_TOKEN - 1) // _REPEATS_PER_TOKEN

    def followed_by(self, other: "Bundle", shared: int) -> "Bundle":
        return Bundle(
            self.positions + other.positions,
            self.tokens + other.tokens,
            self.repeated + other.repeated + shared,
            self.cost + other.cost - shared,
        )


def bundles(examples: Examples, indices: Indices, capacity: int) -> Iterator[Bundle]:
    """One for each group among `indices` that fits a micro-batch, and several for one that does not."""
    lengths, groups = examples.lengths[indices].tolist(), groups_of(indices, examples.group_starts).tolist()
    room = max(capacity, *lengths)  # Memory is planned for the longest example, whatever the capacity.
    for _, positions in groupby(range(len(indices)), key=groups.__getitem__):
        # From the last, so that the cuts fall early in the chat, where the least is shared.
        bundle, *earlier = (Bundle.of_one(at, lengths[at]) for at in reversed(list(positions)))
        ids = (examples.take([indices[each.positions[0]]])[0].input_ids for each in [bundle, *earlier])
        for alone, pair in zip(earlier, pairwise(ids), strict=False):
            if (joined := alone.followed_by(bundle, common_length(*pair))).size <= room:
                bundle = joined
            else:
                yield bundle
                bundle = alone
        yield bundle


def whole_groups(examples: Examples, indices: Indices, *, shared: bool) -> Iterator[Bundle]:
    """One for each group among `indices`, however large."""
    lengths, groups = examples.lengths[indices].tolist(), groups_of(indices, examples.group_starts)
    for start, end in pairwise([*np.flatnonzero(np.diff(groups, prepend=-1)).tolist(), len(indices)]):
        bundle = Bundle.of_one(start, lengths[start])
        ids = [each.input_ids for each in examples.take(indices[start:end].tolist())] if shared else []
        for at in range(start + 1, end):
            common = common_length(*ids[at - start - 1 : at - start + 1]) if shared else 0
            bundle = bundle.followed_by(Bundle.of_one(at, lengths[at]), common)
        yield bundle


def repeated_share(examples: Examples, capacity: int) -> float:
    """About what share of all tokens the bundles save. A few long chats can hold most, so it samples by token."""
    starts, ends = examples.group_starts, np.cumsum(examples.lengths)
    if len(starts) == len(examples):
        return 0
    marks = (np.arange(_SAMPLED_GROUPS) + 0.5) * ends[-1] / _SAMPLED_GROUPS
    groups, counts = np.unique(groups_of(np.searchsorted(ends, marks), starts), return_counts=True)
    sampled = (list(bundles(examples, examples.members(groups[[at]]), capacity)) for at in range(len(groups)))
    shares = [sum(each.repeated for each in group) / sum(each.tokens for each in group) for group in sampled]
    return float(np.average(shares, weights=counts))
