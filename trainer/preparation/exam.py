"""Settling what will be graded, and how, before a GPU is taken."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from tuneyard.core.endpoints import Endpoint
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import GrpoLoss, Spec
from tuneyard.core.spec.graders import Grader
from tuneyard.core.spec.training import Evaluation
from tuneyard.grading.choosing import choose_graders
from tuneyard.grading.panel import Panel
from tuneyard.grading.samples import Question

from ..data.prepare import PreparedData
from ..data.questions import Questions
from .resolved import with_choices

_TOKENS_WITHOUT_EXPECTATION = 256
_CHECKED_ROWS = 1000
_SPARE_TOKENS, _MOST_TOKENS = 16, 32_768


@dataclass(frozen=True)
class Exam:
    questions: Questions
    sources: list[str]  # The name of each data file, by its number.
    graders: list[Grader]
    max_answer_tokens: int
    needed: list[str]  # The graders without whose score the run cannot go on.
    reward_weights: dict[str, float]  # Of the graders whose weighted sum is a score too.
    is_asked_for: bool  # Or else `auto` has chosen it, and nothing depends on it.

    def describe(self) -> str:
        names, count = ", ".join(each.label for each in self.graders), len(self.questions)
        return (
            f"Grading {count:,} of {self.questions.available:,} held-out examples with {names}, on answers of up to "
            f"{self.max_answer_tokens:,} tokens."
        )


def set_exam(
    spec: Spec, data: PreparedData, endpoints: Mapping[str, Endpoint], earlier: Evaluation | None = None
) -> tuple[Spec, Exam | None]:
    """The spec with what the data decides about its grading. A run keeps the `earlier` choices that it began with."""
    if isinstance(spec.loss, GrpoLoss):
        return _with_rewards(spec, spec.loss, data, endpoints)
    options, asked = spec.evaluation, list(data.questions or ())
    questions, is_asked_for = [each.question for each in asked], bool(options.named_graders) or spec.is_judged_by_grader
    if earlier is not None:
        options = with_choices(options, {key: getattr(earlier, key) for key in ("graders", "max_answer_tokens")})
    if is_asked_for and not asked:
        cause = "has no prompt to answer: it is plain text, or its prompts fill data.max_length"
        raise _refused(f"The held-out data {cause}. Give it as prompts and answers, or remove the graders.")
    graders = choose_graders(questions) if options.graders == "auto" else options.graders
    names, metric, tokens = [each.label for each in graders], spec.metric, options.max_answer_tokens
    if spec.is_judged_by_grader:
        metric = names[0] if metric == "score" and names else metric
        if metric not in names:
            chosen = f"chose {names[0]}" if names else "chose none, as the held-out answers are free text"
            raise _refused(f'evaluation.metric is "{metric}", but "auto" {chosen}. List it in evaluation.graders.')
    if tokens == "auto":
        longest = max((each.expected_tokens for each in asked), default=0)
        tokens = min(2 * longest + _SPARE_TOKENS, _MOST_TOKENS) if longest else _TOKENS_WITHOUT_EXPECTATION
    chosen_options = options.model_copy(update={"graders": graders, "metric": metric, "max_answer_tokens": tokens})
    spec = spec.model_copy(update={"evaluation": chosen_options})
    if not graders or not asked:
        return spec, None
    _require_gradable(graders, questions, endpoints)
    assert data.questions is not None
    needed = [metric] if spec.is_judged_by_grader else []
    return spec, Exam(data.questions, data.file_names, graders, int(tokens), needed, {}, is_asked_for)


def _with_rewards(
    spec: Spec, loss: GrpoLoss, data: PreparedData, endpoints: Mapping[str, Endpoint]
) -> tuple[Spec, Exam | None]:
    """The held-out prompts are graded by the rewards, and by any other graders that the spec names."""
    assert data.train_questions is not None
    _require_gradable(loss.rewards, [each.question for each in islice(data.train_questions, _CHECKED_ROWS)], endpoints)
    options, others = spec.evaluation, list(spec.evaluation.named_graders.values())
    tokens = loss.max_new_tokens if options.max_answer_tokens == "auto" else options.max_answer_tokens
    chosen = options.model_copy(update={"graders": others, "max_answer_tokens": tokens})
    spec = spec.model_copy(update={"evaluation": chosen})
    if not data.questions:
        return spec, None
    graders = [*loss.rewards, *(each for each in others if each.label not in loss.weights)]
    _require_gradable(graders, [each.question for each in data.questions], endpoints)
    needed = list(loss.weights) if spec.metric == loss.score else [spec.metric]
    summed = loss.weights if list(loss.weights.values()) != [1] else {}
    return spec, Exam(data.questions, data.file_names, graders, tokens, needed, summed, is_asked_for=True)


def _require_gradable(graders: list[Grader], questions: list[Question], endpoints: Mapping[str, Endpoint]) -> None:
    with Panel(graders, endpoints) as panel:
        if problem := panel.check(questions):
            raise _refused(problem)


def _refused(message: str) -> RunError:
    return RunError(ErrorCode.INVALID_SPEC, message)
