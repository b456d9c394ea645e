"""`predictions.jsonl` and `grading_report.json`."""

from typing import Literal

from pydantic import BaseModel

from tuneyard.core.runs import GraderScore


class Prediction(BaseModel):
    """A graded held-out example. A score is null where the grader failed, and `errors` then says why."""

    source: str
    line: int
    prompt: str
    expected: str | None
    answer: str
    finish_reason: Literal["stop", "length"]
    scores: dict[str, float | None]
    errors: dict[str, str] = {}
    # The expected class and the answered one, for the graders that have a confusion matrix.
    labels: dict[str, tuple[str, str]] = {}
    base_answer: str | None = None
    base_scores: dict[str, float | None] = {}
    base_errors: dict[str, str] = {}


class ClassReport(BaseModel):
    label: str
    support: int  # The examples that have this label.
    precision: float | None  # Null if no answer is this label.
    recall: float
    base_precision: float | None = None
    base_recall: float | None = None


class LabelReport(BaseModel):
    classes: list[ClassReport]
    # A row for each expected class and a column for each answered one, in that order, then one for any other answer.
    confusion: list[list[int]]


class FieldReport(BaseModel):
    count: int
    model: float
    base: float | None = None


class GraderReport(BaseModel):
    type: str
    score: GraderScore
    labels: LabelReport | None = None
    fields: dict[str, FieldReport] = {}


class GradingReport(BaseModel):
    format_version: Literal[1] = 1
    held_out: int  # The examples that could have been graded.
    graded: int
    max_answer_tokens: int
    cut_off: int
    base_cut_off: int | None = None
    graders: dict[str, GraderReport]
