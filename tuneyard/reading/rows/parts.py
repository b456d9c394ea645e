"""A message's content as a list of parts: text, reasoning, tool calls and tools' results."""

import json
from dataclasses import dataclass, field
from typing import Any

from ..records import BrokenRowError, Message, excerpt
from ..values import Fields, as_text
from .tools import read_calls

_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_response"), "result"),
    "json": "json",
}


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def read_content(content: Any, what: str = "the content") -> Content:
    if not isinstance(content, list):
        return Content(as_text(content, what))
    found = Content()
    for part in content:
        if isinstance(part, dict):
            _add(found, Fields(part))
        else:
            found.text += as_text(part, "the text of a content part")
    return found


def plain_text(value: Any, what: str) -> str:
    """Text, a list of text parts, or a message that holds either."""
    if isinstance(value, dict):
        value = Fields(value).first("parts", "content", "text", "value")
    content = read_content(value, what)
    if content != Content(content.text):
        raise BrokenRowError(f"{what} should hold only text")
    return content.text


def _add(content: Content, part: Fields) -> None:
    # Gemini and Bedrock name a part's kind by its key.
    name = part.name_of("type") or next((key for key in (*_KINDS, "value") if part.get(key) is not None), None)
    kind = _KINDS.get("text" if name == "value" else name or "")
    if kind is None:
        name = name or next(iter(part.members), "none")
        raise BrokenRowError(f"it has a part of type {excerpt(name)}, and only text can be trained on")
    body = part.first(name or "", "text", "value")
    if kind == "call":
        content.calls += read_calls(part.members if body is None else body)
    elif kind == "result":
        content.results.append(_result(Fields(body) if isinstance(body, dict) else part))
    elif kind == "json":
        content.text += _json(body)
    elif kind == "reasoning" or part.get("thought") is True:
        inner = Fields(body).get("reasoning_text") if isinstance(body, dict) else None
        content.reasoning += plain_text(inner or body, "the reasoning")
    else:
        content.text += as_text(body, "the text of a content part")


def _result(result: Fields) -> Message:
    value = result.first("content", "response", "value")
    text = _json(value) if isinstance(value, dict) else plain_text("" if value is None else value, "a tool's result")
    named = {"name": result.get("name"), "tool_call_id": result.first("tool_use_id", "tool_call_id", "id")}
    return {"role": "tool", "content": text} | {key: as_text(each, key) for key, each in named.items() if each}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
