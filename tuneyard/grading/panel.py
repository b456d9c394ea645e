"""A spec's graders, applied to samples."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from tuneyard.core.endpoints import Endpoint
from tuneyard.core.sandbox.process import LimitError, Sandbox, SandboxError
from tuneyard.core.spec.expressions import Formula, parse_formula
from tuneyard.core.spec.graders import (
    ExactMatch,
    Grader,
    Http,
    Json,
    Judge,
    Math,
    Multi,
    Regex,
    Similarity,
    SingleGrader,
    ToolCall,
)
from tuneyard.core.text import printable

from . import comparisons
from .remote import Request, http_request, judge_request
from .samples import Grade, GraderError, Question, Sample
from .templates import Values

if TYPE_CHECKING:
    from .calling import Caller


class Panel:
    """What it needs it starts when it first does, and keeps until it is left. For one thread at a time."""

    def __init__(self, graders: Sequence[Grader], endpoints: Mapping[str, Endpoint]) -> None:
        self._graders, self._endpoints = list(graders), endpoints
        self._formulas = {
            each.label: parse_formula(each.formula, each.graders) for each in graders if isinstance(each, Multi)
        }
        self._sandbox = Sandbox()
        self._caller: Caller | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._sandbox.close()
        if self._caller is not None:
            self._caller.close()
            self._caller = None

    def grade(self, samples: Sequence[Sample], between: Callable[[], None] = lambda: None) -> list[dict[str, Grade]]:
        """Each sample's grades, by label. `between` is called several times a second, and may raise."""
        self._sandbox.between = between
        grades: dict[tuple[int, str, str], Grade] = {}
        requests: dict[tuple[int, str, str], Request] = {}
        for number, sample in enumerate(samples):
            values = Values(sample)
            for grader in self._graders:
                between()
                for key, part in _parts(grader).items():
                    if isinstance(result := self._begin(part, values), Request):
                        requests[number, grader.label, key] = result
                    else:
                        grades[number, grader.label, key] = result
        if requests:
            grades.update(zip(requests, self._send(list(requests.values()), between), strict=True))

        def final(number: int, grader: Grader) -> Grade:
            parts = {key: grades[number, grader.label, key] for key in _parts(grader)}
            return _combine(self._formulas[grader.label], parts) if isinstance(grader, Multi) else parts[""]

        return [{grader.label: final(number, grader) for grader in self._graders} for number in range(len(samples))]

    def check(self, questions: Sequence[Question]) -> str | None:
        """Why some grader can grade none of these, if that is so. No endpoint is called."""
        self._sandbox.between = lambda: None
        for grader in self._graders:
            errors = (self._obstacle(grader, question) for question in questions)
            if (first := next(errors, None)) and all(errors):
                return f"The grader {grader.label} can grade none of the {len(questions):,} examples. {first}"
        return None

    def _obstacle(self, grader: Grader, question: Question) -> str | None:
        values = Values(Sample(question, "0"))  # Any answer will do, and this one is JSON too.
        for part in _parts(grader).values():
            result = self._begin(part, values)
            # Looking on for a row that is within the limits could take them many times over.
            if isinstance(result, Grade) and result.error and result.cause != "limit":
                return result.error
        return None

    def _begin(self, grader: SingleGrader, values: Values) -> Grade | Request:
        try:
            match grader:
                case ExactMatch():
                    return comparisons.exact_match(grader, values)
                case Regex():
                    return comparisons.regex(grader, values, self._sandbox)
                case Math():
                    return comparisons.math(grader, values, self._sandbox)
                case Json():
                    return comparisons.json_answer(grader, values, self._sandbox)
                case ToolCall():
                    return comparisons.tool_call(grader, values)
                case Similarity():
                    return comparisons.similar(grader, values, self._sandbox)
                case Judge() | Http() if grader.endpoint not in self._endpoints:
                    message = f"There is no endpoint called {grader.endpoint}. Add it to TUNEYARD_GRADER_ENDPOINTS."
                    return Grade(None, message, is_outage=True, cause="endpoint")
                case Judge():
                    return judge_request(grader, values, self._endpoints[grader.endpoint])
                case Http():
                    return http_request(grader, values)
        except GraderError as error:
            return error.grade
        except SandboxError as error:
            message = printable(f"The {grader.type} grader {error}.")
            return Grade(None, message, cause="limit" if isinstance(error, LimitError) else "other")

    def _send(self, requests: list[Request], between: Callable[[], None]) -> list[Grade]:
        from .calling import Caller

        self._caller = self._caller or Caller(self._endpoints)
        return self._caller.send(requests, between)


def _parts(grader: Grader) -> dict[str, SingleGrader]:
    return grader.graders if isinstance(grader, Multi) else {"": grader}


def _combine(formula: Formula, parts: dict[str, Grade]) -> Grade:
    scores = {key: part.score for key, part in parts.items() if part.score is not None}
    if len(scores) < len(parts):
        key = max((key for key in parts if key not in scores), key=lambda key: parts[key].is_outage)
        return Grade(None, f"{key}: {parts[key].error}", parts[key].is_outage, cause=parts[key].cause, parts=parts)
    with suppress(ArithmeticError, ValueError):
        if math.isfinite(score := formula(scores)):
            return Grade(score, parts=parts)
    given = ", ".join(f"{key} = {score:g}" for key, score in scores.items())
    return Grade(None, f"The formula has no finite value for {given}.", cause="formula", parts=parts)
