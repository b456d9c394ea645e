"""The files behind a spec's sources, under the names by which the user knows them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from tuneyard.core.spec import Data, HubDataset, Source
from tuneyard.core.text import printable

from ...hashing import remembered_file_hash, text_hash
from ..readers import format_suffix
from ..refusals import not_found
from . import hub
from .folders import list_folder

Side = Literal["train", "eval"]


@dataclass
class DataFile:
    name: str
    side: Side
    source: Source
    """The entry of the spec that names it. The files of one entry have the same object."""
    suffix: str
    path: Path
    remote: hub.HubFile | None = None
    """For a hub file, `path` is only valid after `Sources.download`."""

    @property
    def size(self) -> int:
        return self.path.stat().st_size


class Sources:
    def __init__(self, data: Data, locations: Mapping[str, Path], cache: Path, pinned: Mapping[str, str]) -> None:
        self.files: list[DataFile] = []
        self.warnings: list[str] = []
        self.revisions: dict[str, str] = {}
        self._cache = cache
        sides: dict[Side, list[Source]] = {"train": data.settings_of(data.train), "eval": data.settings_of(data.eval)}
        for side, entries in sides.items():
            for entry in entries:
                if isinstance(entry.source, str):
                    self._add_local(entry, entry.source, locations.get(entry.source), side)
                else:
                    self._add_hub(entry, entry.source, pinned, side)

    def identity(self) -> str:
        """A hash of the files' content. A commit stands for a hub file, so a cache hit downloads nothing."""
        return text_hash(*(f"{file.side} {file.suffix} {file.remote or self._hash(file)}" for file in self.files))

    def download(self) -> None:
        for file in self.files:
            if file.remote:
                file.path = hub.download(file.remote)

    def _hash(self, file: DataFile) -> str:
        try:
            file.path.open("rb").close()
        except OSError as error:
            raise not_found(f"{file.name} cannot be read: {error.strerror}. Check its permissions.") from error
        return remembered_file_hash(file.path, self._cache)

    def _add_local(self, entry: Source, source: str, path: Path | None, side: Side) -> None:
        try:
            if path is None or not path.exists():
                raise not_found(f"{source} does not exist. Check the path in data.{side}, or upload the file again.")
            if path.is_dir():
                members = list_folder(path, source, side, self.warnings)
                found = [(f"{source.rstrip('/')}/{member}", path / member) for member in members]
            elif path.is_file():
                # An upload is known both by its id and by the name that it came with.
                is_upload = source.startswith("file-") and PurePosixPath(source).name != path.name
                found = [(f"{source} ({path.name})" if is_upload else source, path)]
            else:
                raise not_found(f"{source} is neither a file nor a folder. Save the data to a file, and name that.")
        except OSError as error:
            raise not_found(f"{source} cannot be read: {error.strerror}. Check its permissions.") from error
        self.files += [DataFile(printable(name), side, entry, format_suffix(file.name), file) for name, file in found]

    def _add_hub(self, entry: Source, source: HubDataset, pinned: Mapping[str, str], side: Side) -> None:
        key = f"{source.dataset}@{source.revision}" if source.revision else source.dataset
        files = hub.list_split(source, self.revisions.get(key) or pinned.get(key), self._cache, self.warnings)
        self.revisions[key] = files[0].commit
        self.files += [
            DataFile(printable(f"{file.dataset}/{file.path}"), side, entry, format_suffix(file.path), Path(), file)
            for file in files
        ]
