"""Intervals at 95% confidence, for what a sample of held-out examples leaves uncertain."""

import math
from collections.abc import Sequence
from statistics import NormalDist

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)


def around(value: float, standard_error: float) -> Interval:
    return value - _Z * standard_error, value + _Z * standard_error


def paired_gap(ahead: Sequence[float], behind: Sequence[float]) -> Interval | None:
    """Of the mean difference, over the examples that have both scores.

    The plain interval is too narrow where few examples differ, and has no width where none does. So half a win and
    half a loss of the largest difference are added, and a tie. For right or wrong, that is Agresti and Min's interval.
    """
    gaps = [gap for first, second in zip(ahead, behind, strict=True) if not math.isnan(gap := first - second)]
    if not gaps:
        return None
    count, largest = len(gaps) + 2, max(map(abs, gaps)) or 1
    mean = math.fsum(gaps) / count
    variance = (math.fsum(gap * gap for gap in gaps) + largest**2) / count - mean**2
    return around(mean, math.sqrt(variance / count))


def unpaired_gap(ahead: float, ahead_interval: Interval, behind: float, behind_interval: Interval) -> Interval:
    """From each figure's own interval, as if the examples were not the same. Higher is ahead."""
    gap = ahead - behind
    return (
        gap - math.hypot(ahead - ahead_interval[0], behind_interval[1] - behind),
        gap + math.hypot(ahead_interval[1] - ahead, behind - behind_interval[0]),
    )
