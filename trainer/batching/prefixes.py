"""Finding the tokens that examples begin with alike, such as a system prompt. A causal model gives them one result."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer]


def share_prefixes(examples: Sequence[Ids]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For the examples laid end to end: each token's place among the distinct ones, and where those lie."""
    starts = np.cumsum([0, *map(len, examples)])
    originals = np.arange(starts[-1])
    # In sorted order, an example shares its longest prefix with the one before it.
    order = sorted(range(len(examples)), key=lambda index: examples[index].astype(np.int64).tobytes())
    for before, index in pairwise(order):
        shared = common_length(examples[before], examples[index])
        originals[starts[index] : starts[index] + shared] = originals[starts[before] : starts[before] + shared]
    distinct, places = np.unique(originals, return_inverse=True)
    return places, distinct


def common_length(first: Ids, second: Ids) -> int:
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differences[0]) if len(differences) else shorter
