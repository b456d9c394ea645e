"""A spec in the making, with what there is to say about it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tuneyard.core.spec.editing import with_value
from tuneyard.core.spec.other_trainers import RENAMED
from tuneyard.core.spec.parsing import SpecError, parse_spec

from .config import Config, ConfigError

T = TypeVar("T")

# Without one of these, a spec would be another run altogether.
_ESSENTIAL = ("model", "data.train", "data.eval", "loss.type", "loss.rewards", "adapter.type", "adapter.targets")
_TITLES = {"axolotl": "Axolotl", "llama_factory": "LLaMA-Factory", "trl": "TRL"}


class Options(NamedTuple):
    """What the user has said beside the configuration."""

    path: Path
    spec_folder: Path
    method: str | None = None
    gpus: int | None = None
    example_tokens: float | None = None
    model: str | None = None
    data: str | None = None


class Blank(NamedTuple):
    """A value that only the user can give. It is written as null, which keeps the spec from running."""

    what: str
    # So that the rest of the spec can be checked.
    stand_in: Any


@dataclass
class Draft:
    config: Config
    tool: str
    options: Options
    # Both by the spec's dotted keys.
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    # By the configuration's keys, the reason why each is not carried over.
    lost: dict[str, str] = field(default_factory=dict)
    # The configuration's keys that have no bearing on the trained weights.
    unneeded: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return _TITLES[self.tool]

    @property
    def method(self) -> str:
        return str(self.values.get("loss.type", "cross_entropy"))

    def set(self, key: str, value: Any, origin: str = "") -> None:
        self.values[key], self.origins[key] = value, origin

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def lose(self, key: str, reason: str, within: Config | None = None) -> None:
        config = within or self.config
        config.take(key, object)
        self.lost[config.name(key)] = reason

    def their(self, key: str) -> str:
        """The tool's name for a key of the spec: the one in use, if it has had several."""
        names: list[str] = getattr(RENAMED[key], self.tool).split() or [""]
        return next((name for name in names if name in self.config), names[0])

    def origin(self, their_key: str) -> str:
        return their_key if their_key in self.config else f"{self.title}'s default"

    def carry(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        """`default` is the tool's, where it is not the spec's."""
        value = self.config.take(name := self.their(key), kind)
        if (value := default if value is None else value) is not None:
            self.set(key, value, self.origin(name))
        return value

    def find(self, name: str) -> Path | None:
        """Those tools read paths from where they are run, which is often a folder above the configuration."""
        for folder in (Path(), *self.options.path.absolute().parents):
            if name and os.path.exists(path := folder / os.path.expanduser(name)):  # noqa: PTH110, PTH111  Any text.
                return path
        return None

    def spelled(self, path: Path) -> str:
        """As the spec must name it. The dot keeps it from passing for a hub id."""
        whole, home = Path(os.path.abspath(path)), self.options.spec_folder.resolve()  # noqa: PTH100
        whole = whole.parent.resolve() / whole.name
        if path.is_absolute() and len(Path(os.path.commonpath([whole, home])).parts) == 1:
            return str(whole)
        relative = os.path.relpath(whole, home)
        return relative if relative.startswith("../") else f"./{relative}"

    def settle(self) -> None:
        """Take out what a spec refuses, with its reason."""
        while True:
            try:
                parse_spec(_filled(self.document()))
                return
            except SpecError as error:
                problem = error.problems[0]
            related = [key for key in self.values if f"{problem.field}.".startswith(f"{key}.")]
            related = related or [key for key in self.values if key.startswith(f"{problem.field}.")]
            if not related or related[0] in _ESSENTIAL:
                raise ConfigError(f"{self.options.path} gives no valid spec: {problem}")
            del self.values[key := related[0]]
            reason = f"{problem.field} {problem.message.partition('; ')[0]}"
            if (origin := self.origins[key]) in self.config:
                self.lost[origin] = reason
            else:
                self.note(f"{key} is left at its default, not set by {origin}: {reason}.")

    def document(self) -> dict[str, Any]:
        document: dict[str, Any] = {}
        for key in sorted(self.values, key=lambda key: key.count(".")):
            value = self.values[key]
            if key == "model" and any(other.startswith("model.") for other in self.values):
                value = {"name": value}
            document = with_value(document, key, value)
        return document

    def blanks(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for key, value in self.values.items():
            items = {f"{key}.{at}": each for at, each in enumerate(value)} if isinstance(value, list) else {key: value}
            found |= {name: each.what for name, each in items.items() if isinstance(each, Blank)}
        return found


def _filled(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Blank):
        return value.stand_in
    if depth < 3 and isinstance(value, dict):
        return {key: _filled(each, depth + 1) for key, each in value.items()}
    return [_filled(each, depth + 1) for each in value] if depth < 3 and isinstance(value, list) else value
