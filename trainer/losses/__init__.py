"""A loss maps one chunk of logits `[targets, vocabulary]` and its targets' ids to a value per target.

With a teacher it is also given the same chunk of the teacher's logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tuneyard.core.spec import CrossEntropyLoss, DistillLoss, GemLoss
from tuneyard.trainer.losses.cross_entropy import cross_entropy
from tuneyard.trainer.losses.divergences import divergence
from tuneyard.trainer.losses.gem import gem


@dataclass(frozen=True)
class TokenLoss:
    per_target: Callable[..., torch.Tensor]
    # Whether its value says so little that training also logs cross-entropy and entropy.
    needs_diagnostics: bool = False


def build_loss(options: CrossEntropyLoss | GemLoss | DistillLoss) -> TokenLoss:
    match options:
        case CrossEntropyLoss():
            return TokenLoss(cross_entropy)
        case GemLoss():
            return TokenLoss(partial(gem, beta=options.beta, h=options.h), needs_diagnostics=True)
        case DistillLoss():
            # By now an `auto` has been measured, or belongs to a divergence without a gamma.
            gamma = 0 if options.gamma == "auto" else options.gamma
            return TokenLoss(partial(divergence, kind=options.divergence, gamma=gamma), needs_diagnostics=True)
