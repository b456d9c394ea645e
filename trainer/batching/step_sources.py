"""Where the loop gets each step's examples. The objective chooses the source."""

from dataclasses import dataclass
from typing import Protocol

from ..data.examples import Examples
from .loader import Batch, Loader
from .steps import StepPlan


class StepSource(Protocol):
    # Whether a step may be asked for in another thread, before the one ahead of it has updated the weights.
    # If not, it may use the model, which is in evaluation mode meanwhile.
    can_prefetch: bool

    def batch(self, step: int) -> Batch:
        """Counted from 1. It is the same on every rank, and after a resume."""


@dataclass
class PlannedSteps:
    """The prepared examples, in the plan's order."""

    examples: Examples
    plan: StepPlan
    loader: Loader
    can_prefetch = True

    def batch(self, step: int) -> Batch:
        return self.loader.batch(self.examples, self.plan.examples(step))
