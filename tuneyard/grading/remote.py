"""What the `judge` and `http` graders ask of an endpoint, and how they read its reply."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from tuneyard.core.endpoints import Endpoint
from tuneyard.core.spec.graders import Http, Judge

from . import json_values
from .samples import Grade
from .templates import Values

_NUMBER = r"[-+]?(?:\d{1,20}(?:\.\d{1,30})?|\.\d{1,30})(?:[eE][-+]?\d{1,2})?"
# The 5 of "4/5" is no score.
_SCORE = re.compile(rf"(?<![\w.])({_NUMBER})(?: ?(?:/|out of) ?{_NUMBER})?(?![\d,]?\d)")
_MARKED = r"""(?i)\b(?:%s)["*_ ]{0,5}[:=][\s"*_\[<]{0,9}(?=([^\n]{0,200}))"""
_MARKED_SCORE, _MARKED_LABEL = re.compile(_MARKED % "score|rating"), re.compile(_MARKED % "label")
_DECORATION = " \t\r\n\"'`*_.[]<>{}"


@dataclass(frozen=True)
class Request:
    endpoint: str
    path: str  # Below the endpoint's address.
    body: dict[str, Any]
    read: Callable[[str], Grade]  # Raises `ValueError` with what the reply lacks.


def judge_request(grader: Judge, values: Values, endpoint: Endpoint) -> Request | Grade:
    messages = [{"role": each["role"], "content": values.fill(each["content"])} for each in grader.messages]
    if any(each["content"] is None for each in messages):
        return Grade(float(grader.range[0]))
    # Some chat templates refuse a second message of the user's, or a late one of the system's.
    last = messages.pop()["content"] if messages[-1]["role"] == "user" else None
    messages.append({"role": "user", "content": "\n\n".join(filter(None, [last, _instruction(grader)]))})
    sampling = grader.model_dump(include={"temperature", "top_p", "seed", "reasoning_effort"})
    body = {"model": endpoint.model, "messages": messages, "max_completion_tokens": grader.max_tokens} | sampling
    given = {key: value for key, value in body.items() if value is not None}
    return Request(grader.endpoint, "/chat/completions", given, partial(_read_verdict, grader))


def _instruction(grader: Judge) -> str:
    if grader.labels:
        return f'End your reply with a line "Label: L", where L is one of: {", ".join(grader.labels)}.'
    worst, best = grader.range
    return f'End your reply with a line "Score: N", where N is a number from {worst:g} (worst) to {best:g} (best).'


def _read_verdict(grader: Judge, reply: str) -> Grade:
    try:
        completion = json_values.parse(reply)
        choice = completion["choices"][0]
        text = (choice["message"]["content"] or "").rpartition("</think>")[2]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError("no chat completion") from None
    if choice.get("finish_reason") == "length":
        raise ValueError("no verdict before it was cut off; raise the grader's max_tokens")
    score = _label_score(text, grader.labels) if grader.labels else _number(text)
    if score is None:
        raise ValueError(f"no clear {'label' if grader.labels else 'score'}")
    usage = completion.get("usage")
    counts = {key: value for key, value in usage.items() if type(value) is int} if isinstance(usage, dict) else None
    worst, best = grader.range
    return Grade(float(min(max(score, worst), best)), usage=counts)


def _number(text: str) -> float | None:
    """The last that is marked as the score, or else the only one: reasons have numbers too."""
    with suppress(ValueError):
        return _score_in(json_values.parse(json_values.unfenced(text)))
    if marked := _MARKED_SCORE.findall(text):
        found = _SCORE.match(marked[-1])
        return float(found[1]) if found else None
    numbers = _SCORE.findall(text)
    return float(numbers[0]) if len(numbers) == 1 else None


def _label_score(text: str, labels: dict[str, float]) -> float | None:
    said = (_MARKED_LABEL.findall(text) or [text])[-1].strip(_DECORATION).casefold()
    return next((score for label, score in labels.items() if label.strip(_DECORATION).casefold() == said), None)


def http_request(grader: Http, values: Values) -> Request:
    question = values.question
    body = {
        "grader": grader.label,
        "messages": question.messages,
        "prompt": question.prompt,
        "expected": question.expected,
        "item": question.item,
        "sample": values.output,
    }
    # A table's NaN is a missing value, and JSON has no other word for it.
    plain = json.loads(json_values.dump(body), parse_constant=lambda _: None)
    return Request(grader.endpoint, "", plain, _read_score)


def _read_score(reply: str) -> Grade:
    try:
        return Grade(_score_in(json_values.parse(reply)))
    except ValueError:
        raise ValueError('no score such as {"score": 0.5}') from None


def _score_in(value: Any) -> float:
    score = value.get("score") if isinstance(value, dict) else value
    with suppress(OverflowError):
        if isinstance(score, int | float) and math.isfinite(score):
            return float(score)
    raise ValueError("no score")
