"""A spec in a file, whose paths are relative to it."""

from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tuneyard.core.spec import AnySpec
from tuneyard.core.spec.parsing import SpecError, read_document

from .overrides import override, parse_value, split_override


class SpecFile(NamedTuple):
    spec: AnySpec
    folder: Path
    paths: dict[str, Path]
    """Those of the spec's names that are files or folders on this machine."""

    def not_found(self, field: str, name: str) -> SpecError:
        return SpecError.at(field, f"there is no {name}; paths are relative to the spec, in {self.folder.resolve()}")


def load_spec(path: Path, overrides: Sequence[str]) -> SpecFile:
    typed = {name for _, text in map(split_override, overrides) for name in (text, *texts_in(parse_value(text)))}
    return locate(override(read_document(path), overrides), path.parent, typed)


def locate(spec: AnySpec, home: Path, typed: Container[str]) -> SpecFile:
    """A path that was typed on the command line is looked for from the current folder first, as the shell has it."""
    paths = {}
    for name in [*spec.model_names, *spec.data_files]:
        folders = [Path(), home] if name in typed else [home]
        if found := [each for folder in folders if (each := _existing(folder, name))]:
            paths[name] = found[0]
    return SpecFile(spec, home, paths)


def _existing(folder: Path, name: str) -> Path | None:
    try:
        return path.resolve() if (path := folder / Path(name).expanduser()).exists() else None
    except PermissionError:
        raise
    except (OSError, RuntimeError, ValueError):  # Text that can be no path: too long, say, or an unknown ~user's.
        return None


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
