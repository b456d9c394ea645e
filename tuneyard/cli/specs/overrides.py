"""`--set KEY=VALUE`."""

import re
from collections.abc import Sequence
from contextlib import suppress

import click

from tuneyard.core.spec import AnySpec
from tuneyard.core.spec.editing import with_value
from tuneyard.core.spec.parsing import SpecError, parse_spec, parse_yaml

# Anything else is text as it was typed. YAML would cut `run #2` short, and read `no` as false.
_NUMBER = re.compile(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "null": None}


def split_override(override: str) -> tuple[str, str]:
    key, has_value, text = override.partition("=")
    if not has_value or not all(key.split(".")):
        raise click.BadParameter(f"write {override!r} as in resources.gpus_per_node=4", param_hint="--set")
    return key, text


def parse_value(text: str) -> object:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    if text.startswith(("[", "{", '"', "'")):
        with suppress(SpecError):
            return parse_yaml(text)
    return _WORDS.get(text, text)


def override(document: object, overrides: Sequence[str]) -> AnySpec:
    """A value that its key refuses is tried as text too, since `name=2024` means no number."""
    if not isinstance(document, dict):
        return parse_spec(document)
    pairs = list(map(split_override, overrides))

    def parse(as_text: set[str]) -> AnySpec:
        changed = document
        for key, text in pairs:
            changed = with_value(changed, key, text if key in as_text else parse_value(text))
        return parse_spec(changed)

    try:
        return parse(set())
    except SpecError as error:
        first = error
    try:
        return parse({problem.field for problem in first.problems})
    except SpecError as error:
        # Where text is no better, the first complaint is the one about what was meant.
        still_wrong = {problem.field for problem in error.problems}
        raise SpecError(*[each for each in first.problems if each.field in still_wrong] or error.problems) from None
