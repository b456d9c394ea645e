"""Text that runs on across rows: blocks for training, and overlapping windows for perplexity."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tuneyard.reading.records import (
    IGNORE_INDEX,
    BrokenRowError,
    Ids,
    Note,
    Row,
    RunningText,
    Text,
    Tokens,
    UnusableRowError,
)
from tuneyard.reading.rows.shapes import Shapes

from ..chunks import Chunk, cut_into_chunks, encode_chunks
from ..examples import ExampleWriter
from ..report.counting import RowCounter
from .parallel import map_batches
from .row_encoder import RowEncoder


class SourcedRow(NamedTuple):
    file: int
    row: Row
    shapes: Shapes
    """How its source's rows are read."""


Rows = Iterator[SourcedRow]


class WindowCutter:
    """Cuts a stream of ids into windows that start `stride` apart, each scoring what no earlier one covered."""

    def __init__(self, writer: ExampleWriter, length: int, stride: int, limit: int | None = None) -> None:
        self._writer, self._length, self._stride, self._limit = writer, length, stride, limit
        self._pending: Ids = np.empty(0, dtype=np.int32)
        self._covered = 0
        self._origin = (0, 0)

    @property
    def is_full(self) -> bool:
        return self._limit is not None and self._writer.count >= self._limit

    def feed(self, ids: Ids, file: int, line: int) -> None:
        if not len(self._pending):
            self._origin = (file, line)
        self._pending = np.concatenate([self._pending, ids])
        while len(self._pending) >= self._length and not self.is_full:
            self._write(self._pending[: self._length])
            self._pending, self._covered = self._pending[self._stride :], self._length - self._stride
            self._origin = (file, line)

    def finish(self) -> int:
        """Write the last, shorter window if it has a target, and return how many tokens were left for it."""
        if self.is_full:
            return 0
        if len(self._pending) > max(self._covered, 1):
            self._write(self._pending)
        return len(self._pending) - self._covered

    def _write(self, ids: Ids) -> None:
        labels = ids.copy()
        labels[: max(self._covered, 1)] = IGNORE_INDEX
        self._writer.add(Tokens(ids.copy(), labels), *self._origin)


class _Step(NamedTuple):
    """A chunk of a row's text, or the reason why the row has none."""

    file: int
    line: int
    chunk: Chunk
    notes: list[Note]
    dropped: Note | None = None


def write_blocks(
    rows: Rows, encoder: RowEncoder, writer: ExampleWriter, counter: RowCounter, limit: int | None, cores: int
) -> None:
    cutter = WindowCutter(writer, encoder.part_length, encoder.part_length, limit)

    def steps() -> Iterator[_Step]:
        for file, row, shapes in rows:
            if cutter.is_full:
                counter.leave_unused(file, row.line)
                continue
            notes: list[Note] = []
            try:
                for chunk in cut_into_chunks(_pieces(row, shapes, encoder, notes, 'data.text_mode "blocks"')):
                    yield _Step(file, row.line, chunk, notes)
                    if cutter.is_full:
                        break
            except UnusableRowError as error:
                yield _Step(file, row.line, Chunk("", "", first=True, last=True), [], error.note)

    for step, ids in _tokenized(steps(), encoder, cores):
        if cutter.is_full:
            if step.chunk.first:
                counter.leave_unused(step.file, step.line)
        elif step.dropped:
            counter.drop(step.file, step.line, step.dropped)
        else:
            cutter.feed(encoder.with_special_tokens(ids, step.chunk), step.file, step.line)
            counter.shapes["text"] += step.chunk.first
            if step.chunk.last or cutter.is_full:
                counter.note(step.file, step.line, step.notes)
            if cutter.is_full:
                counter.note(step.file, step.line, [Note("partly_used", "max_examples is reached in this text")])
    counter.tail_tokens = (counter.tail_tokens or 0) + cutter.finish()
    counter.end_ids.add(encoder.encoder.end_id)


def write_windows(rows: Rows, encoder: RowEncoder, cutter: WindowCutter, counter: RowCounter, cores: int) -> None:
    """The usual perplexity protocol: all rows joined by two newlines and tokenized as one text."""
    origin = (0, 0)

    def pieces() -> Iterator[str]:
        nonlocal origin
        separator = ""
        for file, row, shapes in rows:
            notes: list[Note] = []
            try:
                text = "".join(_pieces(row, shapes, encoder, notes, "evaluation.stride", allow_blank=True))
            except UnusableRowError as error:
                counter.drop(file, row.line, error.note)
                continue
            counter.note(file, row.line, notes)
            counter.shapes["text"] += 1
            origin = (file, row.line)
            yield separator + text
            separator = "\n\n"

    steps = (_Step(*origin, chunk, []) for chunk in cut_into_chunks(pieces()))
    for step, ids in _tokenized(steps, encoder, cores):
        cutter.feed(encoder.with_special_tokens(ids, step.chunk, end=False), step.file, step.line)
    cutter.finish()


def _tokenized(steps: Iterable[_Step], encoder: RowEncoder, cores: int) -> Iterator[tuple[_Step, Ids]]:
    def encode(batch: list[_Step]) -> list[Ids]:
        return encode_chunks(encoder.encoder, [step.chunk for step in batch])

    return map_batches(encode, steps, lambda step: len(step.chunk.text), cores)


def _pieces(
    row: Row, shapes: Shapes, encoder: RowEncoder, notes: list[Note], setting: str, *, allow_blank: bool = False
) -> Iterable[str]:
    record = shapes.read(row.value, notes, prefer_text=True)
    if isinstance(record, Text):
        return [encoder.checked_text(record.text, notes, allow_blank=allow_blank)]
    if isinstance(record, RunningText):
        return (encoder.checked_text(piece, notes, allow_blank=True) for piece in record.pieces)
    raise BrokenRowError(f"is not plain text, which {setting} needs; remove that setting, or set data.columns.text")
