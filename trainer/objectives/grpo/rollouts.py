"""Sampling groups of answers from the model in training, and grading them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from pydantic import BaseModel

from tuneyard.core.errors import Work
from tuneyard.core.spec import GrpoLoss
from tuneyard.grading.panel import Panel
from tuneyard.grading.samples import total_reward

from ...data.examples import Indices
from ...data.questions import origins
from ...generation.decoding import Request, SeededDraws
from ...grading.answering import Answerer
from ...grading.outages import grade_on_main
from ...preparation.prepared import PreparedRun
from ...runtime.failures import doing
from .advantages import Values, has_signal, length_penalty


class Rollout(BaseModel):
    tokens: list[int]
    answer: str
    is_cut_off: bool
    scores: dict[str, float | None]
    error: str | None
    reward: float | None  # With any length penalty. None if a grader failed.


class Group(BaseModel):
    example: int  # Of the training data.
    prompt: str
    expected: str | None
    rollouts: list[Rollout]


def rewards_of(groups: Sequence[Group]) -> Values:
    return np.array([[each.reward for each in group.rollouts] for group in groups], dtype=np.float64)


def describe(groups: Sequence[Group]) -> dict[str, float]:
    """For a step's metrics. A mean of no grades is left out."""
    rollouts = [each for group in groups for each in group.rollouts]
    columns = {"reward": [each.reward for each in rollouts]}
    columns |= {f"reward_{name}": [each.scores[name] for each in rollouts] for name in rollouts[0].scores}
    graded = {name: [value for value in column if value is not None] for name, column in columns.items()}
    return {name: fmean(values) for name, values in graded.items() if values} | {
        "answer_length": fmean(len(each.tokens) for each in rollouts),
        "cut_off_share": fmean(each.is_cut_off for each in rollouts),
        "no_signal_share": 1 - float(has_signal(rewards_of(groups)).mean()),
        "failed_share": fmean(each.reward is None for each in rollouts),
    }


@dataclass(frozen=True)
class GroupSampler:
    options: GrpoLoss
    run: PreparedRun
    answerer: Answerer
    panel: Panel
    between: Callable[[], None]  # At each rank's own pace. It may raise `StopRequested`.

    def prompt(self, example: int) -> list[int]:
        return list(self.run.data.train.take([example])[0].input_ids[:-1].tolist())

    def sample(self, examples: Indices, seed: Sequence[int]) -> tuple[list[Group], float]:
        """A group for each prompt, and the mean entropy of the distributions that were drawn from. Collective.

        An answer's random numbers follow from `seed`, its prompt's place and its own, whichever rank draws them.
        """
        options, data, ranks, size = self.options, self.run.data, self.answerer.ranks, self.options.group_size
        assert data.train_questions is not None
        requests = [
            Request(prompt, min(options.max_new_tokens, data.report.max_length - len(prompt)), (*seed, place, number))
            for place, prompt in enumerate(map(self.prompt, examples.tolist()))
            for number in range(size)
        ]
        entropies: dict[tuple[int, ...], float] = {}
        decoding = SeededDraws(options.temperature, 1, len(self.run.tokenizer), entropies=entropies)
        with doing(Work.ANSWERING):
            answers = self.answerer.answer(requests, decoding, lambda _: self.between())
        drawn = [(*each.seed, at) for each, answer in zip(requests, answers, strict=True) for at in range(len(answer))]
        own = torch.tensor(sum(entropies.get(key, 0.0) for key in drawn), dtype=torch.float64, device=ranks.device)
        entropy = float(ranks.sum(own)) / len(drawn)

        questions = [data.train_questions.at(origin).question for origin in origins(data.train, examples)]
        samples = [
            self.answerer.sample(questions[number // size], answer, data.train_questions.answers)
            for number, answer in enumerate(answers)
        ]
        grades = grade_on_main(self.panel, samples, ranks, self.between, needed=list(options.weights))
        penalties = length_penalty(np.array([len(answer) for answer in answers]), options).tolist()
        rollouts = []
        for answer, sample, graded, penalty in zip(answers, samples, grades, penalties, strict=True):
            total, scores = total_reward(graded, options.weights), {name: each.score for name, each in graded.items()}
            reward = None if total.score is None else total.score + penalty
            facts = {"answer": sample.answer, "is_cut_off": sample.is_cut_off, "error": total.error}
            rollouts.append(Rollout(tokens=answer, scores=scores, reward=reward, **facts))
        groups = [
            Group(example=example, prompt=each.prompt, expected=each.expected, rollouts=rollouts[at * size :][:size])
            for at, (example, each) in enumerate(zip(examples.tolist(), questions, strict=True))
        ]
        return groups, entropy
