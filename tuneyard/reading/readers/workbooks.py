"""A sheet of an .xlsx file, with each cell as the text that it shows."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from tuneyard.core.spec import Columns

from ..records import BadFileError, BrokenRowError, Row, excerpt
from ..report import FileReport, counted
from .cell_formats import UnknownFormatError, shown
from .decoding import ProgressFile
from .tables import MAX_TITLE_LINES, HeaderTest, NoHeaderError, by_name

MAGIC = b"PK\x03\x04"
# Its texts are all in memory at once.
MAX_UNPACKED_BYTES = 1 << 30
_LAST_ROW = 1 << 20

Cell = str | BrokenRowError


def read_rows(
    path: Path, wanted: str | None, is_header: HeaderTest, columns: Columns, report: FileReport
) -> Iterator[Row]:
    with (
        _damage_errors(),
        io.BufferedReader(ProgressFile(path)) as first,
        io.BufferedReader(ProgressFile(path)) as second,
    ):
        _require_workbook(first)
        yield from _rows(_load(first, results=True), _load(second, results=False), wanted, is_header, columns, report)


def part_sizes(path: Path) -> Iterator[tuple[int, int]]:
    """About how many rows and bytes each part of its XML holds. Parsing it would take a hundred times as long."""
    with _damage_errors(), path.open("rb") as file:
        _require_workbook(file)
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".xml"):
                    with archive.open(member) as stream:
                        while block := stream.read(1 << 20):
                            yield block.count(b"</row>"), len(block)


@contextmanager
def _damage_errors() -> Iterator[None]:
    try:
        yield
    except (BadFileError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise.
        raise BadFileError(f"is damaged ({excerpt(str(error), 100)}); save it again, as .xlsx or CSV") from error


def _require_workbook(file: IO[bytes]) -> None:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    if not any(re.fullmatch(r"xl/workbook\d*\.xml", member.filename) for member in members):
        raise BadFileError("is a zip archive, or a document other than .xlsx; unpack it, or save it as .xlsx or CSV")
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise BadFileError(f"unpacks to more than {MAX_UNPACKED_BYTES >> 20:,} MiB; save it as CSV")


def _load(file: IO[bytes], *, results: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Of features that it would lose on saving.
        return openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)


def _rows(
    results: Any, formulas: Any, wanted: str | None, is_header: HeaderTest, columns: Columns, report: FileReport
) -> Iterator[Row]:
    def lines(title: str) -> Iterator[list[Cell]]:
        sheets = results[title], formulas[title]
        for sheet in sheets:
            sheet.reset_dimensions()  # Many programs state them wrongly.
        rows = islice(zip(*(sheet.iter_rows() for sheet in sheets), strict=True), _LAST_ROW)
        return (list(map(_text, *both)) for both in rows)

    titles = [sheet.title for sheet in results.worksheets if sheet.sheet_state == "visible" or sheet.title == wanted]
    listed = ", ".join(map(excerpt, titles[:10]))
    if wanted is not None and wanted not in titles:
        raise BadFileError(f"has no sheet {excerpt(wanted)}; its sheets are {listed}")
    heads = {title: list(islice(lines(title), MAX_TITLE_LINES)) for title in ([wanted] if wanted else titles)}
    headers = {title: at for title, head in heads.items() if (at := _header_row(head, is_header)) is not None}
    if not headers:
        start = next((line for head in heads.values() for line in head if any(line)), None)
        if start is None:
            return
        filled = [_names(line) for head in heads.values() for line in head if any(line)]
        titles_last = sorted(filled, key=lambda names: sum(map(bool, names)) < 2)
        raise NoHeaderError([cell for cell in start if cell], titles_last, columns)
    if len(headers) > 1:
        raise BadFileError(
            f"has data in the sheets {', '.join(map(excerpt, headers))}; list it once for each that you want, as in "
            '{"source": ..., "sheet": ...}'
        )
    [(title, at)] = headers.items()
    if others := [excerpt(each) for each, head in heads.items() if each != title and any(map(any, head))]:
        report.warnings.append(f"is read from its sheet {excerpt(title)}, and not from {', '.join(others[:10])}")
    if above := sum(map(any, heads[title][:at])):
        report.warnings.append(f"has its header in row {at + 1}; {counted(above, 'row')} above it not used")
    names = _names(heads[title][at])
    for number, cells in enumerate(islice(lines(title), at + 1, None), at + 2):
        if not any(str(cell).strip() for cell in cells):
            continue
        if any(str(cell).strip() for cell in cells[len(names) :]):
            yield Row(number, BrokenRowError("has a cell to the right of the header; name its column, or clear it"), 0)
        else:
            yield Row(number, by_name(names, cells + [""] * len(names)), sum(len(str(cell)) for cell in cells))


def _names(cells: list[Cell]) -> list[str]:
    return [cell if isinstance(cell, str) else "" for cell in cells]


def _header_row(head: list[list[Cell]], is_header: HeaderTest) -> int | None:
    """A title can be a single word that is also a column's name."""
    found = [at for at, cells in enumerate(head) if is_header(_names(cells))]
    wider = (at for at in found if at <= found[0] + 3 and sum(map(bool, head[at])) > 1)
    return next(wider, next(iter(found), None))


def _text(cell: Any, written: Any) -> Cell:
    """A cell that shows no usable text breaks its row only if its column is used."""
    value = cell.value
    if value is None:
        # A formula that gives empty text is saved with the type "str".
        is_pending = written.data_type == "f" and cell.data_type != "str"
        advice = "open the file in a spreadsheet program and save it"
        return BrokenRowError(f"is a formula that was never calculated; {advice}") if is_pending else ""
    if cell.data_type == "e":
        return BrokenRowError(f"is the error {value}; fix the cell")
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    try:
        return shown(value, cell.number_format or "General")
    except UnknownFormatError:
        return BrokenRowError(f"has the number format {excerpt(cell.number_format)}, which is not read; save it as CSV")
