"""Reading a row's keys and values the same way, whichever format they were saved in."""

import datetime
import decimal
import json
import math
import re
from collections.abc import Set
from functools import lru_cache
from typing import Any, Self

from .records import BrokenRowError, excerpt

ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "tool_calls")
MAX_NESTING = 64
TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep; flatten it"


class _SpelledFloat(float):
    """Remembers its spelling, so that an answer of 1.50 is the same text in JSON as in CSV."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


class ConflictingKeys(dict[str, Any]):
    """A JSON object that gave one key two values. That is an error only where the key is used."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] != value:
                conflicting = ConflictingKeys(members)
                conflicting.key = key
                return conflicting
    return members


# Not strict: a raw tab inside a string can only mean a tab.
JSON_DECODER = json.JSONDecoder(parse_float=_SpelledFloat, object_pairs_hook=_object, strict=False)


def parse_json(text: str) -> Any:
    try:
        value = JSON_DECODER.decode(text)
    except RecursionError:
        raise BrokenRowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BrokenRowError(f"is not valid JSON {syntax_problem(text, error.pos, error.msg)}") from None
    except ValueError:
        raise BrokenRowError("holds a number with thousands of digits; put it in quotes") from None
    if is_too_deep(value, text):
        raise BrokenRowError(TOO_DEEP)
    return value


def syntax_problem(text: str, position: int, problem: str) -> str:
    found = text[position : position + 30].rstrip()
    return f"{f'at {excerpt(found)}' if found else 'where it ends'} ({problem.removesuffix(' at')})"


def is_too_deep(value: Any, source: str) -> bool:
    if source.count("[") + source.count("{") <= MAX_NESTING:
        return False
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def structured(value: Any, what: str) -> Any:
    """A list or object, which a table can only hold as JSON in a cell."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BrokenRowError as error:
        raise BrokenRowError(f"{what} {error}") from None


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A column, key or role without its case, padding and choice of separator."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip("\ufeff\u200b").strip())
    return re.sub(r"[\s_-]+", "_", words).lower()


class Fields:
    """An object's members by their plain names."""

    def __init__(self, members: dict[Any, Any], without: Set[str] = frozenset()) -> None:
        self._conflicts = {plain_name(members.key)} - without if isinstance(members, ConflictingKeys) else set()
        if without:
            members = {key: value for key, value in members.items() if plain_name(str(key)) not in without}
        self.members = members
        self.used: set[str] = set()
        self._values: dict[str, Any] = {}
        for key, value in members.items():
            name = plain_name(str(key))
            if _is_missing(self._values.get(name)):
                self._values[name] = value
            elif not _is_missing(value) and value != self._values[name]:
                self._conflicts.add(name)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str) -> Any:
        if name in self._conflicts:
            raise BrokenRowError(f"has {excerpt(name)} twice, with different values; keep one")
        value = self._values.get(name)
        return None if _is_missing(value) else value

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.get(name)

    def name_of(self, name: str) -> str | None:
        """A value that is itself a name, such as a type's."""
        return None if is_blank(value := self.get(name)) else plain_name(str(value))

    def first(self, *names: str) -> Any:
        return next((value for name in names if (value := self.get(name)) is not None), None)


def _is_missing(value: Any) -> bool:
    # pandas writes NaN for an empty cell.
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    names = {plain_name(str(key)) for key in value}
    return not names.isdisjoint(ROLE_KEYS) and not names.isdisjoint(_CONTENT_KEYS)


def as_flag(value: Any) -> bool | None:
    """None for anything but 0, 1, true and false."""
    spelling = str(value).strip().lower()
    if re.fullmatch(r"true|1(\.0*)?", spelling):
        return True
    return False if re.fullmatch(r"false|0(\.0*)?", spelling) else None


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, BrokenRowError):  # A spreadsheet's cell.
        raise BrokenRowError(f"{what} {value}")
    if isinstance(value, _SpelledFloat):
        return value.spelling
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if value is None:
        raise BrokenRowError(f"{what} is missing or null")
    raise BrokenRowError(f"{what} should be text, but is {'an object' if isinstance(value, dict) else 'a list'}")
