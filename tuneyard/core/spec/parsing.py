"""From JSON or YAML to a spec, or to a list of problems that each name a field, a cause and a fix."""

import difflib
import json
import math
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails

from .kinds import AnySpec
from .other_trainers import ADVICE, OWN_KEYS

SPEC: TypeAdapter[AnySpec] = TypeAdapter(AnySpec)

MAX_NESTING = 32
# Finding an unknown key's nearest is slow, and a body has room for a hundred thousand of them.
MAX_PROBLEMS = 50

# The least likeness to a key of the spec, that of one of a key's words, and the least to another trainer's key.
_ALIKE, _PART_OF, _MISSPELT = 0.65, 0.7, 0.85
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep; flatten it"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Problem(BaseModel):
    """One thing that is wrong with a request."""

    field: str = Field(description="A dotted path such as `training.epochs`; empty for the whole document.")
    message: str
    suggestion: str | None = Field(default=None, description="For an unknown key, a known one that takes its value.")

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class SpecError(ValueError):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = list(problems)

    @classmethod
    def at(cls, field: str, message: str) -> "SpecError":
        return cls(Problem(field=field, message=message))


def parse_spec(document: object) -> AnySpec:
    if not isinstance(document, dict):
        raise SpecError.at("", 'a spec is an object such as {"model": "...", "data": {"train": "..."}}')
    check_storable(document)
    try:
        return SPEC.validate_python(document)
    except ValidationError as error:
        raise SpecError(*map(_problem, error.errors(include_url=False)[:MAX_PROBLEMS])) from None


def parse_json(content: bytes) -> object:
    try:
        return json.loads(content, object_pairs_hook=_unique_keys)
    except SpecError:
        raise
    except RecursionError:
        raise SpecError.at("", f"not valid JSON: it {_TOO_DEEP}") from None
    except ValueError as error:
        raise SpecError.at("", f"not valid JSON: {error}") from None


def parse_yaml(content: bytes | str) -> object:
    try:
        return yaml.load(content, _SpecLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SpecError.at("", f"not valid YAML: {error}") from None


def read_document(path: Path) -> object:
    """Read a spec file: JSON if it is named so, else YAML."""
    return (parse_json if path.suffix.lower() == ".json" else parse_yaml)(path.read_bytes())


def _unique_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise SpecError.at("", f"the key {key!r} appears twice in one object; keep one")
        mapping[key] = value
    return mapping


class _SpecLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique_keys((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 2e-5 as text and 2025-01-31 as a date; a spec means a number and text, as in JSON.
_SpecLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
_SpecLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def check_storable(value: object, path: tuple[object, ...] = ()) -> None:
    """Refuse what Python's parsers accept but JSON in UTF-8 cannot hold."""
    if len(path) > MAX_NESTING:
        raise SpecError.at(str(path[0]), _TOO_DEEP)
    if isinstance(value, float) and not math.isfinite(value):
        raise SpecError.at(".".join(map(str, path)), "should be a finite number")
    if isinstance(value, str) and _SURROGATE.search(value):
        raise SpecError.at(".".join(map(str, path)), "holds half of a surrogate pair; send valid Unicode")
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_storable(key, path)
            check_storable(item, (*path, key))


def _problem(error: ErrorDetails) -> Problem:
    location = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        return _unknown_key(_untagged(location[:-1]), location[-1])
    path = _untagged(location)
    if key := error.get("ctx", {}).get("key"):
        path.append(key)
    messages = {"missing": "is required", "model_type": "should be an object"}
    return Problem(field=".".join(path), message=messages.get(error["type"], error["msg"].removeprefix("Input ")))


def _untagged(location: list[str]) -> list[str]:
    return [part for part in location if not part.startswith("<")]


def _unknown_key(section: list[str], key: str) -> Problem:
    field = ".".join([*section, key])
    parent = tuple(part for part in section if not part.isdigit())
    if (*parent, key) in known_keys():
        choice = ".".join([*parent, "type"]) if parent else "kind"
        return Problem(field=field, message=f"does not apply to this {choice}; remove it or change that")

    word = key[:100].lower().rpartition(".")[2]

    @cache
    def likeness(name: str) -> float:
        return max(difflib.SequenceMatcher(None, word, name).ratio(), _PART_OF * (word in name.split("_")))

    # A key in the wrong section is a likelier mistake than a wild misspelling, but a sibling wins a near tie.
    nearest = max(known_keys(), key=lambda known: (likeness(known[-1]) + 0.2 * (known[:-1] == parent), -len(known)))
    own_names = {known[-1] for known in known_keys()}
    theirs = max((name for name in (*OWN_KEYS, *ADVICE) if name not in own_names), key=likeness)
    is_short_for_sibling = nearest[:-1] == parent and word in nearest[-1].split("_")
    if likeness(theirs) > max(_MISSPELT, *map(likeness, own_names)) and not is_short_for_sibling:
        if theirs in ADVICE:  # No suggestion, as the value would be wrong under any key.
            return Problem(field=field, message=f"unknown key; {ADVICE[theirs]}")
        return Problem(field=field, message=f"unknown key; here it is {OWN_KEYS[theirs]}", suggestion=OWN_KEYS[theirs])
    if likeness(nearest[-1]) < _ALIKE:
        return Problem(field=field, message="unknown key, unlike any known one; `tuneyard schema` lists those")
    name = ".".join(nearest)
    return Problem(field=field, message=f"unknown key; the nearest known key is {name}", suggestion=name)


def spec_schema() -> dict[str, Any]:
    """The spec's JSON Schema, for editors."""
    return {"$schema": GenerateJsonSchema.schema_dialect} | SPEC.json_schema()


def spec_classes() -> tuple[type[BaseModel], ...]:
    union, _ = get_args(AnySpec)
    return get_args(union) or (union,)


@cache
def known_keys() -> list[tuple[str, ...]]:
    def below(annotation: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            for name, field in annotation.model_fields.items():
                yield (*path, name)
                yield from below(field.annotation, (*path, name))
        for argument in get_args(annotation):
            yield from below(argument, path)

    return list(below(AnySpec, ()))
