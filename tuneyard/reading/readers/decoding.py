"""From a file's bytes to lines of text: compression, encodings, line ends and the limit on a line."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, TextIO, cast

import webencodings

from ..progress import note_read
from ..records import BadFileError

MAX_ROW_CHARACTERS = 16 << 20
HEAD_CHARACTERS = 1 << 20
"""How much of a file is looked at to tell its format and layout."""

_BLOCK = 1 << 18
# By content, as an upload may have lost its name. fsspec goes by the name, and failed on 3 of 7 files that this reads:
# gzip without `.gz`, and `.gz` unpacked already. xopen read 6, but takes a text that starts with "BZh" for bzip2.
_COMPRESSIONS: dict[re.Pattern[bytes], Callable[..., Any]] = {
    re.compile(rb"\x1f\x8b"): gzip.open,
    re.compile(rb"BZh[1-9]1AY&SY"): bz2.open,
    re.compile(rb"\xfd7zXZ\x00"): lzma.open,
}
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# Half of a surrogate pair stands in for bytes that do not decode. No text holds one, and no row with one is used.
_UNDECODED = "\udcff"
_MARK_UNDECODED = "tuneyard.mark_undecoded"
codecs.register_error(_MARK_UNDECODED, lambda error: (_UNDECODED, cast(UnicodeDecodeError, error).end))


def too_long(line: int) -> BadFileError:
    return BadFileError(f"has a row of more than {MAX_ROW_CHARACTERS:,} characters at line {line}; split it up")


class ProgressFile(io.FileIO):
    on_position: Callable[[int], None] | None = None

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        note_read()
        if self.on_position:
            self.on_position(self.tell())
        return count


@contextmanager
def open_bytes(path: Path, on_position: Callable[[int], None] | None = None) -> Iterator[IO[bytes]]:
    """The file's content, unpacked. `on_position` follows the file itself."""
    file = ProgressFile(path)
    file.on_position = on_position
    with io.BufferedReader(file, _BLOCK) as stream:
        start = stream.peek(10)
        unpack = next((opener for magic, opener in _COMPRESSIONS.items() if magic.match(start)), nullcontext)
        with unpack(stream) as unpacked:
            yield unpacked


@contextmanager
def open_text(
    path: Path, stated: str | None, on_position: Callable[[int], None] | None = None
) -> Iterator[tuple[TextIO, str]]:
    """The text, in which every line end is a newline, and its encoding: the mark's, else `stated`, else UTF-8.

    Where the spec states the encoding, bytes that do not decode break only their rows. Otherwise they are an error of
    the whole file, which is probably in another encoding: skipping rows would then lose all that have an accent.
    """
    with open_bytes(path, on_position) as unpacked:
        stream = io.BufferedReader(cast(io.RawIOBase, unpacked), _BLOCK)
        # A spec has Python's names, of which the web's are only a part.
        codec = codecs.lookup(stated or "utf-8")
        encoding = default = webencodings.Encoding(codec.name, codec)
        if not codec.name.startswith("utf-32"):  # Its mark starts like UTF-16's, for which the web takes it.
            _, encoding = webencodings.decode(stream.peek()[:3], default, _MARK_UNDECODED)
        with io.TextIOWrapper(stream, encoding.codec_info.name, _MARK_UNDECODED if stated else "strict") as text:
            if encoding is not default:
                text.read(1)  # The mark.
            yield text, encoding.name


@contextmanager
def read_errors(path: Path, stated: str | None = None) -> Iterator[None]:
    """Turns the errors of unpacking and decoding into a `BadFileError`."""
    try:
        try:
            yield
        except UnicodeError as error:
            problem = "cannot be decoded, or is cut off; save it as UTF-8, or check data.encoding"
            raise (BadFileError(problem) if stated else _wrong_encoding(path)) from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise BadFileError(f"is damaged or cut off ({error}); copy it again") from error


def _wrong_encoding(path: Path) -> BadFileError:
    """Reads the file again, since a decoder's error has no line."""
    line, undecoded = 1, ""
    with open_text(path, "utf-8") as (text, encoding):
        while not undecoded and (block := text.read(_BLOCK)):
            decoded, undecoded, _ = block.partition(_UNDECODED)
            line += decoded.count("\n")
    return BadFileError(
        f"is not valid {encoding.upper()} in line {line}; save it as UTF-8, or set data.encoding to the one "
        'that it has, such as "cp1252" (Western European), "cp1250" (Central European), "cp1251" or "gbk"'
    )


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(number)
        # Files that were joined keep their byte-order marks.
        yield number, line.lstrip("\ufeff")


def is_binary(path: Path, stated: str | None) -> bool:
    """A stray NUL does not make a file binary, but one control character in twenty does."""
    with open_text(path, stated or "utf-8") as (text, _):
        start = text.read(4096)
    return len(_CONTROLS.findall(start)) > max(2, len(start) / 20)
