"""Setting a dotted key in a spec that is yet to be parsed."""

import re
from typing import Any

from .data import Source
from .parsing import SpecError

# Where a name stands for an object that holds it.
_MODELS = ("model", "loss.teacher")
_DATA = re.compile(r"(data\.train|data\.eval|compression\.calibration\.data)(\.\d+)?")


def with_value(document: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    """A copy. Sections that are missing on the way are added."""
    return dict(_with_value(document, key.split("."), 0, value))


def _with_value(section: Any, path: list[str], depth: int, value: object) -> Any:
    """A copy of what lies at `path[:depth]`, in which the rest of the path leads to the value."""
    if depth == len(path):
        return value
    key, parent, name = ".".join(path), ".".join(path[:depth]), path[depth]
    if isinstance(section, list):
        if name not in map(str, range(len(section))):
            advice = f"name an item from 0 to {len(section) - 1}, or set" if section else "set"
            raise SpecError.at(key, f"cannot be set, since {parent} is a list; {advice} {parent} as a whole")
        return [
            _with_value(item, path, depth + 1, value) if str(at) == name else item for at, item in enumerate(section)
        ]
    if isinstance(section, str) and parent in _MODELS:
        section = {"name": section}
    is_bare = isinstance(section, str) or (isinstance(section, dict) and "dataset" in section)
    if is_bare and _DATA.fullmatch(parent) and name in Source.model_fields:
        section = {"source": section}
    if not isinstance(section, dict | None):
        raise SpecError.at(key, f"cannot be set, since {parent} is not an object; set {parent} as a whole")
    section = section or {}
    return section | {name: _with_value(section.get(name), path, depth + 1, value)}
