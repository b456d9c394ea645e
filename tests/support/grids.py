"""Which cells of a grid `make test` runs. `make test-full` runs them all."""

from itertools import combinations

import pytest


def full(*values):
    """A case that only `make test-full` runs, since the others cover all that it does."""
    return pytest.param(*values, marks=pytest.mark.full)


def pairwise(cells, *, always=()):
    """For `parametrize`: any two values that meet in some cell also meet in one that `make test` runs."""
    cells, chosen = list(cells), list(always)
    missing = set().union(*map(_pairs, cells)).difference(*map(_pairs, chosen))
    while missing:
        # Ties go to the later cell, as axes list their demanding values last.
        chosen.append(max(reversed(cells), key=lambda cell: len(_pairs(cell) & missing)))
        missing -= _pairs(chosen[-1])
    return [pytest.param(*cell) if cell in chosen else full(*cell) for cell in cells]


def _pairs(cell):
    return set(combinations(enumerate(map(repr, cell)), 2))
