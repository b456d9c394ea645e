"""DPO (arXiv 2305.18290) with its variants, SimPO (arXiv 2405.14734) and ORPO (arXiv 2403.07691).

A pair is two examples in a row, the chosen answer first.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tuneyard.core.spec import DpoLoss, OrpoLoss, SimpoLoss

from ...batching.loader import Batch
from ...batching.micro_batch import MicroBatch
from ..scorer import Scorer
from ..sequence_loss import Figures, SequenceLoss, sum_by_example
from .common import Preferences, wins
from .reference import Answers

Options = DpoLoss | SimpoLoss | OrpoLoss

# In fp32 a certain answer has a log-probability of exactly 0, and so infinite odds.
_MOST_CERTAIN = -1e-7


class Pairs(Preferences):
    compares_groups: ClassVar[bool] = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._options = options

    def sequence_loss(self, batch: Batch, scorer: Scorer) -> SequenceLoss:
        counts = torch.from_numpy(batch.target_counts).to(scorer.ranks.device)
        if not self._uses_reference:
            return PairLoss(self._options, counts, torch.zeros_like(counts))
        return PairLoss(self._options, counts, self._reference.of(Answers(batch.examples, batch.indices)))


class PairLoss(SequenceLoss):
    def __init__(self, options: Options, target_counts: Tensor, reference: Tensor) -> None:
        """Both have a value for each example of the step."""
        super().__init__()
        self._options, self._counts, self._reference = options, target_counts, reference
        self._pairs, self._chosen_targets = len(target_counts) // 2, target_counts[::2].sum()

    def __call__(self, log_probabilities: Tensor, batch: MicroBatch) -> tuple[Tensor, Figures]:
        options, sums = self._options, sum_by_example(log_probabilities, batch).view(-1, 2)
        counts, reference = (each[batch.step_examples].view(-1, 2) for each in (self._counts, self._reference))
        scores = sums - reference if isinstance(options, DpoLoss) else sums / counts
        loss = _terms(options, scores, counts).sum() / self._pairs
        loss = loss - options.sft_weight * sums[:, 0].sum() / self._chosen_targets
        chosen, rejected = (options.beta * scores.detach()).T
        figures = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
        figures["preference_accuracy"] = wins(chosen - rejected)
        return loss, {name: values.sum() / self._pairs for name, values in figures.items()}


def _terms(options: Options, scores: Tensor, counts: Tensor) -> Tensor:
    """Each pair's loss. A score is a log-ratio to the reference, or without one the mean log-probability."""
    if isinstance(options, OrpoLoss):
        means = scores.clamp(max=_MOST_CERTAIN)
        return -options.beta * F.logsigmoid(_gap(means - torch.log(-torch.expm1(means))))
    if isinstance(options, SimpoLoss):
        return _smoothed(options.beta * _gap(scores) - options.gamma, options.label_smoothing)
    if options.variant == "ipo":
        return (_gap(scores / counts) - 1 / (2 * options.beta)).square()
    smoothing = options.label_smoothing
    # Robust DPO is the same mixture, with a negative share of the flipped label.
    flipped = -smoothing / (1 - 2 * smoothing) if options.variant == "robust" else smoothing
    return _smoothed(options.beta * _gap(scores), flipped)


def _gap(scores: Tensor) -> Tensor:
    return scores[:, 0] - scores[:, 1]


def _smoothed(margins: Tensor, flipped: float) -> Tensor:
    return -(1 - flipped) * F.logsigmoid(margins) - flipped * F.logsigmoid(-margins)
