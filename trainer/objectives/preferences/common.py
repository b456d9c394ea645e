"""What the preference objectives share."""

from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np
from torch import Tensor

from tuneyard.core.spec import PreferenceLoss

from ...data.examples import Examples, Indices
from ...preparation.prepared import PreparedRun
from ...runtime.ranks import Ranks
from ...runtime.result_store import ResultStore
from ..objective import Objective
from ..scorer import Scorer
from ..token_loss import TokenLoss, cross_entropy
from .reference import Answers, Reference, held_out_pieces, training_pieces

_TIE = 1e-7  # Sums of the same values in another order differ by less.


class Preferences(Objective):
    has_dropout: ClassVar[bool] = False  # Its noise in a sum of log-probabilities is larger than most margins.

    def __init__(self, options: PreferenceLoss) -> None:
        super().__init__(TokenLoss(cross_entropy), "token")
        self._uses_reference = options.uses_reference

    def without_extra_models(self) -> Objective:
        return Objective(self.loss, self.weighting)

    def needs_starting_model(self, run: PreparedRun, result_store: ResultStore, ranks: Ranks) -> bool:
        self._max_length = run.data.report.max_length
        if not self._uses_reference:
            return False
        self._reference = Reference(run, list(self._pieces(run)), result_store, ranks)
        return not self._reference.is_complete

    def score_starting_model(self, training: Scorer, evaluating: Scorer, progress: Callable[[float], None]) -> None:
        self._reference.complete(training, evaluating, progress)

    def _scored(self, examples: Examples, indices: Indices) -> list[Answers]:
        """What the loss wants of the reference, for one step or evaluation."""
        return [Answers(examples, indices)]

    def _planned_steps(self, run: PreparedRun) -> int:
        """How many steps it takes to meet all that."""
        return min(run.plan.total_steps, run.plan.steps_per_epoch)

    def _pieces(self, run: PreparedRun) -> Iterator[Answers]:
        width, held_out = 2 if self.compares_groups else 1, run.data.eval
        steps = [self._scored(run.data.train, run.plan.examples(step + 1)) for step in range(self._planned_steps(run))]
        for of_one_kind in zip(*steps, strict=True):
            yield from training_pieces(of_one_kind, width)
        for answers in self._scored(held_out, np.arange(len(held_out))) if held_out is not None else ():
            yield from held_out_pieces(answers, width)


def wins(margins: Tensor) -> Tensor:
    """A tie counts half, so a model that has learned nothing scores 0.5."""
    return (margins.sign() * (margins.abs() > _TIE) + 1) / 2
