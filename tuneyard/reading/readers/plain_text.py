"""Plain text, divided into documents."""

from collections.abc import Iterator
from typing import Literal, TextIO

from ..records import BadFileError, Row, Text
from .decoding import MAX_ROW_CHARACTERS, numbered_lines

TextUnit = Literal["paragraph", "line", "file", "raw_line"]
"""`raw_line` is the perplexity protocol's row: a blank line is an empty row, and the others keep their newline."""


def read_rows(text: TextIO, unit: TextUnit) -> Iterator[Row]:
    held: list[str] = []
    first = size = 0
    for number, line in numbered_lines(text):
        blank = not line.strip()
        if unit == "raw_line":
            yield Row(number, Text("" if blank else line.removesuffix("\n") + "\n"), len(line))
            continue
        if not blank or (held and unit == "file"):
            first, size = first or number, size + len(line)
            held.append(line)
        if size > MAX_ROW_CHARACTERS:
            raise BadFileError(
                f"has a document of more than {MAX_ROW_CHARACTERS:,} characters from line {first}; set "
                'data.text_mode to "blocks", or data.split_text_by to "line"'
            )
        if held and (unit == "line" or (blank and unit == "paragraph")):
            yield Row(first, Text("".join(held).rstrip("\n")), size)
            held, first, size = [], 0, 0
    if held:
        yield Row(first, Text("".join(held).rstrip("\n")), size)


def read_pieces(text: TextIO) -> Iterator[str]:
    """All of the text but the newlines at its ends, in pieces of bounded size, however long its lines are."""
    line, newlines = 1, None
    while piece := text.read(1 << 16) + text.readline(1 << 16):
        try:
            piece.encode()
        except UnicodeEncodeError as error:
            line += piece.count("\n", 0, error.start)
            raise BadFileError(f"is not valid Unicode at line {line}; save it as UTF-8, or set data.encoding") from None
        line += piece.count("\n")
        piece = piece.lstrip("\n") if newlines is None else "\n" * newlines + piece
        if body := piece.rstrip("\n"):
            yield body
        if body or newlines is not None:
            newlines = len(piece) - len(body)
