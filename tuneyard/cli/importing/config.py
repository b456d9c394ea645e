"""Another trainer's configuration, which remembers what has been read of it."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, overload

import click
import yaml
from pydantic import TypeAdapter, ValidationError

from tuneyard.core.text import printable

T = TypeVar("T")

_MOST_BYTES = 1 << 20
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "keys with values"}


class ConfigError(click.ClickException):
    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def read_config(path: Path, prefix: str = "") -> "Config":
    """Unlike in a spec, a repeated key takes its last value, as it does in those tools."""
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ConfigError(f"{path} has more than {_MOST_BYTES:,} bytes; give the configuration, not the data")
    is_json = path.suffix.lower() == ".json"
    try:
        values = json.loads(content) if is_json else yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {cause}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} should hold keys with values, in YAML or JSON; write a script's arguments so")
    return Config(values, prefix)


class Config:
    """A key that is null counts as absent. One with a dot, such as `trl.beta`, lies in a section."""

    def __init__(self, values: dict[Any, Any], prefix: str = "") -> None:
        self.values = {str(key): value for key, value in values.items()}
        self.prefix = prefix
        self._taken: set[str] = set()
        self._sections: dict[str, Config] = {}

    def __contains__(self, key: str) -> bool:
        return self.peek(key) is not None

    def name(self, key: str) -> str:
        return self.prefix + key

    def peek(self, key: str) -> Any:
        section, _, inner = key.rpartition(".")
        values = self.values.get(section) if section else self.values
        return values.get(inner) if isinstance(values, dict) else None

    @overload
    def take(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def take(self, key: str, kind: type[T], default: T) -> T: ...
    def take(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        """Text such as "2e-5" passes for a number, since YAML 1.1 reads that as text."""
        section, _, inner = key.rpartition(".")
        if section:
            found = self.section(section).take(inner, kind)
            return default if found is None else found
        self._taken.add(key)
        if (value := self.values.get(key)) is None:
            return default
        try:
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            converted = TypeAdapter(kind).validate_python(str(value) if kind is str and is_number else value)
            if kind not in (int, float) or not (isinstance(value, bool) or not math.isfinite(float(value))):
                return converted
        except (ValidationError, OverflowError):
            pass
        raise ConfigError(f"{self.name(key)} should be {_EXPECTED.get(kind, 'a list')}")

    def count(self, key: str, default: int) -> int:
        if (value := self.take(key, int, default)) < 1:
            raise ConfigError(f"{self.name(key)} should be at least 1")
        return value

    def names(self, key: str) -> list[str]:
        """From a list, or from text with commas."""
        if isinstance(self.peek(key), list):
            return self.take(key, list[str], [])
        return [name.strip() for name in self.take(key, str, "").split(",") if name.strip()]

    def section(self, key: str) -> "Config":
        if key not in self._sections:
            self._sections[key] = Config(self.take(key, dict, {}), f"{self.name(key)}.")
        return self._sections[key]

    def sections(self, key: str) -> list["Config"]:
        items = Config(dict(enumerate(self.take(key, list, []))), f"{self.name(key)}.")
        self._sections[key] = items
        return [items.section(number) for number in items.values]

    def adopt(self, other: "Config") -> None:
        """Its keys are accounted for with these."""
        self._sections[other.prefix] = other

    def dismiss(self) -> None:
        """What is left of it needs no word of its own."""
        self._taken.update(self.values)

    def untaken(self) -> Iterator[tuple[str, str, Any]]:
        """Each key's full name, its last part and its value."""
        for key, value in self.values.items():
            if key not in self._taken and value is not None:
                yield self.name(key), key, value
        for section in self._sections.values():
            yield from section.untaken()
