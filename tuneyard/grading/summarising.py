"""From the grades of a model and of its base to what is reported of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from tuneyard.core.runs import GraderScore

from .intervals import gain_interval, mean_interval
from .report import ClassReport, FieldReport, GraderReport, GradingReport, LabelReport, Prediction
from .samples import Grade

# With more, the expected answers are no labels.
_MOST_CLASSES = 200
_MOST_FIELDS = 200


class GradedAnswer(BaseModel):
    source: str
    line: int
    prompt: str
    expected: str | None
    answer: str
    finish_reason: Literal["stop", "length"]
    grades: dict[str, Grade]


class GradedSet(BaseModel):
    """One model's answers to the held-out questions."""

    format_version: Literal[1] = 1
    types: dict[str, str]  # Of the graders, by their names.
    held_out: int
    max_answer_tokens: int
    answers: list[GradedAnswer]

    def grades(self, name: str) -> list[Grade]:
        return [each.grades[name] for each in self.answers]

    @property
    def questions(self) -> list[tuple[int, str]]:
        return [(each.line, each.prompt) for each in self.answers]

    @property
    def means(self) -> dict[str, float]:
        """Without a grader that failed on every answer."""
        return {name: fmean(scores) for name in self.types if (scores := _scores(self.grades(name)))}

    @property
    def cut_off(self) -> int:
        return sum(each.finish_reason == "length" for each in self.answers)


def predictions(model: GradedSet, base: GradedSet | None) -> Iterator[Prediction]:
    def scores(of: GradedAnswer) -> dict[str, float | None]:
        return {name: grade.score for name, grade in of.grades.items()}

    def errors(of: GradedAnswer) -> dict[str, str]:
        return {name: grade.error for name, grade in of.grades.items() if grade.error}

    with_classes = [name for name in model.types if _labels(model.grades(name), [])]
    for number, each in enumerate(model.answers):
        row = Prediction(**each.model_dump(exclude={"grades"}), scores=scores(each), errors=errors(each))
        row.labels = {name: labels for name in with_classes if (labels := each.grades[name].labels)}
        if base is not None:
            before = base.answers[number]
            row.base_answer, row.base_scores, row.base_errors = before.answer, scores(before), errors(before)
        yield row


def report(model: GradedSet, base: GradedSet | None) -> GradingReport:
    graders = {}
    for name, kind in model.types.items():
        after, before = model.grades(name), base.grades(name) if base else []
        graders[name] = GraderReport(
            type=kind, score=_score(after, before), labels=_labels(after, before), fields=_fields(after, before)
        )
    return GradingReport(
        held_out=model.held_out,
        graded=len(model.answers),
        max_answer_tokens=model.max_answer_tokens,
        cut_off=model.cut_off,
        base_cut_off=base.cut_off if base else None,
        graders=graders,
    )


def _scores(grades: Sequence[Grade]) -> list[float]:
    return [each.score for each in grades if each.score is not None]


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _score(model: Sequence[Grade], base: Sequence[Grade]) -> GraderScore:
    after, before = _scores(model), _scores(base)
    both = ((first.score, second.score) for first, second in zip(base, model, strict=False))
    return GraderScore(
        model=_mean(after),
        count=len(after),
        failed=len(model) - len(after),
        interval=mean_interval(after),
        base=_mean(before),
        base_count=len(before),
        base_failed=len(base) - len(before),
        base_interval=mean_interval(before),
        gain_interval=gain_interval([(one, other) for one, other in both if one is not None and other is not None]),
    )


def _labels(model: Sequence[Grade], base: Sequence[Grade]) -> LabelReport | None:
    after, before = ([each.labels for each in grades if each.labels] for grades in (model, base))
    support = Counter(expected for expected, _ in after)
    if not 0 < len(support) <= _MOST_CLASSES:
        return None

    def precision(pairs: list[tuple[str, str]], label: str) -> float | None:
        return _mean([expected == label for expected, answer in pairs if answer == label])

    def recall(pairs: list[tuple[str, str]], label: str) -> float | None:
        return _mean([answer == label for expected, answer in pairs if expected == label])

    labels, counts = sorted(support), Counter(after)
    classes = [
        ClassReport(
            label=label,
            support=support[label],
            precision=precision(after, label),
            recall=counts[label, label] / support[label],
            base_precision=precision(before, label),
            base_recall=recall(before, label),
        )
        for label in labels
    ]
    known = [[counts[expected, answer] for answer in labels] for expected in labels]
    confusion = [[*row, support[label] - sum(row)] for label, row in zip(labels, known, strict=True)]
    return LabelReport(classes=classes, confusion=confusion)


def _fields(model: Sequence[Grade], base: Sequence[Grade]) -> dict[str, FieldReport]:
    def share(grades: Sequence[Grade], name: str) -> float | None:
        return _mean([each.fields[name] for each in grades if each.fields and name in each.fields])

    counts = Counter(name for each in model for name in each.fields or ())
    return {
        name: FieldReport(count=count, model=share(model, name) or 0, base=share(base, name))
        for name, count in counts.most_common(_MOST_FIELDS)
    }
