"""Which examples make up each optimizer step. This depends on the spec and the data, never on hardware."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tuneyard.core.spec import Spec

Indices = NDArray[np.int64]


class StepPlan:
    """It orders and counts groups: a chat that became several examples is one, and so is any other example."""

    def __init__(self, spec: Spec, lengths: Indices, group_starts: Indices) -> None:
        self._spec = spec
        self._bounds = np.append(group_starts, len(lengths))
        self.group_lengths: Indices = np.add.reduceat(lengths, group_starts)
        self._epoch = lru_cache(maxsize=1)(self._plan_epoch)
        training = spec.training
        self.batch_size = int(training.batch_size)
        self._repeats = spec.loss.steps_per_batch
        self._batches = math.ceil(len(group_starts) / self.batch_size)
        self.steps_per_epoch = self._batches * self._repeats
        # Rounded first, so that 1.1 epochs of 10 steps are 11 steps and not 12.
        by_epochs = max(1, math.ceil(round(float(training.epochs) * self.steps_per_epoch, 6)))
        self.total_steps = by_epochs if training.max_steps is None else training.max_steps

    def examples(self, step: int) -> Indices:
        """The examples of a step, counted from 1. An epoch's short batch is a step like any other."""
        epoch, position = divmod((step - 1) // self._repeats, self._batches)
        order, batch_order = self._epoch(epoch)
        size = self.batch_size
        start = batch_order[position] * size
        groups = order[start : start + size]
        return np.concatenate([np.arange(*self._bounds[group : group + 2]) for group in groups])

    def _plan_epoch(self, epoch: int) -> tuple[Indices, Indices]:
        # NumPy keeps RandomState's streams fixed across its releases, so an upgrade cannot reorder a resumed run.
        random = np.random.RandomState([self._spec.training.seed, epoch])
        count = len(self.group_lengths)
        order = random.permutation(count) if self._spec.data.shuffle else np.arange(count)
        batch_order = np.arange(self._batches)
        if self._spec.batching == "sort":
            order = order[np.argsort(self.group_lengths[order], kind="stable")]
            random.shuffle(batch_order[: count // self.batch_size])
        return order, batch_order


def groups_of(indices: Indices, group_starts: Indices) -> Indices:
    """The group of each of these examples."""
    return np.searchsorted(group_starts, indices, side="right") - 1
