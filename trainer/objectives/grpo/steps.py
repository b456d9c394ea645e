"""GRPO's source of steps: answers that the model has just sampled, used for `updates` steps."""

import math
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel

from tuneyard.core import runs
from tuneyard.core.runs import WarningCode
from tuneyard.core.spec import GrpoLoss
from tuneyard.reading.records import IGNORE_INDEX, Tokens

from ...batching.loader import Batch, Loader
from ...data.examples import Examples
from ...runtime.result_store import ResultStore
from ..objective import Setup
from .advantages import Values, advantages, has_signal, token_weights
from .rollouts import Group, GroupSampler, describe, rewards_of
from .signal import SignalWatch

_MOST_SHOWN_GROUPS = 100


class Sampled(BaseModel):
    """Kept while it serves several steps, since a checkpoint may fall between them."""

    first_step: int
    groups: list[Group]
    figures: dict[str, float]
    # Of the trained targets, under the weights that sampled them.
    log_probabilities: list[float] | None = None


@dataclass
class SampledSteps:
    options: GrpoLoss
    setup: Setup
    loader: Loader
    sampler: GroupSampler
    watch: SignalWatch
    can_prefetch = False

    def __post_init__(self) -> None:
        self.sampled = Sampled(first_step=0, groups=[], figures={})
        self.advantages: Values = np.zeros(0)  # Of the examples of the step in hand.
        self.total_weight = 0.0  # Of its tokens. With some normalisations it is below 1.
        self._store = ResultStore(self.setup.result_store.folder / "rollouts")

    def batch(self, step: int) -> Batch:
        first = step - (step - 1) % self.options.updates
        if self.sampled.first_step != first:
            self.sampled = (step > first and self._restore(first)) or self._sample(step, first)
        return self._as_batch(self.sampled.groups)

    def keep(self, log_probabilities: list[float]) -> None:
        """For the steps that follow on the same answers."""
        self.sampled.log_probabilities, first = log_probabilities, self.sampled.first_step
        if self.setup.ranks.is_main:
            self._store.put_note(str(first), self.sampled.model_dump())
            saved = runs.checkpoint_steps(self.setup.records.output)
            for path in self._store.folder.glob("[0-9]*.json"):
                steps = range(int(path.stem), int(path.stem) + self.options.updates)
                # A later checkpoint may still be on its way.
                if steps.stop <= max(saved, default=0) and not any(step in steps for step in saved):
                    path.unlink()

    def _restore(self, first: int) -> Sampled | None:
        note = self.setup.ranks.from_main(lambda: self._store.get_note(str(first)))
        if note is None and self.setup.ranks.is_main:
            message = f"The answers of step {first} were lost, so others are sampled for its remaining updates."
            self.setup.reporter.warn(WarningCode.WORK_REPEATED, message)
        return None if note is None else Sampled.model_validate(note)

    def _sample(self, step: int, first: int) -> Sampled:
        run, options = self.setup.run, self.options
        seed = (run.spec.training.seed, first)
        groups, entropy = self.sampler.sample(run.plan.examples(step), (*seed, 0))
        figures = describe(groups) | {"entropy": entropy}  # Before resampling, which would flatter them.
        self._show(step, groups)
        if options.resample:
            figures["resampled_groups"] = self._resample(groups, seed)
        self.watch.observe(groups, step, is_last=first + options.updates > run.plan.total_steps)
        errors = (each.error for group in groups for each in group.rollouts if each.error)
        if self.setup.ranks.is_main and (error := next(errors, None)):
            message = f"A grader failed on some sampled answers, which are not learned from. {error}"
            self.setup.reporter.warn_once(WarningCode.GRADING, message)
        return Sampled(first_step=first, groups=groups, figures=figures)

    def _resample(self, groups: list[Group], seed: tuple[int, int]) -> int:
        """DAPO's dynamic sampling: groups of other prompts take the places of those with no signal."""
        idle = np.flatnonzero(~has_signal(rewards_of(groups))).tolist()
        wanted, count = len(idle), len(self.setup.run.data.train)
        for attempt in range(1, self.options.resample + 1):
            if not idle:
                break
            prompts = np.random.RandomState((*seed, attempt)).randint(count, size=len(idle))
            others, _ = self.sampler.sample(prompts, (*seed, attempt))
            for other, is_useful in zip(others, has_signal(rewards_of(others)), strict=True):
                if is_useful:
                    groups[idle.pop(0)] = other
        return wanted - len(idle)

    def _show(self, step: int, groups: list[Group]) -> None:
        """One group, at even intervals: if there is one, a group that is learned from."""
        batches = math.ceil(self.setup.run.plan.total_steps / self.options.updates)
        if (step - 1) // self.options.updates % math.ceil(batches / _MOST_SHOWN_GROUPS):
            return
        rewards = rewards_of(groups)
        place = int(has_signal(rewards).argmax())
        answers = [
            each.model_dump(include={"answer", "scores", "error", "reward"})
            | {
                "advantage": advantage,
                "tokens": len(each.tokens),
                "finish_reason": "length" if each.is_cut_off else "stop",
            }
            for each, advantage in zip(groups[place].rollouts, advantages(rewards, self.options)[place], strict=True)
        ]
        row = {"step": step, **groups[place].model_dump(include={"prompt", "expected"}), "answers": answers}
        self.setup.records.append(runs.ROLLOUTS, row)

    def _as_batch(self, groups: list[Group]) -> Batch:
        """Without the answers whose term is 0. They count in the weights, but need no forward or backward pass."""
        lengths = np.array([[len(each.tokens) for each in group.rollouts] for group in groups])
        is_cut_off = np.array([[each.is_cut_off for each in group.rollouts] for group in groups])
        values, weights = advantages(rewards_of(groups), self.options), token_weights(lengths, is_cut_off, self.options)
        is_needed = (weights > 0) & ((values != 0) | (self.options.beta > 0))
        is_needed[0, 0] |= not is_needed.any()  # The optimizer steps all the same.
        examples = Examples.of_groups(
            [
                _example(self.sampler.prompt(group.example), group.rollouts[number].tokens)
                for number in np.flatnonzero(row)
            ]
            for group, row in zip(groups, is_needed, strict=True)
        )
        self.advantages, self.total_weight = values[is_needed], float((weights * lengths).sum())
        return replace(self.loader.batch(examples, np.arange(len(examples))), weights=weights[is_needed])


def _example(prompt: list[int], answer: list[int]) -> Tokens:
    return Tokens(np.array(prompt + answer, dtype=np.int32), np.array([IGNORE_INDEX] * len(prompt) + answer, np.int32))
