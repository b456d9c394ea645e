"""Blobs as the files of a folder."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from ..files import remove_folder, replacing, require_room, sync, write_atomically
from .blobs import Blobs, OpenFile, Readable, plain

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

# Surrounds each use of the folder, and raises if that is not the folder it should be.
Guard = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class FolderBlobs(Blobs):
    root: Path
    guard: Guard = nullcontext

    def below(self, name: str) -> "FolderBlobs":
        return FolderBlobs(self.root / plain(name), self.guard)

    def read(self, name: str) -> bytes | None:
        with self.guard(), suppress(*_ABSENT):
            return (self.root / plain(name)).read_bytes()
        return None

    def open(self, name: str) -> OpenFile | None:
        found = None
        with ExitStack() as unless_returned:
            with self.guard(), suppress(*_ABSENT):
                content = unless_returned.enter_context((self.root / plain(name)).open("rb"))
                status = os.fstat(content.fileno())
                found = OpenFile(content, f"{status.st_ino:x}-{status.st_mtime_ns:x}")
            unless_returned.pop_all()
        return found

    def write(self, name: str, content: bytes | str) -> None:
        with self.guard():
            write_atomically(self._place_for(name), content)

    def write_stream(self, name: str, content: Readable) -> None:
        with self.guard(), replacing(self._place_for(name)) as file:
            while chunk := content.read(1 << 20):
                file.write(chunk)

    def _place_for(self, name: str) -> Path:
        path = self.root / plain(name)
        _make_folder(path.parent)
        return path

    def link(self, source: str, name: str, size: int) -> bool:
        """Give a blob a second name. False if it is gone or has another size, or the file system allows no link."""
        with self.guard():
            path = self._place_for(name)
            try:
                path.hardlink_to(self.root / plain(source))
            except OSError:
                return False
            sync(path.parent)
            return path.stat().st_size == size

    def names(self, start: str = "") -> list[str]:
        with self.guard(), suppress(*_ABSENT):
            found = os.listdir(self.root)  # noqa: PTH208
            return sorted(name for name in found if name.startswith(start) and not name.startswith("."))
        return []

    def delete(self, *names: str) -> None:
        for path in (self.root / plain(name) for name in names):
            with self.guard(), suppress(*_ABSENT):
                path.unlink()
                sync(path.parent)

    def clear(self) -> None:
        with self.guard():
            remove_folder(self.root)

    def require_writable(self) -> None:
        with self.guard():
            require_room(self.root)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)
