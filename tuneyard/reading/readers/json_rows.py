"""JSON Lines, arrays, and objects that span lines. None of them is ever in memory whole."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ..records import BadFileError, BrokenRowError, Row, Text, excerpt
from ..report import FileReport
from ..values import JSON_DECODER, TOO_DEEP, is_message, is_too_deep, parse_json, syntax_problem
from .decoding import MAX_ROW_CHARACTERS, numbered_lines, too_long

_START = re.compile(r'\s*(?:\[\s*)*\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
# An export's envelope, such as {"version": 2, "data": [{...}]}, up to the opening of its list.
_ENVELOPE = re.compile(
    r'\s*\{\s*(?:"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,\s*)*"(?:data|rows|records|items|examples|train)"\s*:\s*(?=\[\s*\{)'
)
_SPACE = re.compile(r"[\s\ufeff]*")
_BLOCK = 1 << 18


def looks_like_json(head: str) -> bool:
    return _START.match(head) is not None or _is_continued_prompt(_parsed(head.lstrip().partition("\n")[0]))


def read_rows(text: TextIO, head: str, report: FileReport) -> Iterator[Row]:
    lines = [line for line in head.split("\n", 200)[:200] if line.strip()]
    envelope = _ENVELOPE.match(head)
    # The key of an envelope can also be a key of each row, or hold one row's messages.
    if envelope and (_opens_chat(head[envelope.end() :]) or (len(lines) > 1 and _parsed(lines[0]))):
        envelope = None
    if not envelope and _is_one_per_line(lines):
        report.format = "jsonl"
        return _lines(text)
    scanner = _Scanner(text)
    rows = scanner.enveloped(envelope.end()) if envelope else scanner.values()
    # Where rows share a line, only their number tells them apart.
    if any(_holds_two_rows(line) for line in lines[:2]) or len(lines) == 1:
        report.unit = "row"
        return (row._replace(line=number) for number, row in enumerate(rows, 1))
    return rows


def _parsed(line: str) -> Any:
    try:
        return parse_json(_bare(line))
    except BrokenRowError:
        return None


def _bare(line: str) -> str:
    return line.strip().removesuffix(",")


def _opens_chat(text: str) -> bool:
    """Whether the text starts with a list of messages, which is one row and not many."""
    try:
        return is_message(JSON_DECODER.raw_decode(text.lstrip()[1:].lstrip())[0])
    except (ValueError, RecursionError):
        return False


def _is_continued_prompt(value: Any) -> bool:
    """Whether a line is `[[prompt, continuation]]`, as BitDistiller saves what its teacher wrote."""
    match value:
        case [[str(), str()]]:
            return True
    return False


def _holds_two_rows(line: str) -> bool:
    try:
        end = JSON_DECODER.raw_decode(line, line.index("{"))[1]
    except (ValueError, RecursionError):
        return False
    return "{" in line[end:]


def _is_one_per_line(lines: list[str]) -> bool:
    if not lines:
        return True
    first = lines[0].strip()
    if first.startswith("["):
        return _is_continued_prompt(_parsed(first)) or (_opens_chat(first) and _parsed(first) is not None)
    if not first.startswith("{") or _parsed(first) is not None:
        return True
    # The first line is broken, or longer than what was read of it, or the start of an indented object.
    if len(lines) == 1:
        return not re.search(r"\}\s*\{", first)
    return lines[1].startswith("{") or any(line.startswith("{") and _parsed(line) for line in lines[2:5])


def _lines(text: TextIO) -> Iterator[Row]:
    for number, line in numbered_lines(text):
        if line.strip():
            try:
                value = parse_json(_bare(line))
            except BrokenRowError as error:
                value = error
            yield Row(number, Text("".join(value[0])) if _is_continued_prompt(value) else value, len(line))


class _Scanner:
    """Gives `json` one value at a time. After a syntax error there is no telling where the next row starts.

    ijson 3.6 is five times as fast, but has no line for a row or an error, fails on NaN and on raw tabs, and changes
    values: 0.0000001 becomes 1E-7, and half of a surrogate pair a question mark.
    """

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._position = 0
        self._line = 1

    def values(self) -> Iterator[Row]:
        while character := self._peek():
            if character == "[" and not _opens_chat(self._buffer[self._position : self._position + _BLOCK]):
                yield from self._array()
            else:
                yield self._value()
            if self._peek() == ",":
                self._advance(self._position + 1)

    def enveloped(self, start: int) -> Iterator[Row]:
        self._read(start + 1)
        self._advance(start)
        yield from self._array()
        self._read(MAX_ROW_CHARACTERS)
        rest = _parsed('{"": 0' + self._buffer[self._position :])
        if not isinstance(rest, dict):
            raise self._invalid("the object around the rows does not end properly", self._position)
        for key, value in rest.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                raise BadFileError(f"holds a second list of rows, {excerpt(key)}; save each list as a file of its own")

    def _array(self) -> Iterator[Row]:
        self._advance(self._position + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._advance(self._position + 1)
            elif self._peek() != "]":
                raise self._invalid("a comma or the closing bracket is missing", self._position)
        self._advance(self._position + 1)

    def _value(self) -> Row:
        while True:
            try:
                value, end = JSON_DECODER.raw_decode(self._buffer, self._position)
                # A number at the very end of the buffer may go on.
                if end < len(self._buffer) - 2 or not self._read_more():
                    break
            except RecursionError:
                raise BadFileError(f"has a row at line {self._line} that {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not cut_off or not self._read_more():
                    raise self._invalid(error.msg, error.pos) from None
            except ValueError:
                raise self._invalid("a number has thousands of digits", self._position) from None
        source = self._buffer[self._position : end]
        if len(source) > MAX_ROW_CHARACTERS:
            raise too_long(self._line)
        row = Row(self._line, BrokenRowError(TOO_DEEP) if is_too_deep(value, source) else value, len(source))
        self._advance(end)
        return row

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space is not None
            self._advance(space.end())
            if self._position < len(self._buffer) or not self._read(_BLOCK):
                return self._buffer[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is held of the row, so that decoding a long one again and again stays linear."""
        held = len(self._buffer) - self._position
        if held > MAX_ROW_CHARACTERS + 2:
            raise too_long(self._line)
        return self._read(max(held, _BLOCK))

    def _read(self, count: int) -> bool:
        block = self._text.read(count)
        if block:
            self._buffer, self._position = self._buffer[self._position :] + block, 0
        return bool(block)

    def _invalid(self, problem: str, position: int) -> BadFileError:
        line = self._line + self._buffer.count("\n", self._position, position)
        return BadFileError(
            f"is not valid JSON in line {line}, {syntax_problem(self._buffer, position, problem)}; fix it there"
        )
