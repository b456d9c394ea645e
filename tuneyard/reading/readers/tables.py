"""CSV and its relatives. Every cell stays the text that it is."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

from tuneyard.core.spec import Columns

from ..records import BadFileError, BrokenRowError, Row, excerpt
from ..report import FileReport, counted
from ..rows.columns import ColumnMap
from ..values import ConflictingKeys
from .decoding import HEAD_CHARACTERS, MAX_ROW_CHARACTERS, numbered_lines, too_long

HeaderTest = Callable[[Iterable[str]], bool]

_DELIMITERS = (",", "\t", ";", "|")
MAX_TITLE_LINES = 20
_MOST_LISTED = 30
_REPEATED_HEADER = "repeats its header, which is skipped"


class _Layout(NamedTuple):
    line: int
    """The header's."""
    delimiter: str
    names: list[str]
    padded: bool
    """Whether a space follows each delimiter."""


def looks_like_table(head: str, is_header: HeaderTest) -> bool:
    """Prose can start with a word such as "Text", so the rows below must have the header's width too."""
    layout = _find_header(head, is_header)
    if layout is None or len(layout.names) < 2 or any(len(name.split()) > 3 for name in layout.names):
        return False
    return _fits_rows(layout, head.split("\n"))


def _fits_rows(layout: _Layout, lines: list[str]) -> bool:
    rows = islice(filter(None, csv.reader(islice(lines, layout.line, None), delimiter=layout.delimiter)), 5)
    try:
        widths = [len(row) for row in rows]
    except csv.Error:
        return False
    return widths.count(len(layout.names)) > len(widths) / 2


def _layouts(head: str) -> Iterator[_Layout]:
    for number, whole in enumerate(head.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES], 1):
        line = whole[: 1 << 16]
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            yield _Layout(number, delimiter, names, padded=line.count(f"{delimiter} ") == line.count(delimiter) > 0)


def _find_header(head: str, is_header: HeaderTest) -> _Layout | None:
    """The delimiter is the one that gives usable column names.

    Sniffers find no header line, and guess from the cells: `csv.Sniffer` took apostrophes for quotes and dropped them,
    and clevercsv 0.8 split a single column at its semicolons. On 230 kB they took 0.6 s and 0.3 s, and this 1 ms.
    """
    found = [layout for layout in _layouts(head) if is_header(layout.names)]
    if not found:
        return None
    first = max((layout for layout in found if layout.line == found[0].line), key=lambda layout: len(layout.names))
    # A title can be a single word that is also a column's name.
    wider = [layout for layout in found if layout.line <= first.line + 3 and sum(map(bool, layout.names)) > 1]
    if sum(map(bool, first.names)) == 1 and wider and all(len(name.split()) <= 2 for name in wider[0].names):
        return wider[0]
    return first


def _possible_headers(head: str) -> list[list[str]]:
    """Where no name is known, the likeliest is the first line of several cells that is as wide as the rows below."""
    lines = head.split("\n")

    def rank(layout: _Layout) -> tuple[bool, int, int]:
        named = sum(map(bool, layout.names))
        return named < 2 or not _fits_rows(layout, lines), layout.line, -named

    layouts = (each for each in _layouts(head) if re.match(r"(?!sep=|```).*\w", lines[each.line - 1]))
    return [layout.names for layout in sorted(layouts, key=rank)]


class NoHeaderError(BadFileError):
    def __init__(self, start: object, possible: list[list[str]], columns: Columns) -> None:
        """`possible` has the cells of each line that might be the header, the likeliest first."""
        missing = ColumnMap(columns).missing
        self.header = min(possible, key=lambda cells: len(missing(cells)), default=[])
        problem = (
            "has no header that names messages, a prompt and a response, text or input_ids; it starts with "
            f"{excerpt(start, 120)}. Add a header, or name its columns in data.columns"
        )
        if self.header and (lacking := missing(self.header)):
            (part, name), known = lacking[0], [excerpt(cell, 30) for cell in self.header if cell]
            listed = ", ".join(known[:_MOST_LISTED]) + ", ..." * (len(known) > _MOST_LISTED)
            problem = f"has no column {excerpt(name)}, which data.columns.{part} names; its columns are {listed}"
        super().__init__(problem)


