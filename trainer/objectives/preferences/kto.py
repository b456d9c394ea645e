"""KTO (arXiv 2402.01306), which learns from single answers that are labelled desirable or not."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tuneyard.core.spec import KtoLoss

from ...batching.loader import Batch
from ...batching.micro_batch import MicroBatch
from ...data.examples import Examples, Indices
from ...preparation.prepared import PreparedRun
from ..scorer import Scorer
from ..sequence_loss import Figures, SequenceLoss, sum_by_example
from .common import Preferences, wins
from .reference import Answers


class Kto(Preferences):
    def __init__(self, options: KtoLoss) -> None:
        super().__init__(options)
        self._options = options

    def _scored(self, examples: Examples, indices: Indices) -> list[Answers]:
        """The rows, and each one's prompt with the answer of the row before. A lone row has none to be given."""
        prompts = indices if len(indices) > 1 else indices[:0]
        return [Answers(examples, indices), Answers(examples, np.roll(prompts, 1), prompts)]

    def _planned_steps(self, run: PreparedRun) -> int:
        return run.plan.total_steps  # Each epoch gives a row another neighbour.

    def sequence_loss(self, batch: Batch, scorer: Scorer) -> SequenceLoss:
        rows, mismatched = self._scored(batch.examples, batch.indices)
        ratios = torch.zeros(1, dtype=torch.float64, device=scorer.ranks.device)
        if len(mismatched):
            ratios = scorer.examples(mismatched.batch(scorer.loader, self._max_length)) - self._reference.of(mismatched)
        return LabelLoss(self._options, ~batch.examples.is_rejected[batch.indices], self._reference.of(rows), ratios)


class LabelLoss(SequenceLoss):
    def __init__(
        self, options: KtoLoss, is_desirable: NDArray[np.bool_], reference: Tensor, mismatched_ratios: Tensor
    ) -> None:
        """The labels and the `reference` have a value for each row of the step."""
        super().__init__()
        self._options, self._reference = options, reference
        self._is_desirable = torch.from_numpy(is_desirable).to(reference.device)
        self._desirable, self._undesirable = int(is_desirable.sum()), int((~is_desirable).sum())
        self._baseline = mismatched_ratios.mean().clamp(min=0)

    def __call__(self, log_probabilities: Tensor, batch: MicroBatch) -> tuple[Tensor, Figures]:
        options, rows, is_desirable = self._options, len(self._reference), self._is_desirable[batch.step_examples]
        ratios = sum_by_example(log_probabilities, batch) - self._reference[batch.step_examples]
        gains = options.beta * torch.where(is_desirable, ratios - self._baseline, self._baseline - ratios)
        weights = torch.full_like(gains, options.undesirable_weight).masked_fill(is_desirable, options.desirable_weight)
        rewards = options.beta * ratios.detach()
        figures = {"preference_accuracy": wins(gains.detach()).sum() / rows, "kl": self._baseline * len(gains) / rows}
        if self._desirable:
            figures["chosen_reward"] = (rewards * is_desirable).sum() / self._desirable
        if self._undesirable:
            figures["rejected_reward"] = (rewards * ~is_desirable).sum() / self._undesirable
        if self._desirable and self._undesirable:
            figures["margin"] = figures["chosen_reward"] - figures["rejected_reward"]
        return (weights * torch.sigmoid(-gains)).sum() / rows, figures
