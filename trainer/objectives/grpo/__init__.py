"""GRPO (arXiv 2402.03300): sample a group of answers to each prompt, and move towards those that earn more."""

from tuneyard.core.spec import GrpoLoss

from ..objective import Objective
from .objective import Grpo, GrpoWithReference


def build(options: GrpoLoss) -> Objective:
    return GrpoWithReference(options) if options.beta else Grpo(options)
