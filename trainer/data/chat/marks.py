"""Finding where each message ends in a rendered chat, by rendering it again with a mark in every message."""

import re
from dataclasses import dataclass, field
from typing import Any

from ..records import BrokenRowError, Message
from .templates import ChatTemplate

# Digits and tildes pass unchanged through trim, upper and tojson.
_MARK = re.compile(r"~7150394826:(\d+):(\d+)~")

Slot = tuple[int, int]
"""A message's index, and 0 for its content or n for the name of its nth tool call."""


def mark(index: int, part: int = 0) -> str:
    return f"~7150394826:{index}:{part}~"


def with_marks(message: Message, index: int) -> Message:
    marked = dict(message)
    content, calls = message["content"], message.get("tool_calls", [])
    # The mark goes before trailing spaces, so that a template that trims still does.
    body = content.rstrip()
    if body or not calls:
        marked["content"] = body + mark(index) + content[len(body) :]
    if calls:
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": call["function"]["name"] + mark(index, number)}}
            for number, call in enumerate(calls, 1)
        ]
    return marked


def without_marks(marked: str) -> tuple[str, dict[Slot, int]]:
    """The text, and where in it each mark first stood."""
    places: dict[Slot, int] = {}
    removed = 0
    for match in _MARK.finditer(marked):
        places.setdefault((int(match[1]), int(match[2])), match.start() - removed)
        removed += len(match[0])
    return _MARK.sub("", marked), places


@dataclass
class Rendering:
    text: str
    places: dict[Slot, int]
    by_message: dict[int, list[int]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        for (index, _), place in self.places.items():
            self.by_message.setdefault(index, []).append(place)

    def end_of(self, index: int) -> int | None:
        """The last known place inside a message, or None if the template left it out."""
        return max(self.by_message.get(index, []), default=None)


def render_with_places(
    template: ChatTemplate, messages: list[Message], tools: list[dict[str, Any]] | None
) -> Rendering:
    text = template.render(messages, tools)
    marked = [with_marks(message, index) for index, message in enumerate(messages)]
    unmarked, places = without_marks(template.render(marked, tools))
    if unmarked == text:
        return Rendering(text, places)

    # The template looks at how some message ends, or whether it is empty. Marked one at a time, a message
    # still leaves the text on one side of its mark as it was.
    places = {}
    for index in range(len(messages)):
        unmarked, found = without_marks(
            template.render([*messages[:index], marked[index], *messages[index + 1 :]], tools)
        )
        for slot, place in found.items():
            if text.startswith(unmarked[:place]):
                places[slot] = place
            elif text.endswith(unmarked[place:]):
                places[slot] = len(text) - (len(unmarked) - place)
            elif messages[index]["content"].strip():
                raise BrokenRowError(
                    f"message {index + 1} cannot be found in what the chat template makes of it; set data.chat_template"
                )
    return Rendering(text, places)
