"""The files behind a spec's sources, under the names by which the user knows them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from tuneyard.core.jobs.records import is_id
from tuneyard.core.provenance import DataInput, last_name
from tuneyard.core.spec import Data, HubDataset, Source
from tuneyard.core.text import printable
from tuneyard.reading.readers.arrays import ARRAY_NAMES
from tuneyard.reading.readers.formats import format_suffix
from tuneyard.reading.records import BadFileError

from ...runtime.hashing import remembered_file_hash, sha256, text_hash
from ..errors import invalid, not_found
from . import hub
from .folders import list_folder

Split = Literal["train", "eval"]


@dataclass
class DataFile:
    name: str
    source_name: str
    split: Split
    index: int
    """The place of its source in `data.train` or `data.eval`, from 0."""
    source: Source
    """That entry of the spec, with the columns and the encoding that apply to it."""
    suffix: str
    path: Path
    remote: hub.HubFile | None = None
    """For a hub file, `path` is only valid after `Sources.download`."""
    root: Path = Path()
    """Where its source lies: the file itself, or a folder above it."""

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.parts)

    @property
    def parts(self) -> list[Path]:
        """A folder stands for the token arrays in it."""
        return [self.path / name for name in ARRAY_NAMES] if self.path.is_dir() else [self.path]

    @property
    def public_names(self) -> list[str]:
        """Of its parts, without the folders above its source."""
        if self.remote:
            return [f"{self.remote.dataset}/{self.remote.path}"]
        top = PurePosixPath(last_name(str(self.source.source)))
        return [printable(str(top / path.relative_to(self.root))) for path in self.parts]

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        try:
            yield
        except BadFileError as error:
            raise invalid(f"{self.name} {error}.") from error


class _Found(NamedTuple):
    name: str
    suffix: str
    path: Path
    remote: hub.HubFile | None = None
    root: Path = Path()


class Sources:
    def __init__(
        self,
        data: Data,
        locations: Mapping[str, Path],
        cache: Path,
        pinned: Mapping[str, str],
        encodings: Mapping[str, str],
    ) -> None:
        self.files: list[DataFile] = []
        self.warnings: list[str] = []
        self.revisions: dict[str, str] = {}
        self._cache = cache
        splits: dict[Split, list[Source]] = {"train": data.settings_of(data.train), "eval": data.settings_of(data.eval)}
        for split, entries in splits.items():
            for index, entry in enumerate(entries):
                if isinstance(entry.source, str):
                    is_shared = entry.source in data.train_sources
                    found = self._local_files(entry.source, locations.get(entry.source), split, is_shared)
                    name = entry.source if len(found) > 1 else found[0].name
                else:
                    found, name = self._hub_files(entry.source, pinned), entry.source.dataset
                sheet = f" [{entry.sheet}]" if entry.sheet else ""
                for file in found:
                    shown = printable(file.name + sheet)
                    own = entry.model_copy(update={"encoding": entry.encoding or encodings.get(shown)})
                    self.files.append(DataFile(shown, printable(name + sheet), split, index, own, *file[1:]))

    def identity(self) -> str:
        """A hash of the files' content and their sources' settings.

        A commit stands for a hub file, so a cache hit downloads nothing.
        """
        return text_hash(
            *(
                f"{file.split} {file.index} {file.source.model_dump_json(exclude={'source'})} {file.suffix} "
                f"{file.remote or self._hash(file)}"
                for file in self.files
            )
        )

    def digests(self) -> list[tuple[str, int]]:
        """The SHA-256 and the size of each part of each file, once they are downloaded."""
        parts = [path for file in self.files for path in file.parts]
        found = {path: (sha256(path), path.stat().st_size) for path in set(parts)}
        return [found[path] for path in parts]

    def inputs(self, digests: list[tuple[str, int]]) -> list[DataInput]:
        """For the run's provenance."""
        named = [(file, name) for file in self.files for name in file.public_names]
        return [
            DataInput(
                key=f"data.{file.split}",
                name=name,
                sha256=digest,
                bytes=size,
                file=source if isinstance(source := file.source.source, str) and is_id("file", source) else None,
                commit=file.remote.commit if file.remote else None,
            )
            for (file, name), (digest, size) in zip(named, digests, strict=True)
        ]

    def download(self, max_bytes: float) -> None:
        hub.require_room([file.remote for file in self.files if file.remote], self._cache, max_bytes)
        for file in self.files:
            if file.remote:
                file.path = hub.download(file.remote)

    def _hash(self, file: DataFile) -> str:
        try:
            for path in file.parts:
                path.open("rb").close()
        except OSError as error:
            raise not_found(f"{file.name} cannot be read: {error.strerror}. Check its permissions.") from error
        return " ".join(remembered_file_hash(path, self._cache) for path in file.parts)

    def _local_files(self, source: str, path: Path | None, split: Split, is_trained_on: bool) -> list[_Found]:
        try:
            if path is None or not path.exists():
                raise not_found(f"{source} does not exist. Check the path in data.{split}, or upload the file again.")
            if path.is_dir():
                members = list_folder(path, source, split, self.warnings, is_trained_on=is_trained_on)
                found = [(f"{source.rstrip('/')}/{member}".rstrip("/"), path / member) for member in members]
            elif path.is_file():
                # An upload is known both by its id and by the name that it came with.
                is_upload = source.startswith("file-") and PurePosixPath(source).name != path.name
                found = [(f"{source} ({path.name})" if is_upload else source, path)]
            else:
                raise not_found(f"{source} is neither a file nor a folder. Save the data to a file, and name that.")
        except OSError as error:
            raise not_found(f"{source} cannot be read: {error.strerror}. Check its permissions.") from error
        return [_Found(name, format_suffix(file.name), file, root=path) for name, file in found]

    def _hub_files(self, source: HubDataset, pinned: Mapping[str, str]) -> list[_Found]:
        key = f"{source.dataset}@{source.revision}" if source.revision else source.dataset
        files = hub.list_split(source, self.revisions.get(key) or pinned.get(key), self._cache, self.warnings)
        self.revisions[key] = files[0].commit
        return [_Found(f"{file.dataset}/{file.path}", format_suffix(file.path), Path(), file) for file in files]
