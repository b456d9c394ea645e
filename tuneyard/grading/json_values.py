"""Reading and comparing JSON as a strict program would."""

import json
import re
from typing import Any

from tuneyard.core.spec.parsing import check_storable

_FENCED = re.compile(r"```[A-Za-z]*[ \t]*\r?\n(.*)```", re.DOTALL)


def parse(text: str) -> Any:
    """Raises `ValueError`, also for NaN, half a surrogate pair and deep nesting, which Python's parser lets by."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    check_storable(value)
    return value


def unfenced(text: str) -> str:
    found = _FENCED.fullmatch(text.strip())
    return found[1] if found else text


def dump(value: Any) -> str:
    """A row may hold dates and the like."""
    return json.dumps(value, ensure_ascii=False, default=str)


def same(one: Any, other: Any) -> bool:
    """1 is 1.0, but not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def fields(value: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The values in an object and in the objects within it. A list is one value."""
    if not isinstance(value, dict) or not value:
        return {path: value}
    return {below: leaf for key, each in value.items() for below, leaf in fields(each, (*path, key)).items()}
