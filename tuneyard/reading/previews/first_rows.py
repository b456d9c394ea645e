"""A file's first rows, through the readers and the shapes that a job uses."""

import json
from dataclasses import replace
from itertools import dropwhile, islice
from os.path import commonprefix
from typing import Any

from tuneyard.core.spec.graders import columns_read

from ..readers.formats import BINARY_FORMATS, ReadOptions, format_suffix, read_file
from ..readers.tables import NoHeaderError
from ..records import (
    IGNORED_COLUMN,
    UNREAD_KEY,
    WRONG_KIND,
    BadFileError,
    Chat,
    Labelled,
    Message,
    Note,
    Pair,
    Record,
    Row,
    RunningText,
    Text,
    UnusableRowError,
    require_unicode,
)
from ..report import FileReport, Unit
from ..rows.columns import ColumnMap
from ..rows.preferences import LabelledShapes, PairShapes, identical, no_shared_start
from ..rows.shapes import Shapes
from .messages import ExamplePart, FilePreview, MissingColumn, PreviewOptions, PreviewRequest, PreviewRow

_ROWS_SHOWN = 3
# Rows of JSON need not all have the same keys.
_ROWS_READ = 25
_MOST_COLUMNS = 200
_MOST_MESSAGES = 12
_LONGEST_TEXT = 600
# Only the model says which token ids are too large.
_ANY_VOCABULARY = 2**31 - 1
_SHAPES = {None: Shapes, "pairs": PairShapes, "labels": LabelledShapes}


class CutShortError(Exception):
    """The rows are not all in the part of the file that is at hand."""


def preview(request: PreviewRequest) -> FilePreview:
    responses = request.options.responses
    shown = _preview(request, needs_response=responses in ("required", "optional"))
    if responses == "optional" and not shown.missing and not any(row.example for row in shown.rows):
        return _preview(request, needs_response=False)
    return shown


def _preview(request: PreviewRequest, *, needs_response: bool) -> FilePreview:
    given = request.options
    graded = columns_read({each.label: each for each in given.graders})
    kind = _SHAPES[given.feedback]
    shapes = kind(given.columns, _ANY_VOCABULARY, system=given.system, needs_response=needs_response, graded=graded)
    blocks = given.text_mode == "blocks"
    unit = given.split_text_by or ("file" if blocks else "paragraph")
    options = ReadOptions(given.format, given.encoding, unit, blocks, shapes.is_header, given.sheet, given.columns)
    rows, report, error = _read(request, options)
    if isinstance(error, NoHeaderError):
        # Its columns are still worth offering.
        header = error.header
        rows, report, _ = _read(request, replace(options, is_header=lambda cells: list(cells) == header))
        names = header
    else:
        names = [str(name) for row in rows if isinstance(row.value, dict) for name in row.value]
    names = [name for name in dict.fromkeys(names) if name.strip()]
    columns = names[:_MOST_COLUMNS]
    shown = [_shown(row, columns, shapes, given) for row in rows[:_ROWS_SHOWN]]
    # A mapping can be meant for another source, and then this one's rows are read without it.
    is_troubled = error or any(row.problem or row.notes for row in shown)
    missing = ColumnMap(given.columns).missing(names) if names and is_troubled else []
    refusal = _refusal(rows, report.unit, shapes, given)
    return FilePreview(
        error=refusal or (_text(str(error)) if error else None if rows else "has no rows"),
        warnings=list(map(_text, report.warnings)),
        columns=list(map(_text, columns)),
        missing=[MissingColumn(part=part, column=_text(column)) for part, column in missing[:_MOST_COLUMNS]],
        needs_mapping=bool(names) and not refusal and not shapes.is_header(names),
        unit=report.unit,
        rows=shown,
    )


def _read(request: PreviewRequest, options: ReadOptions) -> tuple[list[Row], FileReport, BadFileError | None]:
    path, size = request.path, request.path.stat().st_size

    def on_position(position: int) -> None:
        if position >= size and not request.is_whole and len(rows) < _ROWS_SHOWN:
            raise CutShortError

    rows: list[Row] = []
    report = FileReport(source="", format="")
    try:
        for row in islice(read_file(path, format_suffix(path.name), options, report, on_position), _ROWS_READ):
            if isinstance(row.value, RunningText):
                row = row._replace(value=Text(next(row.value.pieces, "")))
            rows.append(row)
    except BadFileError as error:
        if request.is_whole:
            return rows, report, error
        if len(rows) < _ROWS_SHOWN:
            if report.format in BINARY_FORMATS or isinstance(error.__cause__, EOFError):
                raise CutShortError from error
            return rows, report, error
    return rows, report, None


