"""Choosing a file's reader. Its content counts for more than its name, which an upload may have lost."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TextIO

from tuneyard.core.spec import Columns

from ..records import BadFileError, Row, RunningText
from ..report import FileReport
from . import arrays, json_rows, plain_text, tables, workbooks
from .arrays import ARRAY_NAMES
from .decoding import HEAD_CHARACTERS, is_binary, open_bytes, open_text, read_errors

FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md", ".raw"), "text"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
}
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".fods", ".numbers")
BINARY_FORMATS = {"parquet": "Parquet", "arrow": "Arrow", "xlsx": "Excel"}
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": (
        "is an old Office file, such as .xls, or one with a password; save it as .xlsx without a password, or as CSV"
    ),
    b"\x93NUMPY": f"is a NumPy array; put token ids in a folder as {' and '.join(ARRAY_NAMES)}, and name the folder",
    b"%PDF-": "is a PDF; extract its text",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard; unpack it, or use gzip",
    b"SQLite format 3\x00": "is an SQLite database; export it as CSV or JSONL",
    b"version https://git-lfs": "is a Git LFS pointer, not the data; run git lfs pull",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "is a pickle, which can run code and is never read; save the data as JSONL or Parquet",
    ),
}


@dataclass(frozen=True)
class ReadOptions:
    format: str | None
    encoding: str | None
    text_unit: plain_text.TextUnit
    running_text: bool
    """Whether a whole text file may come as `RunningText`."""
    is_header: tables.HeaderTest
    sheet: str | None = None
    columns: Columns = field(default_factory=Columns)
    """To say which of them a table lacks."""


def format_suffix(name: str) -> str:
    """The ending that tells the format, as `.csv` in `a.CSV.gz`."""
    path = PurePosixPath(name.lower())
    return (PurePosixPath(path.stem) if path.suffix in (".gz", ".bz2", ".xz") else path).suffix


def columnar_format(start: bytes) -> str | None:
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    return "arrow" if start.startswith((b"ARROW1\x00", b"\xff\xff\xff\xff")) else None


def read_file(
    path: Path, suffix: str, options: ReadOptions, report: FileReport, on_position: Callable[[int], None]
) -> Iterator[Row]:
    """The file's rows. How it was read goes into `report`, and the bytes consumed so far to `on_position`.

    A folder stands for the token arrays in it.
    """
    if path.is_dir():
        report.format, report.unit = "npy", "row"
        yield from arrays.read_rows(path, on_position)
        return
    with read_errors(path, options.encoding):
        with open_bytes(path) as stream:
            start = stream.read(512)
        for magic, problem in _UNSUPPORTED.items():
            if start.startswith(magic):
                raise BadFileError(problem)
        if start[257:262] == b"ustar" and b"\x00" in start:
            raise BadFileError("is a tar archive; unpack it")
        if columnar := columnar_format(start):
            from . import arrow  # The service may lack pyarrow.

            report.format, report.unit = columnar, "row"
            yield from arrow.read_rows(path, columnar, on_position)
            return
        if start.startswith(workbooks.MAGIC):
            report.format, report.unit = "xlsx", "row"
            yield from workbooks.read_rows(path, options.sheet, options.is_header, options.columns, report)
            return

        if is_binary(path, options.encoding):
            raise BadFileError(
                'is not text, Parquet, Arrow or .xlsx; if it is text, set data.encoding, such as "utf-16-le"'
            )
        with open_text(path, options.encoding) as (text, report.encoding):
            head = text.read(HEAD_CHARACTERS).lstrip("\ufeff")
        report.format = options.format or _detect(head, suffix, options, report)
        with open_text(path, options.encoding, on_position) as (text, _):
            yield from _text_rows(path, text, head, options, report)


def _detect(head: str, suffix: str, options: ReadOptions, report: FileReport) -> str:
    named = FORMAT_OF_SUFFIX.get(suffix)
    if json_rows.looks_like_json(head):
        return "json"
    if named == "csv" or tables.looks_like_table(head, options.is_header):
        return "csv"
    if named in BINARY_FORMATS:
        raise BadFileError(
            f"is not the {BINARY_FORMATS[named]} file that its name says; copy it again, or set data.format"
        )
    # Web applications export pages of HTML or XML under these names.
    if suffix in _OTHER_SPREADSHEETS:
        raise BadFileError("is a spreadsheet in a format that is not read; save it as .xlsx or CSV")
    if named is None:
        report.warnings.append("is read as plain text; if it is a table or JSON, set data.format")
    return named or "text"


def _text_rows(path: Path, text: TextIO, head: str, options: ReadOptions, report: FileReport) -> Iterator[Row]:
    if report.format == "json":
        return json_rows.read_rows(text, head, report)
    if report.format == "csv":
        return tables.read_rows(text, head, options.is_header, options.columns, report)
    if options.text_unit == "file" and options.running_text:
        return iter([Row(1, RunningText(_pieces(path, text, options)), 0)] if head.strip() else [])
    return plain_text.read_rows(text, options.text_unit)


def _pieces(path: Path, text: TextIO, options: ReadOptions) -> Iterator[str]:
    # They are read after their row is yielded, so their errors do not pass through `read_file`.
    with read_errors(path, options.encoding):
        yield from plain_text.read_pieces(text)
