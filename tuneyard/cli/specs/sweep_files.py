"""A sweep from a file, which holds a spec or a whole sweep, and from `--vary KEY=VALUES`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from tuneyard.core.jobs.sweep_request import SweepRequest
from tuneyard.core.spec.editing import with_value
from tuneyard.core.spec.parsing import SpecError, parse_yaml, read_document

from .overrides import parse_value, split_override
from .spec_files import SpecFile, locate, texts_in

_RANGE = re.compile(r"(?P<min>[-+\d.eE]+?)\.\.(?P<max>[-+\d.eE]+)(?P<options>(:(log|int))*)")


class SweepFile(NamedTuple):
    document: dict[str, Any]
    members: list[SpecFile]


def load_sweep(path: Path, varied: Sequence[str], overrides: Sequence[str], options: dict[str, Any]) -> SweepFile:
    """The command line takes precedence over the file."""
    read = read_document(path)
    document: dict[str, Any] = read if isinstance(read, dict) and read.keys() & {"spec", "vary"} else {"spec": read}
    changes = {key: _value_of(key, text) for key, text in map(split_override, overrides)}
    choices = dict(map(_choices, varied))
    for key, value in changes.items() if isinstance(document.get("spec"), dict) else ():
        document["spec"] = with_value(document["spec"], key, value)
    if choices and isinstance(document.setdefault("vary", {}), dict):
        document["vary"] |= choices
    if "vary" not in document:
        raise click.UsageError("say what to vary, as in --vary training.learning_rate=1e-5,1e-4")
    document |= options
    typed = set(texts_in([changes, choices]))
    return SweepFile(document, [locate(spec, path.parent, typed) for _, spec in SweepRequest.parse(document).members()])


def _value_of(key: str, text: str) -> object:
    return text if key == "name" else parse_value(text)


def _choices(option: str) -> tuple[str, object]:
    key, _, text = option.partition("=")
    if not text:
        raise click.BadParameter(f"write {option!r} as in training.learning_rate=1e-5,1e-4", param_hint="--vary")
    if found := _RANGE.fullmatch(text):
        scale = "log" if "log" in found["options"] else "linear"
        ends = {end: parse_value(found[end]) for end in ("min", "max")}
        return key, ends | {"scale": scale, "integer": "int" in found["options"]}
    if not text.startswith("["):
        return key, [_value_of(key, each.strip()) for each in text.split(",")]
    try:
        return key, parse_yaml(text)
    except SpecError as error:
        raise click.BadParameter(f"the list for {key} is {error}", param_hint="--vary") from None
