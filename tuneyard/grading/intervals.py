"""Confidence intervals at 95%, for a mean score and for the difference between two models on the same examples."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_FEW_DEGREES = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


def _student_t(degrees: int) -> float:
    """From five degrees of freedom on, this expansion is right to three digits."""
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _FEW_DEGREES.get(degrees) or sum(term / degrees**power for power, term in enumerate(terms))


def _around_mean(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    margin = _student_t(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def share_interval(share: float, count: int) -> Interval:
    """Wilson's, which is not empty when all are right."""
    weight = _Z**2 / count
    margin = math.sqrt(weight * max(0, share * (1 - share)) + weight**2 / 4)
    low, high = ((share + weight / 2 + sign * margin) / (1 + weight) for sign in (-1, 1))
    return (low if share else 0), (high if share < 1 else 1)


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Wilson's for scores of 0 or 1, and otherwise Student's."""
    if scores and set(scores) <= {0, 1}:
        return share_interval(fmean(scores), len(scores))
    interval = _around_mean(scores)
    is_share = interval is not None and all(0 <= score <= 1 for score in scores)
    return (max(0, interval[0]), min(1, interval[1])) if interval and is_share else interval


def gain_interval(pairs: Sequence[tuple[float, float]]) -> Interval | None:
    """Of the second score less the first. For scores of 0 or 1 it is Agresti and Min's."""
    if not pairs or not {score for pair in pairs for score in pair} <= {0, 1}:
        return _around_mean([after - before for before, after in pairs])
    gained, lost, count = pairs.count((0, 1)) + 0.5, pairs.count((1, 0)) + 0.5, len(pairs) + 2
    margin = _Z * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return max(-1, (gained - lost) / count - margin), min(1, (gained - lost) / count + margin)
