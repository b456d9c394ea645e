"""Reading all sources into a folder of examples, with the account of their rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash
from pydantic import BaseModel

from tuneyard.core.spec import Spec

from .encoding import Outcome, RowEncoder
from .examples import Examples, ExampleWriter, Indices
from .parallel import map_batches
from .readers import ReadOptions, TextUnit, read_file
from .records import BadFileError, Remark, Row
from .refusals import invalid
from .report.counts import DataReport, FileReport, SplitReport
from .report.ledger import Ledger
from .sources.files import DataFile, Side
from .streams import Rows, WindowCutter, write_blocks, write_windows


class Manifest(BaseModel):
    """All that a prepared folder holds beside its examples."""

    report: DataReport
    fingerprint: str
    end_token_ids: list[int]
    template_token_ids: list[int]


def open_examples(folder: Path, side: Side) -> Examples | None:
    """A side has a file of its own, or a list of rows of the training file, or both if it is the training side."""
    path, rows = folder / f"{side}.arrow", folder / f"{side}.npy"
    if rows.exists():
        return Examples(folder / "train.arrow", np.load(rows, allow_pickle=False))
    return Examples(path) if path.exists() else None


class Builder:
    def __init__(
        self,
        spec: Spec,
        encoders: Mapping[Side, RowEncoder],
        files: Sequence[DataFile],
        cores: int,
        on_progress: Callable[[int, int | None], None],
    ) -> None:
        self._spec, self._encoders, self._files, self._cores = spec, encoders, files, cores
        self._encoder = encoders["eval"]  # It reads rows as they are; the training side's may take only prompts.
        self._on_progress = on_progress
        self._blocks = spec.data.text_mode == "blocks"
        self._text_unit: TextUnit = spec.data.split_text_by or ("file" if self._blocks else "paragraph")
        self._bytes_read = [0] * len(files)
        self._bytes_done = 0
        self._bytes_total = sum(file.size for file in files)

    def build(self, folder: Path) -> Manifest:
        """Broken rows and missing targets are left for the caller to find in the report."""
        data, stride = self._spec.data, self._spec.evaluation.stride
        self._on_progress(0, self._bytes_total)
        ledger = Ledger()
        train = self._write("train", folder, ledger, self._wanted_examples())
        report = ledger.rows_report()
        held_out, eval_ledger, eval_report = None, ledger, SplitReport()

        if data.eval is not None:
            eval_ledger = Ledger()
            if stride:
                held_out = self._write_windows(self._rows("eval", eval_ledger, "raw_line"), folder, eval_ledger)
            else:
                held_out = self._write("eval", folder, eval_ledger, None)
            eval_report = eval_ledger.rows_report()
        elif data.eval_fraction and len(train.group_starts) > 1:
            groups = self._choose_held_out(len(train.group_starts))
            report.held_out = eval_report.rows = len(groups)
            chosen = train.members(groups)
            mask = np.isin(np.arange(len(train)), chosen)
            report.held_out_rows = ledger.group(train, mask, Remark("held_out", "held out by data.eval_fraction"))
            kept = np.flatnonzero(~mask)
            np.save(folder / "train.npy", kept)
            train, held_out = (Examples(folder / "train.arrow", rows) for rows in (kept, chosen))
            if stride:
                held_out = self._window_held_out(held_out, folder, ledger)
            else:
                np.save(folder / "eval.npy", chosen)

        full = DataReport(max_length=self._encoder.max_length, **dict(ledger.with_examples(report, train)))
        if held_out is not None:
            full.eval = eval_ledger.with_examples(eval_report, held_out)
            seen = np.isin(held_out.group_digests(), train.group_digests())
            full.overlap = int(seen.sum())
            remark = Remark("overlap", "also in the training data")
            full.overlap_rows = eval_ledger.group(held_out, seen[held_out.group_numbers], remark)
        self._on_progress(self._bytes_total, self._bytes_total)
        return Manifest(
            report=full,
            fingerprint=_fingerprint(train, held_out),
            end_token_ids=self._in_order(ledger),
            template_token_ids=self._encoders["train"].chats.inserted_ids if ledger.shapes["chat"] else [],
        )

    def _in_order(self, ledger: Ledger) -> list[int]:
        """The trained end markers, with that of a chat's text answers first."""
        first = self._encoders["train"].chats.stop_ids if ledger.shapes["chat"] else []
        return [end_id for end_id in dict.fromkeys([*first, *sorted(ledger.end_ids)]) if end_id in ledger.end_ids]

    def _wanted_examples(self) -> int | None:
        """Enough to leave `max_examples` once the held-out share is taken."""
        most, fraction = self._spec.data.max_examples, self._spec.data.eval_fraction
        if most is None or not fraction:
            return most
        return most + max(1, math.floor(most * fraction / (1 - fraction) + 0.5))

    def _choose_held_out(self, count: int) -> Indices:
        data = self._spec.data
        size = min(max(1, math.floor(count * data.eval_fraction + 0.5)), count - 1)
        if data.max_examples is not None and count == self._wanted_examples():
            size = count - data.max_examples
        # RandomState's stream is frozen, so the split survives an upgrade of numpy.
        return np.sort(np.random.RandomState(self._spec.training.seed).permutation(count)[:size])

    def _rows(self, side: Side, ledger: Ledger, text_unit: TextUnit) -> Rows:
        data = self._spec.data
        is_header = self._encoders[side].shapes.is_header
        for number, file in enumerate(self._files):
            if file.side != side:
                continue
            options = ReadOptions(data.format, file.source.encoding, text_unit, self._blocks, is_header)
            report = ledger.files[number] = FileReport(source=str(number), format="")
            try:
                for row in read_file(file.path, file.suffix, options, report, self._progress_of(number)):
                    report.rows += 1
                    yield number, row
            except BadFileError as error:
                raise invalid(f"{file.name} {error}.") from error

    def _progress_of(self, number: int) -> Callable[[int], None]:
        def advance(position: int) -> None:
            if position > self._bytes_read[number]:
                self._bytes_done += position - self._bytes_read[number]
                self._bytes_read[number] = position
            self._on_progress(min(self._bytes_done, self._bytes_total), self._bytes_total)

        return advance

    def _write(self, side: Side, folder: Path, ledger: Ledger, limit: int | None) -> Examples:
        rows = self._rows(side, ledger, self._text_unit)
        path = folder / f"{side}.arrow"
        with ExampleWriter(path) as writer:
            if self._blocks:
                write_blocks(rows, self._encoder, writer, ledger, limit, self._cores)
            else:
                self._write_rows(rows, self._encoders[side], writer, ledger, limit)
        return Examples(path)

    def _write_rows(
        self, rows: Rows, encoder: RowEncoder, writer: ExampleWriter, ledger: Ledger, limit: int | None
    ) -> None:
        def wanted() -> Rows:
            for file, row in rows:
                if writer.groups == limit:
                    ledger.leave_unused(file, row.line)
                else:
                    yield file, row

        def encode(batch: list[tuple[int, Row]]) -> list[Outcome]:
            return encoder.encode([row.value for _, row in batch])

        for (file, row), outcome in map_batches(encode, wanted(), lambda item: item[1].size, self._cores):
            if writer.groups == limit:
                ledger.leave_unused(file, row.line)
            elif outcome.examples:
                for number, example in enumerate(outcome.examples, 1):
                    full_length = outcome.full_length if number == len(outcome.examples) else 0
                    writer.add(example, file, row.line, full_length, continues=number > 1)
                ledger.shapes[outcome.shape] += 1
                ledger.end_ids |= outcome.end_ids
                ledger.note(file, row.line, outcome.remarks)
            else:
                assert outcome.dropped is not None
                ledger.drop(file, row.line, outcome.dropped)

    def _cutter(self, writer: ExampleWriter) -> WindowCutter:
        assert self._spec.evaluation.stride is not None
        return WindowCutter(writer, self._encoder.max_length, self._spec.evaluation.stride)

    def _write_windows(self, rows: Rows, folder: Path, ledger: Ledger) -> Examples:
        with ExampleWriter(folder / "eval.arrow") as writer:
            write_windows(rows, self._encoder, self._cutter(writer), ledger, self._cores)
        return Examples(folder / "eval.arrow")

    def _window_held_out(self, held_out: Examples, folder: Path, ledger: Ledger) -> Examples:
        if set(ledger.shapes) != {"text"}:
            raise invalid(
                "evaluation.stride needs plain text, but data.train has chats or token ids. Remove the stride, or give "
                "plain text as data.eval.",
            )
        origins = list(zip(held_out.column("file").tolist(), held_out.column("line").tolist(), strict=True))
        if not self._blocks:
            # Read again, since an example may have lost its end to max_length.
            again, wanted = Ledger(), set(origins)
            rows = self._rows("train", again, self._text_unit)
            return self._write_windows(((file, row) for file, row in rows if (file, row.line) in wanted), folder, again)
        with ExampleWriter(folder / "eval.arrow") as writer:
            cutter = self._cutter(writer)
            for index, origin in enumerate(origins):
                cutter.feed(held_out.take([index])[0].input_ids.astype(np.int32), *origin)
            cutter.finish()
        return Examples(folder / "eval.arrow")


def _fingerprint(train: Examples, held_out: Examples | None) -> str:
    digest = xxhash.xxh3_128(str(len(train)).encode())
    for examples in (train, held_out):
        if examples is not None:
            digest.update(examples.column("digest").astype("<u8").tobytes())
    return digest.hexdigest()
