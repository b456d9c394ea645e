"""From a step's rewards `[prompts, samples]` to how much each answer counts. A failed grade is NaN."""

import numpy as np
from numpy.typing import NDArray

from tuneyard.core.spec import GrpoLoss

Values = NDArray[np.float64]

_EPSILON = 1e-4


def has_signal(rewards: Values) -> NDArray[np.bool_]:
    """Whether each group's rewards differ."""
    return np.asarray(np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1))


def advantages(rewards: Values, options: GrpoLoss) -> Values:
    """Exactly 0 for a failed grade, and in a group with no signal."""
    graded = np.ma.masked_invalid(rewards)
    centred = graded - graded.mean(axis=1, keepdims=True)
    if options.scale_rewards != "none" and has_signal(rewards).any():
        centred /= graded.std(axis=1 if options.scale_rewards == "group" else None, ddof=1, keepdims=True) + _EPSILON
    return np.where(has_signal(rewards)[:, None], centred.filled(0), 0)


def length_penalty(lengths: NDArray[np.int64], options: GrpoLoss) -> Values:
    """DAPO's: from 0 down to -1, over the last `overlong_tokens` of the budget."""
    if not options.overlong_tokens:
        return np.zeros(lengths.shape)
    return np.minimum(0, (options.max_new_tokens - lengths) / options.overlong_tokens - 1)


def token_weights(lengths: NDArray[np.int64], is_cut_off: NDArray[np.bool_], options: GrpoLoss) -> Values:
    """That of each token of each answer. Taken over the whole step, this is all the normalising there is."""
    counts = ~is_cut_off if options.mask_cut_off else np.ones_like(is_cut_off)
    match options.normalization:
        case "token":
            return np.asarray(counts / max(1, lengths[counts].sum()))
        case "sequence":
            return np.asarray(counts / (lengths * lengths.size))
        case "constant":
            return np.asarray(counts / (lengths.size * options.max_new_tokens))
