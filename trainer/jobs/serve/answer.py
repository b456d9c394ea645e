"""From an answer's tokens to what its caller gets: text as it comes, then any tool calls and the counts."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from tuneyard.core.chats import Answered, Ask, Piece, Reply, ToolCall
from tuneyard.grading.call_formats import Untyped, find_calls, text_before_calls
from tuneyard.grading.samples import Call

# Every form of call begins with one of these, which is known to be one only once the answer is whole.
_CALL_OPENINGS = ("<", "[", "{", "to=")
_UNFINISHED_CHARACTER = "\ufffd"


class Answer:
    def __init__(
        self,
        ask: Ask,
        decode: Callable[[list[int]], str],
        after_thought: Callable[[str], str],
        send: Callable[[Reply], None],
    ) -> None:
        self._ask, self._decode, self._after_thought, self._send = ask, decode, after_thought, send
        self._sent = ""

    def update(self, tokens: list[int], prompt_tokens: int, *, has_stopped: bool, is_over: bool) -> bool:
        """Send what is certain after a new token. Returns whether the answer has ended."""
        # As a whole, since a token's text can depend on its neighbours.
        text = self._decode(tokens[:-1] if has_stopped else tokens)
        if not is_over:
            text = text.rstrip(_UNFINISHED_CHARACTER)
        if (end := _first_of(self._ask.stops, text)) is not None:
            text, has_stopped, is_over = text[:end], True, True
        if not is_over:
            self._say(self._certain(text))
            return False
        text, calls = self._with_calls(text) if self._ask.tools and has_stopped else (text, [])
        self._say(text)
        reason = "tool_calls" if calls else "stop" if has_stopped else "length"
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": len(tokens)}
        self._send(Answered.model_validate({"id": self._ask.id, "finish_reason": reason, "calls": calls} | counts))
        return True

    def _say(self, text: str) -> None:
        if len(text) > len(self._sent):
            self._send(Piece(id=self._ask.id, text=text[len(self._sent) :]))
            self._sent = text

    def _certain(self, text: str) -> str:
        """Without what may yet turn out to be a stop or a call."""
        markers = [*self._ask.stops, *(_CALL_OPENINGS if self._ask.tools else ())]
        text = text[: _first_of(markers, text)]
        longest = max(map(len, markers), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(marker.startswith(text[start:]) for marker in markers):
                text = text[:start]
                break
        return text.rstrip() if self._ask.tools else text

    def _with_calls(self, text: str) -> tuple[str, list[ToolCall]]:
        """A malformed call stays text, so that the caller sees what the model wrote."""
        said = self._after_thought(text)
        if not (calls := find_calls(said)):
            return text, []
        before = text.removesuffix(said) + text_before_calls(said)
        return before.rstrip(), [self._typed(each) for each in (calls if self._ask.several_calls else calls[:1])]

    def _typed(self, call: Call) -> ToolCall:
        tool = next((each for each in self._ask.tools or () if each["function"]["name"] == call["name"]), None)

        def typed(key: str, value: Any) -> Any:
            is_text = _at(tool, "function", "parameters", "properties", key, "type") == "string"
            return value.decoded if isinstance(value, Untyped) and not is_text else value

        arguments = {key: typed(key, value) for key, value in call["arguments"].items()}
        return ToolCall(name=call["name"], arguments=json.dumps(arguments, ensure_ascii=False))


def _first_of(markers: Sequence[str], text: str) -> int | None:
    found = re.search("|".join(map(re.escape, markers)), text) if markers else None
    return found.start() if found else None


def _at(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document
