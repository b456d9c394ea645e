"""Where in a row each part is: by the spec's `columns`, or else by the usual names."""

import json
import re
from collections.abc import Iterable
from typing import Any

from tuneyard.core.spec import Columns

from ..records import BrokenRowError, excerpt
from ..values import Fields, as_text, is_blank, plain_name, structured

USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents"),
    "tools": ("tools", "functions", "tool_config"),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human"),
    "input": ("input", "inputs", "context"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "response": ("response", "completion", "output", "answer", "solution", "target", "targets", "reply", "assistant"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred_output", "preferred", "chosen_messages"),
    "rejected": (
        *("rejected", "rejected_response", "response_rejected", "non_preferred_output", "dispreferred"),
        "rejected_messages",
    ),
    "label": ("label", "kto_tag", "desirable"),
    "text": ("text", "content", "document"),
    "weight": ("weight", "sample_weight", "loss_weight"),
}
# These as often name something about a row, so they count only where no other name does.
VAGUE_NAMES = frozenset({"user", "human", "assistant", "target", "targets", "reply", "context", "content", "document"})

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class ColumnMap:
    def __init__(self, columns: Columns) -> None:
        self.chosen: dict[str, str | list[str]] = columns.model_dump(exclude_none=True, exclude={"ignore"})
        paths = {part: _paths(choice) for part, choice in self.chosen.items()}
        own = {part: tuple(plain_name(path) for path in each) for part, each in paths.items()}
        taken = {name for names in own.values() for name in names}
        self._names = {
            part: own.get(part) or tuple(name for name in names if name not in taken)
            for part, names in USUAL_NAMES.items()
        }

    def among(self, names: Iterable[str], part: str) -> bool:
        """Whether a table with these columns has the part."""
        plain = set(map(plain_name, names))
        return any(name in plain or name.partition(".")[0] in plain for name in self._names[part])

    def missing(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """Each part with a column that is chosen for it, but is not among these."""
        plain = set(map(plain_name, names))
        return [
            (part, path)
            for part, choice in self.chosen.items()
            if isinstance(choice, list) or plain_name(choice) not in plain
            for path in dict.fromkeys(_paths(choice))
            if plain.isdisjoint((plain_name(path), plain_name(path.partition(".")[0])))
        ]

    def has(self, fields: Fields, part: str) -> bool:
        return any(name in fields for name in self._names[part])

    def finds(self, fields: Fields, part: str) -> bool:
        """Whether the row has a value where the spec says that the part is."""
        return part in self.chosen and any(_follow(fields, path) is not None for path in _paths(self.chosen[part]))

    def filled(self, fields: Fields, part: str) -> list[str]:
        names = [name for name in self._names[part] if name in fields and not is_blank(fields.get(name))]
        return [name for name in names if name not in VAGUE_NAMES] or names

    def optional(self, fields: Fields, part: str) -> Any:
        """The part's value, whose keys then count as used."""
        if part in self.chosen:
            return self._by_choice(fields, part)
        filled = self.filled(fields, part)
        if not filled:
            return fields.first(*self._names[part])
        for other in filled[1:]:
            if fields.get(other) != fields.get(filled[0]):
                raise BrokenRowError(
                    f"both {filled[0]!r} and {other!r} could be the {part}; choose one with data.columns.{part}"
                )
        fields.used.update(filled)
        return fields.get(filled[0])

    def required(self, fields: Fields, part: str) -> Any:
        value = self.optional(fields, part)
        if value is not None:
            return value
        if self.has(fields, part):
            raise BrokenRowError(f"the value for the {part} is null; fill it in or remove the row")
        wanted = excerpt(self.chosen[part]) if part in self.chosen else part
        raise BrokenRowError(f"has no {wanted} among its keys ({listed_keys(fields)}); check data.columns.{part}")

    def _by_choice(self, fields: Fields, part: str) -> Any:
        choice = self.chosen[part]
        fields.used.update(name for path in self._names[part] for name in (path, path.partition(".")[0]))

        def value_at(path: str) -> Any:
            value = _follow(fields, path)
            if value is None and plain_name(path) not in fields and plain_name(path.partition(".")[0]) not in fields:
                braces = "" if isinstance(choice, list) else ", where a brace that is text is written twice"
                keys = listed_keys(fields)
                raise BrokenRowError(
                    f"has no {excerpt(path)} among its keys ({keys}); check data.columns.{part}{braces}"
                )
            return value

        def filled_in(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            value = value_at(match[1])
            return "" if value is None else _json(value) if isinstance(value, dict | list) else as_text(value, match[1])

        if isinstance(choice, list):
            return _json({path: value_at(path) for path in choice})
        if _paths(choice) == [choice] or plain_name(choice) in fields:
            fields.used.add(plain_name(choice))
            return _follow(fields, choice)
        return _PLACEHOLDER.sub(filled_in, choice)


def _paths(choice: str | list[str]) -> list[str]:
    """The columns of a list or a template, or the one that is named."""
    return choice if isinstance(choice, list) else list(filter(None, _PLACEHOLDER.findall(choice))) or [choice]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda other: as_text(other, "a value"))


def _follow(fields: Fields, path: str) -> Any:
    """The column of this name, or else the value at a path such as `answers.text.0`."""
    if plain_name(path) in fields:
        return fields.get(plain_name(path))
    value: Any = fields.members
    for step in path.split("."):
        value = structured(value, f"the value that holds {excerpt(step)}")
        if isinstance(value, dict):
            value = Fields(value).get(plain_name(step))
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def listed_keys(fields: Fields) -> str:
    keys = [excerpt(key, 30) for key in list(fields.members)[:12]]
    return ", ".join(keys) + (", ..." if len(fields.members) > 12 else "") or "none"
