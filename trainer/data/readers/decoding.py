"""From a file's bytes to lines of text: compression, encodings, line ends and the limit on a line."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO, cast

from ..records import BadFileError

MAX_ROW_CHARACTERS = 16 << 20
HEAD_CHARACTERS = 1 << 20
"""How much of a file is looked at to tell its format and layout."""

_BLOCK = 1 << 20
_COMPRESSIONS: dict[re.Pattern[bytes], Callable[..., Any]] = {
    re.compile(rb"\x1f\x8b"): gzip.open,
    re.compile(rb"BZh[1-9]1AY&SY"): bz2.open,
    re.compile(rb"\xfd7zXZ\x00"): lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_STRAY_BYTES = re.compile("[\udc80-\udcff]+")


def too_long(line: int) -> BadFileError:
    return BadFileError(f"has a row of more than {MAX_ROW_CHARACTERS:,} characters at line {line}; split it up")


class _WatchedFile(io.FileIO):
    on_position: Callable[[int], None] | None = None

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        if self.on_position:
            self.on_position(self.tell())
        return count


@contextmanager
def open_bytes(path: Path, on_position: Callable[[int], None] | None = None) -> Iterator[IO[bytes]]:
    """The file's content, unpacked. `on_position` follows the file itself."""
    file = _WatchedFile(path)
    file.on_position = on_position
    with io.BufferedReader(file, _BLOCK // 4) as stream:
        start = stream.peek(10)
        unpack = next((opener for magic, opener in _COMPRESSIONS.items() if magic.match(start)), None)
        if unpack is None:
            yield stream
        else:
            with unpack(stream) as unpacked:
                yield unpacked


@contextmanager
def open_text(path: Path, encoding: str, on_position: Callable[[int], None] | None = None) -> Iterator[TextIO]:
    """Every line end reads as a newline. Undecodable bytes become surrogates, so that only their row is broken."""
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    with (
        open_bytes(path, on_position) as stream,
        io.TextIOWrapper(cast(Any, stream), "utf-8-sig" if encoding == "utf-8" else encoding, errors) as text,
    ):
        yield text


@contextmanager
def read_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise BadFileError("cannot be decoded, or is cut off; save it as UTF-8, or check data.encoding") from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise BadFileError(f"is damaged or cut off ({error}); copy it again") from error


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(number)
        # Files that were joined keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
        yield number, line.lstrip("\ufeff").removesuffix("\x1a")


def is_binary(text: str) -> bool:
    """A stray NUL does not make a file binary, but one control character in twenty does."""
    return len(_CONTROLS.findall(text)) > max(2, len(text) / 20)


def choose_encoding(path: Path, start: bytes, stated: str | None, warnings: list[str]) -> str:
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if stated:
        return codecs.lookup(stated).name
    # UTF-16 without a mark shows in the zero half of its ASCII characters.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and min(even, odd) <= max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if is_binary(start.decode("latin-1")):
        return "utf-8"

    decoded, stray, in_runs = _count_non_ascii(path)
    if stray <= 4 * decoded:
        return "utf-8"
    # Western text has its accented letters one or two at a time. Other scripts would be misread as such.
    if in_runs > stray / 3:
        raise BadFileError(
            "is not UTF-8 and does not look like Windows-1252; save it as UTF-8, or set data.encoding, "
            'such as "cp1251", "gbk" or "shift_jis"'
        )
    warnings.append("is not UTF-8 and is read as Windows-1252; if that is wrong, set data.encoding")
    return "cp1252"


def _count_non_ascii(path: Path) -> tuple[int, int, int]:
    """Characters that are valid UTF-8, bytes that are not, and how many of those stand in runs of three or more."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    decoded = stray = in_runs = unbroken = 0
    with open_bytes(path) as stream:
        while block := stream.read(_BLOCK):
            text = decoder.decode(block)
            if not text.isascii():
                runs = [len(run) for run in _STRAY_BYTES.findall(text)]
                decoded += len(text) - len(text.encode("ascii", "ignore")) - sum(runs)
                stray += sum(runs)
                in_runs += sum(run for run in runs if run > 2)
            # A line that is too long should be refused quickly, not after all of it has been unpacked here.
            unbroken = 0 if b"\n" in block or b"\r" in block else unbroken + len(block)
            if unbroken > 4 * MAX_ROW_CHARACTERS:
                break
    return decoded, stray + len(decoder.decode(b"", final=True)), in_runs
