"""How an answer is scored. A spec holds no code and no address: an endpoint goes by the operator's name for it."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue

from .types import ByType, Section, one_of, refuse

GraderName = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}$"),
    one_of("a name of up to 63 letters, digits, dots, dashes and underscores"),
]
# What `auto` can choose.
AUTO_GRADERS = ("exact_match", "json", "tool_call")


class _Grader(Section):
    type: str
    name: GraderName | None = None
    """What its score is called. Null is its `type`."""

    @property
    def label(self) -> str:
        return self.name or self.type


class ExactMatch(_Grader):
    """1 if the answer is the expected one."""

    type: Literal["exact_match"] = "exact_match"


class Regex(_Grader):
    """1 if the pattern is found in the answer."""

    type: Literal["regex"] = "regex"
    pattern: Annotated[str, Field(min_length=1, max_length=10_000)]
    """A regular expression."""


class Math(_Grader):
    """1 if the answer's final result equals the expected one."""

    type: Literal["math"] = "math"


class Json(_Grader):
    """For answers in JSON."""

    type: Literal["json"] = "json"
    json_schema: dict[str, JsonValue] | None = None
    """A JSON Schema."""


class ToolCall(_Grader):
    """1 if the answer makes the expected calls."""

    type: Literal["tool_call"] = "tool_call"


class Similarity(_Grader):
    """How close the answer's text is to the expected one's."""

    type: Literal["similarity"] = "similarity"


class Judge(_Grader):
    """Another model's verdict."""

    type: Literal["judge"] = "judge"
    endpoint: GraderName
    """The operator's name for it."""


class Http(_Grader):
    """A service of your own."""

    type: Literal["http"] = "http"
    endpoint: GraderName
    """The operator's name for it."""


Grader = Annotated[ExactMatch | Regex | Math | Json | ToolCall | Similarity | Judge | Http, ByType()]


def _require_distinct_names(graders: Sequence[_Grader]) -> Sequence[_Grader]:
    labels = [each.label for each in graders]
    for number, label in enumerate(labels):
        if label in labels[:number]:
            refuse(f'would be a second score called "{label}"; give it another name', key=f"{number}.name")
    return graders


Graders = Annotated[list[Grader], Field(max_length=20), AfterValidator(_require_distinct_names)]
