"""A draft as commented YAML, and what the user must know of it."""

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from tuneyard.core.text import printable

from .draft import Blank, Draft

_SECTIONS = (
    "name",
    "model",
    "data",
    "loss",
    "batching",
    "adapter",
    "training",
    "checkpoint",
    "evaluation",
    "resources",
)
_WIDTH = 116


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"(\.*/|[A-Za-z_])[\w./-]*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _one_line(value: Any) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    options: Any = {"default_flow_style": True, "width": math.inf, "allow_unicode": True, "sort_keys": False}
    return str(yaml.dump([value], Dumper=_Dumper, **options)).strip()[1:-1]


def _line(start: str, value: Any, comment: str) -> str:
    if isinstance(value, Blank):
        value, comment = None, f"Fill in: {value.what}."
    return f"{start} {_one_line(value)}" + (f"  # {printable(comment)}" if comment else "")


def _lines(draft: Draft, key: str, value: Any) -> Iterator[str]:
    indent, name = "  " * key.count("."), key.rpartition(".")[2]
    origin = draft.origins.get("model" if key == "model.name" else key, "")
    comment = "" if origin == name else origin
    if isinstance(value, dict) and any(other.startswith(f"{key}.") for other in draft.values):
        yield f"{indent}{name}:"
        for inner, each in value.items():
            yield from _lines(draft, f"{key}.{inner}", each)
    elif isinstance(value, list) and any(isinstance(each, dict | Blank) for each in value):
        yield f"{indent}{name}:" + (f"  # {printable(comment)}" if comment else "")
        yield from (_line(f"{indent}  -", each, "") for each in value)
    else:
        yield _line(f"{indent}{name}:", value, comment)


def spec_text(draft: Draft) -> str:
    """The report comes along, for whoever opens the spec later."""
    document = draft.document()
    body = [line for key in _SECTIONS if key in document for line in _lines(draft, key, document[key])]
    title = f"# From the {draft.title} configuration {printable(draft.options.path.name)}."
    return "\n".join([title, *body, "", *(f"# {line}".rstrip() for line in report(draft)), ""])


def report(draft: Draft) -> list[str]:
    """It names keys and not their values, among which are tokens for hubs and trackers."""
    by_reason: dict[str, list[str]] = {}
    for key, reason in draft.lost.items():
        by_reason.setdefault(reason, []).append(key)
    parts = {
        "To fill in, or the spec will not run": [f"{key}: {what}." for key, what in draft.blanks().items()],
        "Not carried over, which can change the result": [
            f"{', '.join(keys)}: {reason}." for reason, keys in by_reason.items()
        ],
        "To check": draft.notes,
        "Not carried over, as they concern only speed, memory, logs or saving": [", ".join(draft.unneeded)],
    }
    lines = []
    for heading, items in parts.items():
        if any(items):
            lines.append(f"{heading}:")
            for item in map(printable, items):
                lines += textwrap.wrap(
                    item,
                    _WIDTH,
                    initial_indent="  - ",
                    subsequent_indent="    ",
                    break_long_words=False,
                    break_on_hyphens=False,
                )
            lines.append("")
    return lines[:-1]
