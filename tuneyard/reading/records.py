"""What a row is on its way from a file to an example, and the ways in which it can fall out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

IGNORE_INDEX = -100
# Reasons that the report treats apart.
IGNORED_COLUMN, UNREAD_KEY, ZERO_WEIGHT = "ignored_column", "unread_key", "zero_weight"
WRONG_KIND = "wrong_kind"  # Of data for the loss.

Ids = NDArray[np.int32]
Message = dict[str, Any]


class Note(NamedTuple):
    """Something to report about a row: a stable code, and a sentence for people."""

    reason: str
    message: str


class UnusableRowError(Exception):
    """A sound row that holds nothing to train on. It is dropped and reported."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.note = Note(reason, message)


class BrokenRowError(UnusableRowError):
    """A row that cannot be understood. It stops the job unless the spec allows skipping it."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid", message)


class BadFileError(Exception):
    """A file that cannot be read any further. The caller adds the name that the user knows it by."""


class Row(NamedTuple):
    line: int
    value: Any
    """Parsed data, a record, or the `BrokenRowError` that parsing gave."""
    size: int
    """About how many characters it holds."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained: list[bool]
    """Per message: whether it is an assistant turn to learn from."""
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template."""


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class RunningText:
    """A document that may not fit in memory. Its pieces must be read before the next row is."""

    pieces: Iterator[str]


@dataclass(frozen=True)
class Tokens:
    input_ids: Ids
    labels: Ids


@dataclass(frozen=True)
class Pair:
    """Two chats in which only the answers that differ are trained, or two texts that begin alike."""

    chosen: Chat | Text
    rejected: Chat | Text


@dataclass(frozen=True)
class Labelled:
    chat: Chat
    is_desirable: bool


Record = Chat | Text | RunningText | Tokens | Pair | Labelled


def excerpt(value: object, limit: int = 60) -> str:
    """A user's value, short and escaped, for a message."""
    shown = repr(value[: limit + 1] if isinstance(value, str) else value)
    return shown if len(shown) <= limit else f"{shown[:limit]}..."


def require_unicode(text: str) -> str:
    """Undecodable bytes and halves of JSON escapes both arrive as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BrokenRowError(
            "holds bytes or escapes that are not valid Unicode; save the file as UTF-8, or set data.encoding"
        ) from None
    return text
