"""Training towards a teacher's next-token distribution, as in BitDistiller (arXiv 2402.10631).

Each divergence takes log-probabilities, since a probability that underflows to 0 would give no usable gradient.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tuneyard.core.spec import DistillLoss

from ..batching.micro_batch import MicroBatch
from ..preparation.prepared import teacher_recipe
from .head import spans
from .module import Guidance
from .objective import Objective, Setup
from .softmax import Softmax
from .token_loss import TokenLoss, cross_entropy

log = logging.getLogger(__name__)


_TLSD_TEMPERATURE = 10
_GAMMA_BATCHES = 10


def build(options: DistillLoss) -> Objective:
    return Distillation(options)


class Distillation(Objective):
    extra_models: ClassVar = {"teacher": teacher_recipe}

    def __init__(self, options: DistillLoss) -> None:
        # An `auto` is measured by `start`, or belongs to a divergence without a gamma.
        loss = _token_loss(options, 0 if options.gamma == "auto" else options.gamma)
        super().__init__(loss, "within_example" if options.divergence == "tlsd" else options.weighting)
        self._options = options

    def without_extra_models(self) -> Objective:
        return Objective(TokenLoss(cross_entropy), self.weighting)

    def start(self, setup: Setup) -> None:
        self._teacher = setup.extra_models["teacher"]
        # The tokens that both models have, if they may be padded differently.
        self._vocabulary = None if self._options.teacher is None else len(setup.run.tokenizer)
        if self._options.divergence != "cakld" or self._options.gamma != "auto":
            return
        gamma = setup.ranks.from_main(lambda: setup.result_store.get_note("gamma"))
        if gamma is None:
            gamma = self._estimate_gamma(setup)
            if setup.ranks.is_main:
                setup.result_store.put_note("gamma", gamma)
        log.info("CAKLD's gamma is %.4f.", gamma)
        self.loss = _token_loss(self._options, gamma)

    def guide(self, batch: MicroBatch) -> Guidance:
        logits = self._teacher.logits(batch, batch.positions, self._vocabulary)
        if self._options.divergence != "tlsd":
            return Guidance(logits, batch.weights)
        chunks = spans(len(batch.targets), self._teacher.chunk_targets)
        losses = [cross_entropy(logits(span).float(), batch.targets[span]) for span in chunks]
        weights = tlsd_weights(torch.cat(losses), lambda values: batch.example_totals(values)[batch.example_numbers])
        return Guidance(logits, batch.weights * weights)

    def _estimate_gamma(self, setup: Setup) -> float:
        """The mean, over ten random batches, of the teacher's mean top probability. Collective."""
        examples, training, ranks = setup.run.data.train, setup.run.spec.training, setup.ranks
        size = int(training.batch_size)
        chosen = examples.sample(_GAMMA_BATCHES * size, training.seed)
        batches = [chosen[start : start + size] for start in range(0, len(chosen), size)]
        total = torch.zeros((), dtype=torch.float64, device=ranks.device)
        for number, indices in enumerate(batches):
            for batch in setup.loader.micro_batches(setup.loader.batch(examples, indices), np.ones(len(indices))):
                setup.progress(number / len(batches))
                if not batch.is_dummy:
                    total += self._confidence(batch.to(ranks.device)) / int(examples.lengths[indices].sum())
        return float(ranks.sum(total)) / len(batches)

    def _confidence(self, batch: MicroBatch) -> Tensor:
        """The largest next-token probability, summed over every position that is not padding."""
        positions = batch.real_positions()
        logits = self._teacher.logits(batch, positions, self._vocabulary)
        chunks = spans(len(positions), self._teacher.chunk_targets)  # A slice may be all padding.
        return sum((total_confidence(logits(span)) for span in chunks), torch.zeros((), device=positions.device))


def total_confidence(logits: Tensor) -> Tensor:
    precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.softmax(precise, -1).amax(-1).double().sum()


def _token_loss(options: DistillLoss, gamma: float) -> TokenLoss:
    per_target = partial(divergence, kind=options.divergence, gamma=gamma)
    reverse = {"forward": 0, "reverse": 1, "cakld": gamma}.get(options.divergence)
    closed_form = None if reverse is None else partial(_mixed_kl, reverse=reverse)
    return TokenLoss(per_target, needs_diagnostics=True, closed_form=closed_form)


def _kl(log_from: Tensor, log_to: Tensor) -> Tensor:
    return (log_from.exp() * (log_from - log_to)).sum(-1)


def divergence(logits: Tensor, _targets: Tensor, teacher_logits: Tensor, *, kind: str, gamma: float) -> Tensor:
    """Over the teacher's tokens. A student may have more logits, which pad its vocabulary."""
    student = torch.log_softmax(logits[:, : teacher_logits.shape[1]], -1)
    teacher = torch.log_softmax(teacher_logits.to(logits.dtype), -1)
    match kind:
        case "forward":
            return _kl(teacher, student)
        case "reverse":
            return _kl(student, teacher)
        case "cakld":
            return gamma * _kl(student, teacher) + (1 - gamma) * _kl(teacher, student)
        case "jsd":
            middle = torch.logaddexp(student, teacher) - math.log(2)
            return (_kl(teacher, middle) + _kl(student, middle)) / 2
        case "tlsd":  # Before `tlsd_weights`.
            return -(teacher.exp() * student).sum(-1)
    raise ValueError(kind)


def _mixed_kl(
    student: Softmax, _targets: Tensor, weights: Tensor, teacher_logits: Tensor, *, reverse: float
) -> tuple[Tensor, Tensor]:
    """In closed form. `reverse` is the reverse divergence's share, and the rest is the forward one's."""
    teacher = Softmax.of(teacher_logits.to(weights.dtype))
    # The log of the probabilities' ratio is `gaps` plus `offset`.
    gaps, offset = student.shifted.sub_(teacher.shifted), (teacher.total / student.total).log()
    student_gap, teacher_gap = student.mean(gaps), teacher.mean(gaps)
    values = reverse * (student_gap + offset) - (1 - reverse) * (teacher_gap + offset)
    scale = weights / student.total
    factors = gaps.mul_(reverse * scale).add_((1 - reverse - reverse * student_gap) * scale)
    gradient = student.exponentials.mul_(factors)
    return values, gradient.addcmul_(teacher.exponentials, (reverse - 1) * weights / teacher.total)


def tlsd_weights(teacher_losses: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Within each example, more for the targets that the teacher finds hard. `total` gives each its example's sum."""
    unscaled = (teacher_losses.double() / _TLSD_TEMPERATURE).exp()
    return unscaled / total(unscaled)