def read_rows(text: TextIO, head: str, is_header: HeaderTest, columns: Columns, report: FileReport) -> Iterator[Row]:
    if not head.strip():
        return
    layout = _find_header(head, is_header)
    if layout is None:
        first = next(line for line in head.split("\n") if line.strip() and not line.startswith("sep="))
        raise NoHeaderError(first, _possible_headers(head), columns)
    above = [line for line in head.split("\n", layout.line)[: layout.line - 1] if re.search(r"\w", line)]
    if titles := [line for line in above if not line.startswith("sep=")]:
        report.warnings.append(
            f"has its header on line {layout.line}; {counted(len(titles), 'line')} above it not used"
        )

    # The limit is global to the module, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    header = [name.strip().lower() for name in layout.names]
    for line, cells, size in _records(islice(numbered_lines(text), layout.line, None), layout, head):
        if isinstance(cells, BrokenRowError):
            yield Row(line, cells, size)
        elif len(cells) > 1 and [cell.strip().lower() for cell in cells] == header:
            if _REPEATED_HEADER not in report.warnings:
                report.warnings.append(_REPEATED_HEADER)
        # A table copied from a chat or a page ends with the fence that its title line opened.
        elif any(cell.strip() for cell in cells) and not (cells == ["```"] and head.startswith("```")):
            yield Row(line, _named(cells, layout), size)


def _is_unquoted(head: str, layout: _Layout) -> bool:
    """Many tab-separated files know no quoting: a quotation mark at the start of a cell is part of the text."""
    if layout.delimiter != "\t":
        return False
    body = head.split("\n", layout.line)[-1]
    lines = body.split("\n")
    if len(head) >= HEAD_CHARACTERS - 1:
        lines.pop()
    if len(layout.names) < 2 or any(line.count("\t") != len(layout.names) - 1 for line in lines if line.strip()):
        return False
    try:
        list(csv.reader(lines, delimiter="\t", strict=True, skipinitialspace=layout.padded))
    except csv.Error:
        return True
    return False


def _records(
    lines: Iterator[tuple[int, str]], layout: _Layout, head: str
) -> Iterator[tuple[int, list[str] | BrokenRowError, int]]:
    first = last = size = 0

    def feed() -> Iterator[str]:
        nonlocal first, last, size
        for last, line in lines:
            first, size = first or last, size + len(line)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(first)
            yield line

    reader = csv.reader(
        feed(),
        delimiter=layout.delimiter,
        skipinitialspace=layout.padded,
        quoting=csv.QUOTE_NONE if _is_unquoted(head, layout) else csv.QUOTE_MINIMAL,
        strict=True,
    )
    while True:
        cells: list[str] | BrokenRowError
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            problem = "has a quotation mark that is not closed or not doubled"
            advice = 'put the whole cell in quotes, and write each " inside it as ""'
            # Skipping it would also skip the rows that the open quote has swallowed.
            if last > first:
                raise BadFileError(f"{problem}, from line {first} to line {last}; {advice}") from None
            cells = BrokenRowError(f"{problem}; {advice}")
        yield first, cells, size
        first = size = 0


def _named(cells: list[str], layout: _Layout) -> dict[str, Any] | BrokenRowError:
    width = max(index for index, name in enumerate(layout.names, 1) if name.strip())
    if len(cells) < width or any(cell.strip() for cell in cells[len(layout.names) :]):
        advice = f"put cells that hold {layout.delimiter!r} or a line break in quotes"
        return BrokenRowError(f"has {counted(len(cells), 'cell')} where the header has {width}; {advice}")
    return by_name(layout.names, cells)


def by_name(names: Iterable[str], cells: Iterable[Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        if name in row and name.strip() and row[name] != cell:
            row = ConflictingKeys(row)
            row.key = name
        row[name] = cell
    return row