def _refusal(rows: list[Row], unit: Unit, shapes: Shapes, options: PreviewOptions) -> str | None:
    """One row stops a job if it is meant for another loss, or has a key that could change what is learned."""
    for row in rows:
        try:
            shapes.read(row.value, [], prefer_text=options.text_mode == "blocks")
        except UnusableRowError as error:
            if error.note.reason in (WRONG_KIND, UNREAD_KEY):
                return _text(f"{unit} {row.line}: {error.note.message}")
    return None


def _shown(row: Row, columns: list[str], shapes: Shapes, options: PreviewOptions) -> PreviewRow:
    members = row.value if isinstance(row.value, dict) else {}
    shown = PreviewRow(line=row.line, cells=[_text(members.get(name)) for name in columns])
    notes: list[Note] = []
    try:
        record = shapes.read(row.value, notes, prefer_text=options.text_mode == "blocks")
        if options.responses == "expected" and isinstance(whole := shapes.read_with_any_response(row.value), Chat):
            parts = _answered(whole, "expected", len(whole.messages) - 1)
        else:
            parts = _parts(record)
        shown.example = [ExamplePart(role=_text(role), content=_text(require_unicode(text))) for role, text in parts]
    except UnusableRowError as error:
        shown.problem = _text(error.note.message)
    shown.notes = [_text(note.message) for note in notes if note.reason != IGNORED_COLUMN][:_MOST_COLUMNS]
    shown.ignored_columns = [_text(note.message) for note in notes if note.reason == IGNORED_COLUMN][:_MOST_COLUMNS]
    return shown


def _parts(record: Record) -> list[tuple[str, str]]:
    if isinstance(record, Chat):
        return [(message["role"], _said(message)) for message in record.messages[:_MOST_MESSAGES]]
    if isinstance(record, Labelled):
        return _answered(record.chat, "desirable" if record.is_desirable else "undesirable")
    if isinstance(record, Pair):
        return _of_pair(record.chosen, record.rejected)
    if isinstance(record, Text):
        return [("text", record.text)]
    assert not isinstance(record, RunningText), "its first piece stands for it"
    return [("input_ids", str(record.input_ids[:_LONGEST_TEXT].tolist()))]


def _of_pair(chosen: Chat | Text, rejected: Chat | Text) -> list[tuple[str, str]]:
    """What the two share, once, and then each one's own part."""
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        own = dropwhile(lambda part: part[0] != "rejected", _answered(rejected, "rejected"))
        return [*_answered(chosen, "chosen"), *own]
    assert isinstance(chosen, Text)
    assert isinstance(rejected, Text)
    if chosen.text == rejected.text:
        identical()
    if not (shared := commonprefix([chosen.text, rejected.text])):  # noqa: RUF071 They are not paths.
        no_shared_start()
    fork = shared.rfind(" ") + 1 or len(shared)
    return [("text", shared[:fork]), ("chosen", chosen.text[fork:]), ("rejected", rejected.text[fork:])]


def _answered(chat: Chat, name: str, start: int = 0) -> list[tuple[str, str]]:
    """The trained messages from `start` on go by that name. A long chat loses its beginning."""
    return [
        (name if chat.trained[place] and place >= start else message["role"], _said(message))
        for place, message in list(enumerate(chat.messages))[-_MOST_MESSAGES:]
    ]


def _said(message: Message) -> str:
    said = (message.get(key) for key in ("reasoning_content", "content", "tool_calls"))
    return "\n\n".join(map(_spelled, filter(None, said)))


def _spelled(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def _text(value: Any) -> str:
    text = _spelled(value)
    # JSON can spell half a character, which no answer can carry.
    return text[:_LONGEST_TEXT].encode(errors="replace").decode() + "…" * (len(text) > _LONGEST_TEXT)
