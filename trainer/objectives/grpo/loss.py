"""The clipped policy loss of one step."""

import torch
from torch import Tensor

from tuneyard.core.spec import GrpoLoss

from ...batching.micro_batch import MicroBatch
from ..sequence_loss import Figures, SequenceLoss, sum_by_example


class PolicyLoss(SequenceLoss):
    def __init__(
        self,
        options: GrpoLoss,
        advantages: Tensor,
        total_weight: float,
        sampled: Tensor | None,
        reference: Tensor | None,
    ) -> None:
        """`advantages` has a value for each of the step's examples, and `total_weight` is that of all its tokens.

        The others have a log-probability for each target: from the weights that sampled it, unless those are today's,
        and from the reference model.
        """
        super().__init__(options.temperature)
        self._options, self._advantages, self._sampled, self._reference = options, advantages, sampled, reference
        self._total_weight = total_weight or 1

    def term_ends(self, batch: MicroBatch) -> list[int]:
        return batch.example_numbers.bincount().cumsum(0).tolist()

    def __call__(self, log_probabilities: Tensor, batch: MicroBatch) -> tuple[Tensor, Figures]:
        options, policy, weights = self._options, log_probabilities.double(), batch.weights
        advantages = self._advantages[batch.step_examples][batch.example_numbers]
        log_ratios = policy - (policy.detach() if self._sampled is None else self._sampled[batch.step_targets])
        if options.ratio == "sequence":
            log_ratios = (sum_by_example(log_ratios, batch) / batch.example_numbers.bincount())[batch.example_numbers]
        ratios, (below, above) = log_ratios.exp(), options.clip
        free, clipped = ratios * advantages, ratios.clamp(1 - below, 1 + above) * advantages
        losses, figures = -torch.minimum(free, clipped), {}
        if options.updates > 1:
            figures["clipped_share"] = (weights * (clipped < free)).sum()
        if self._reference is not None:
            gaps = self._reference[batch.step_targets] - policy
            # The ratio makes its gradient that of the divergence, and not only its value.
            divergences = ratios * (gaps.exp() - gaps - 1)
            losses, figures["kl"] = losses + options.beta * divergences, (weights * divergences).sum()
        means = {name: total / self._total_weight for name, total in figures.items()}
        return (weights * losses).sum().to(log_probabilities.dtype), means
