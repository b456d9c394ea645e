"""Grading a model on the held-out questions. Each result is kept, until the export knows which it needs."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tuneyard.core import runs
from tuneyard.core.endpoints import Endpoint
from tuneyard.core.errors import ErrorCode, RunError, Work
from tuneyard.core.runs import Scores, WarningCode
from tuneyard.core.spec.methods import REWARD
from tuneyard.grading.panel import Panel
from tuneyard.grading.samples import Sample, total_reward
from tuneyard.grading.summarising import GradedAnswer, GradedSet

from ..generation.decoding import Request, likeliest
from ..preparation.exam import Exam
from ..runtime.failures import doing, shortage_behind
from ..runtime.reporting import Reporter
from ..runtime.result_store import ResultStore
from .answering import Answerer
from .outages import grade_on_main

log = logging.getLogger(__name__)

# The model before compression. Other results are named for their step.
ORIGINAL = "original"


def graded_store(output: Path) -> ResultStore:
    return ResultStore(output / runs.PRECOMPUTED / runs.GRADED)


def read_graded(output: Path, of: int | str) -> GradedSet | None:
    note = graded_store(output).get_note(str(of))
    return None if note is None else GradedSet.model_validate(note)


def with_grades(scores: Scores, graded: GradedSet | None) -> Scores:
    means = graded.means if graded else {}
    return Scores(**scores.model_dump(), **{runs.SCORE_PREFIX + name: mean for name, mean in means.items()})


@dataclass(frozen=True)
class Examiner:
    exam: Exam
    endpoints: Mapping[str, Endpoint]
    output: Path
    reporter: Reporter

    def grade(self, answerer: Answerer, of: int | str, between: Callable[[float], None]) -> GradedSet | None:
        """Collective. `between` is called at each rank's own pace, and may raise `StopRequested`."""
        exam, asked = self.exam, list(self.exam.questions)
        requests = [Request(each.prompt, exam.max_answer_tokens) for each in asked]
        if (answers := self._answer(answerer, requests, between)) is None:
            return None
        samples = [
            answerer.sample(each.question, answer, exam.questions.answers)
            for each, answer in zip(asked, answers, strict=True)
        ]
        with Panel(exam.graders, self.endpoints) as panel:
            grades = grade_on_main(panel, samples, answerer.ranks, lambda: between(1), needed=exam.needed)
        types = {each.label: str(each.type) for each in exam.graders}
        if exam.reward_weights:
            types = {REWARD: REWARD} | types
            grades = [{REWARD: total_reward(own, exam.reward_weights)} | own for own in grades]
        rows = [
            GradedAnswer(source=exam.sources[each.file], line=each.line, **_shown(sample), grades=own)
            for each, sample, own in zip(asked, samples, grades, strict=True)
        ]
        graded = GradedSet(
            types=types,
            held_out=exam.questions.available,
            max_answer_tokens=exam.max_answer_tokens,
            answers=rows,
        )
        for name in [
            name for name in (*exam.needed, *[REWARD] * bool(exam.reward_weights)) if name not in graded.means
        ]:
            message = f"The grader {name} failed on every answer. {graded.grades(name)[0].error}"
            raise RunError(ErrorCode.GRADER_FAILED, message)
        if answerer.ranks.is_main:
            graded_store(self.output).put_note(str(of), graded.model_dump(mode="json"))
        log.info(
            "Graded %d answers: %s", len(rows), "  ".join(f"{name} {mean:.4f}" for name, mean in graded.means.items())
        )
        return graded

    def _answer(
        self, answerer: Answerer, requests: list[Request], between: Callable[[float], None]
    ) -> list[list[int]] | None:
        # Training can split an example between ranks, but generating cannot.
        if not self.exam.is_asked_for and not answerer.can_hold(requests):
            message = "The model's answers are not graded, since the longest prompt would not fit in one rank's memory."
            self.reporter.warn(WarningCode.GRADING, message)
            return None
        with doing(Work.ANSWERING):
            try:
                return answerer.answer(requests, likeliest(answerer.model), between)
            except RuntimeError as error:
                # Nobody asked for these scores, so a model that cannot generate must not fail the job.
                if self.exam.is_asked_for or answerer.is_partitioned or shortage_behind(error):
                    raise
                message = f"The model's answers are not graded, since generating them failed ({error})."
                self.reporter.warn(WarningCode.GRADING, message)
                return None


def _shown(sample: Sample) -> dict[str, str | None]:
    question, reason = sample.question, "length" if sample.is_cut_off else "stop"
    return {"prompt": question.prompt, "expected": question.expected, "answer": sample.answer, "finish_reason": reason}
