"""Noticing a run that has nothing to learn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.runs import WarningCode
from tuneyard.core.spec import GrpoLoss

from ...runtime.reporting import Reporter
from .advantages import has_signal
from .rollouts import Group, rewards_of


@dataclass
class SignalWatch:
    """Once any group has had a signal it says no more: a task that has been learned has none either."""

    options: GrpoLoss
    reporter: Reporter
    is_main: bool
    has_had_signal: bool

    @staticmethod
    def shows_signal(row: dict[str, Any]) -> bool:
        """For a row of metrics. Rewards that are all equal give no gradient."""
        return bool(row.get("no_signal_share", 1) < 1 or row.get("resampled_groups"))

    def observe(self, groups: Sequence[Group], step: int, *, is_last: bool) -> None:
        self.has_had_signal |= bool(has_signal(rewards_of(groups)).any())
        if self.has_had_signal:
            return
        cause = (
            f"In {step:,} steps, no prompt's answers have differed in reward, so nothing was learned. {_why(groups)}"
        )
        if step >= self.options.signal_patience:
            raise RunError(ErrorCode.NO_SIGNAL, cause)
        if is_last and self.is_main:
            self.reporter.warn(WarningCode.NO_SIGNAL, cause)


def _why(groups: Sequence[Group]) -> str:
    rewards, rollouts = rewards_of(groups), [each for group in groups for each in group.rollouts]
    if np.isnan(rewards).all():
        return f"The graders fail. {rollouts[0].error}"
    low, high = np.nanmin(rewards), np.nanmax(rewards)
    earned = f"Every answer earns {low:g}." if low == high else "Each prompt's answers all earn the same."
    if all(each.is_cut_off for each in rollouts):
        return f"{earned} They are all cut off: raise loss.max_new_tokens, or start from a supervised job."
    if all(len({tuple(each.tokens) for each in group.rollouts}) == 1 for group in groups):
        return f"{earned} A prompt's answers are identical: raise loss.temperature, or give harder prompts."
    if low > 0:
        return f"{earned} If that is the most, the task is too easy: give harder prompts or a stricter grader."
    return (
        f"{earned} Check the grader against rollouts.jsonl. If the task is too hard, start from a supervised job, add "
        "easier prompts or a reward for a partly right answer, or raise loss.group_size."
    )
