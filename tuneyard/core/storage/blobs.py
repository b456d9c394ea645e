"""Named blobs: all that Tuneyard asks of a folder or a bucket."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class OpenFile(NamedTuple):
    """Seekable. Two with the same `version` have the same content, as far as the shorter reaches."""

    content: BinaryIO
    version: str


def is_plain_name(name: str) -> bool:
    """Whether a name stays below its root, and names nothing hidden."""
    return all(part and not part.startswith(".") and "\0" not in part for part in name.split("/"))


def plain(name: str) -> str:
    if not is_plain_name(name):
        raise ValueError(f"{name[:200]!r} cannot name anything in storage")
    return name


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For many requests, each of which is mostly waiting. A failure cancels those that have not begun."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(work, items))


class Blobs(ABC):
    """A blob appears whole or not at all, and is durable once written. Every failure is an `OSError`."""

    @abstractmethod
    def below(self, name: str) -> "Blobs":
        """Those whose names start with `name/`, by the rest of their names."""

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def open(self, name: str) -> OpenFile | None:
        """For reading in constant memory."""

    @abstractmethod
    def write(self, name: str, content: bytes | str) -> None: ...

    @abstractmethod
    def write_stream(self, name: str, content: Readable) -> None:
        """In constant memory."""

    @abstractmethod
    def names(self, start: str = "") -> list[str]:
        """The first parts of all names that begin with `start`, sorted."""

    @abstractmethod
    def delete(self, *names: str) -> None:
        """It is no error if they are gone already."""

    @abstractmethod
    def clear(self) -> None:
        """Delete them all."""

    @abstractmethod
    def require_writable(self) -> None: ...

    def try_writing(self) -> None:
        """A quota, or a server's refusal, shows in nothing less."""
        self.write(name := f"probe-{secrets.token_hex(8)}", bytes(4096))
        self.delete(name)
