"""Filling in a grader's templates from a sample."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from tuneyard.core.spec.expressions import Lookup, parse_template
from tuneyard.core.text import printable

from . import json_values
from .call_formats import find_calls, typed_arguments
from .samples import GraderError, Sample

_LONGEST_TEXT = 1_000_000
_MISSING = object()


class Values:
    """What templates can look up. Each is worked out once, if it is asked for."""

    def __init__(self, sample: Sample) -> None:
        self._sample, self.question = sample, sample.question

    def fill(self, template: str) -> str | None:
        """None if the answer lacks what is looked up, which makes it wrong. What the row lacks is a failure."""
        texts, length, is_whole = [], 0, True
        for part in parse_template(template):
            value = self._look_up(part) if isinstance(part, Lookup) else part
            if value is _MISSING:
                is_whole = False
                continue
            texts.append(value if isinstance(value, str) else json_values.dump(value))
            if (length := length + len(texts[-1])) > _LONGEST_TEXT:
                raise GraderError("limit", f"A template gives more than the limit of {_LONGEST_TEXT:,} characters.")
        return "".join(texts) if is_whole else None

    def _look_up(self, lookup: Lookup) -> Any:
        if lookup.root == "prompt":
            return self.question.prompt
        if lookup.root == "expected":
            if self.question.expected is None:
                fix = "Give rows their answers, or use a column such as {{item.answer}} in the grader's templates."
                raise GraderError("template", f"The row has no expected answer. {fix}")
            return self.question.expected
        if lookup.root == "sample":
            is_plain = lookup.steps == ("output_text",)
            return self._sample.answer if is_plain else _follow(self.output, lookup.steps)
        # A table has nulls where a row lacks a column.
        columns = {name: value for name, value in self.question.item.items() if value is not None}
        if (value := _follow(columns, lookup.steps)) is _MISSING:
            known = ", ".join(map(str, columns))[:300] or "none"
            raise GraderError("template", printable(f"The row has nothing at {lookup.text}. Its columns are: {known}."))
        return value

    @cached_property
    def output(self) -> dict[str, Any]:
        """`sample`, in the shapes of OpenAI's chat completions."""
        sample, calls = self._sample, find_calls(self._sample.answer) or []
        functions = [{"name": call["name"], "arguments": typed_arguments(call)} for call in calls]
        tools = [
            {"id": f"call_{number}", "type": "function", "function": each} for number, each in enumerate(functions)
        ]
        message = {"role": "assistant", "content": sample.answer, "tool_calls": tools}
        reason = "length" if sample.is_cut_off else "tool_calls" if tools else "stop"
        output = {
            "output_text": sample.answer,
            "output_tools": tools,
            "reasoning": sample.reasoning,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        }
        with suppress(ValueError):
            output["output_json"] = json_values.parse(sample.answer)
        return output


def _follow(value: Any, steps: tuple[str | int, ...]) -> Any:
    for step in steps:
        is_index = isinstance(value, list | tuple) and isinstance(step, int) and -len(value) <= step < len(value)
        if not (is_index or (isinstance(value, dict) and step in value)):
            return _MISSING
        value = value[step]
    return value
