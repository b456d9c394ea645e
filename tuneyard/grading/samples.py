"""What a grader is given, and what it gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

# {"name": ..., "arguments": {...}}
Call = dict[str, Any]
# What a grader failed at.
Cause = Literal["template", "reference", "limit", "endpoint", "reply", "formula", "other"]


@dataclass(frozen=True)
class Question:
    """A row of the data, up to the answer that is asked for."""

    messages: list[dict[str, Any]]
    # The row's own answer, without its reasoning. Tool calls stand in it as the model's template writes them.
    expected: str | None = None
    expected_calls: list[Call] = field(default_factory=list)
    item: dict[str, Any] = field(default_factory=dict)  # The row as it was read.

    @property
    def prompt(self) -> str:
        """The user's last message."""
        return next((each["content"] for each in reversed(self.messages) if each["role"] == "user"), "")


@dataclass(frozen=True)
class Sample:
    question: Question
    answer: str  # Without its reasoning and its stop token.
    reasoning: str = ""
    is_cut_off: bool = False


@dataclass(frozen=True)
class Grade:
    score: float | None  # None if the grader failed.
    error: str | None = None
    is_outage: bool = False  # The failure is an endpoint's, and says nothing of the sample.
    labels: tuple[str, str] | None = None  # The expected text and the answer, as an exact match compared them.
    fields: dict[str, bool] | None = None  # For each field of the expected JSON, whether the answer's is right.
    cause: Cause | None = None
    parts: dict[str, "Grade"] | None = None  # Those of a `multi`'s graders, by key.
    usage: dict[str, int] | None = None  # A judge's counts of tokens, as its endpoint gave them.


class GraderError(Exception):
    """The sample cannot be graded, which says nothing of its answer."""

    def __init__(self, cause: Cause, message: str, *, is_outage: bool = False) -> None:
        super().__init__(message)
        self.grade = Grade(None, message, is_outage, cause=cause)
