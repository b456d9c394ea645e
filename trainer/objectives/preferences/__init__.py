"""Learning from pairs of a better and a worse answer, and from answers that are labelled good or bad."""

from tuneyard.core.spec import KtoLoss, PreferenceLoss

from ..objective import Objective
from .kto import Kto
from .pairs import Pairs


def build(options: PreferenceLoss) -> Objective:
    return Kto(options) if isinstance(options, KtoLoss) else Pairs(options)
