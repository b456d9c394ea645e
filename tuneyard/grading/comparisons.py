"""The graders that need no endpoint. Each reads its reference first: a row with none fails, whatever the answer."""

import json
import unicodedata
from typing import Any

from tuneyard.core.sandbox import patterns
from tuneyard.core.sandbox.process import Sandbox
from tuneyard.core.spec.graders import EXPECTED, ExactMatch, Json, Math, Regex, Similarity, ToolCall

from . import json_values, mathematics, similarity
from .call_formats import find_calls, same_calls
from .samples import Call, Grade, GraderError
from .templates import Values

_WRONG = Grade(0.0)


def exact_match(grader: ExactMatch, values: Values) -> Grade:
    def plain(text: str) -> str:
        text = unicodedata.normalize("NFC", text.strip()) if grader.normalize else text
        return text.casefold() if grader.ignore_case else text

    reference, answer = values.fill(grader.reference), values.fill(grader.input)
    if reference is None:
        return _WRONG
    if answer is None:
        return Grade(0.0, labels=(plain(reference), "") if grader.operation == "equals" else None)
    reference, answer = plain(reference), plain(answer)
    if grader.operation == "equals":
        return Grade(float(answer == reference), labels=(reference, answer))
    return Grade(float(reference in answer if grader.operation == "contains" else answer != reference))


def regex(grader: Regex, values: Values, sandbox: Sandbox) -> Grade:
    reference = "" if grader.group is None else values.fill(grader.reference)
    answer, found = values.fill(grader.input), None
    if answer is not None:
        found = sandbox.call(patterns.search, grader.pattern, answer, grader.group or 0, seconds=patterns.SECONDS)
    if grader.group is None:
        return Grade(float(found is not None))
    if reference is None:
        return _WRONG
    labels = reference.strip(), (found or "").strip()
    return Grade(float(found is not None and labels[0] == labels[1]), labels=labels)


def math(grader: Math, values: Values, sandbox: Sandbox) -> Grade:
    reference, answer = values.fill(grader.reference), values.fill(grader.input)
    if reference is None:
        return _WRONG
    is_right = sandbox.call(
        mathematics.has_same_result, answer or "", reference, seconds=mathematics.SECONDS, needs=mathematics.LIBRARY
    )
    if is_right is None:
        raise _unreadable("has no number or formula", "the result")
    return Grade(float(is_right))


def similar(grader: Similarity, values: Values, sandbox: Sandbox) -> Grade:
    reference, answer = values.fill(grader.reference), values.fill(grader.input)
    if reference is None or answer is None:
        return _WRONG
    metric, library = grader.metric, similarity.library_of(grader.metric)
    return Grade(
        sandbox.call(similarity.similarity, metric, answer, reference, seconds=similarity.SECONDS, needs=library)
    )


def json_answer(grader: Json, values: Values, sandbox: Sandbox) -> Grade:
    compare = grader.compare
    if compare == "auto":
        has_nothing = grader.reference == EXPECTED and (grader.schema is not None or values.question.expected is None)
        compare = "none" if has_nothing else "fields"
    if compare == "none":
        return Grade(float(bool(_accepted_json(grader, values, sandbox))))
    if (reference := values.fill(grader.reference)) is None:
        return _WRONG
    try:
        expected = json_values.fields(json_values.parse(json_values.unfenced(reference)))
    except ValueError:
        raise _unreadable("is not JSON", 'JSON, or set compare to "none"') from None
    accepted = _accepted_json(grader, values, sandbox)
    given = json_values.fields(accepted[0]) if accepted else {}
    right = {path: path in given and json_values.same(value, given[path]) for path, value in expected.items()}
    # A field that should not be there counts as a wrong one. A value in an object's place has been counted already.
    wanted = {path[:length] for path in expected for length in range(len(path) + 1)}
    added = sum(
        path not in wanted and not any(path[:length] in expected for length in range(len(path))) for path in given
    )
    share = sum(right.values()) / (len(right) + added)
    fields = {".".join(path): is_right for path, is_right in right.items() if path}
    return Grade(share if compare == "fields" else float(share == 1), fields=fields or None)


def _accepted_json(grader: Json, values: Values, sandbox: Sandbox) -> list[Any]:
    """The answer's value, which may be null, or nothing."""
    answer = values.fill(grader.input) or ""
    try:
        value = json_values.parse(json_values.unfenced(answer) if grader.allow_fence else answer)
    except ValueError:
        return []
    fits = grader.schema is None or sandbox.call(
        patterns.fits, json.dumps(grader.schema), value, seconds=patterns.SECONDS, needs=patterns.SCHEMA_LIBRARY
    )
    return [value] if fits else []


def tool_call(grader: ToolCall, values: Values) -> Grade:
    reference, expected = _expected_calls(grader, values)
    if (answer := values.fill(grader.input)) is None:
        return _WRONG
    if reference and answer.strip() == reference.strip():
        return Grade(1.0)
    if (made := find_calls(answer)) is None:
        return _WRONG
    return Grade(float(same_calls(made, expected, ordered=grader.ordered, only_names=grader.compare == "names")))


def _expected_calls(grader: ToolCall, values: Values) -> tuple[str | None, list[Call]]:
    if grader.reference == EXPECTED and values.question.expected_calls:
        return values.question.expected, values.question.expected_calls
    reference = values.fill(grader.reference)
    if (calls := find_calls(reference or "")) is None:
        raise _unreadable("has a malformed call", 'calls such as [{"name": "...", "arguments": {}}]')
    return reference, calls


def _unreadable(flaw: str, wanted: str) -> GraderError:
    return GraderError("reference", f"The expected answer {flaw}. Point reference at a column that holds {wanted}.")
