"""Reading all sources into a folder of examples, with the report on their rows."""

from array import array
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import xxhash
from pydantic import BaseModel

from tuneyard.core.spec import Spec
from tuneyard.reading.readers.formats import ReadOptions, read_file
from tuneyard.reading.readers.plain_text import TextUnit
from tuneyard.reading.records import Note, RunningText
from tuneyard.reading.report import FileReport

from ..runtime.limits import limiter
from .encoding.parallel import map_batches
from .encoding.row_encoder import EncodedRow, RowEncoder
from .encoding.streams import Rows, SourcedRow, WindowCutter, write_blocks, write_windows
from .errors import invalid
from .examples import Examples, ExampleWriter, Indices, members
from .mixing import choose_held_out, fair_shares, weighted, with_held_out
from .report.counting import RowCounter
from .report.counts import DataReport, SourceReport, SplitReport
from .report.preferences import count_preferences
from .sources.files import DataFile, Split


class CacheManifest(BaseModel):
    """All that a prepared folder holds beside its examples."""

    report: DataReport
    fingerprint: str
    end_token_ids: list[int]
    template_token_ids: list[int]
    digests: list[tuple[str, int]] = []  # Kept here, so that a cache hit reads and downloads nothing for them.


def open_examples(folder: Path, split: Split) -> Examples | None:
    """A split has a file of its own, or shares the training file. A list may say which of its rows, and how often."""
    path, rows = folder / f"{split}.arrow", folder / f"{split}.npy"
    if rows.exists():
        return Examples(path if path.exists() else folder / "train.arrow", np.load(rows, allow_pickle=False))
    return Examples(path) if path.exists() else None


@dataclass
class _Written:
    examples: Examples
    counter: RowCounter
    unit_starts: Indices
    """Where each row's examples begin, or each block."""
    pool_sizes: list[int]

    def of(self, units: Indices) -> Indices:
        return members(self.unit_starts, len(self.examples), units)


class Builder:
    def __init__(
        self,
        spec: Spec,
        encoders: Mapping[Split, RowEncoder],
        files: Sequence[DataFile],
        cores: int,
        on_progress: Callable[[int, int | None], None],
    ) -> None:
        self._spec, self._encoders, self._files, self._cores = spec, encoders, files, cores
        self._encoder = encoders["eval"]  # It reads rows as they are; the training split's may take only prompts.
        self._on_progress = on_progress
        self._blocks = spec.data.text_mode == "blocks"
        self._text_unit: TextUnit = spec.data.split_text_by or ("file" if self._blocks else "paragraph")
        self._bytes_read = [0] * len(files)
        self._bytes_done = 0
        self._bytes_total = sum(file.size for file in files)

    def build(self, folder: Path) -> CacheManifest:
        """Broken rows and missing targets are left for the caller to find in the report."""
        data, stride = self._spec.data, self._spec.evaluation.stride
        self._on_progress(0, self._bytes_total)
        written = self._write_split("train", folder, with_held_out(data.max_examples, data.eval_fraction))
        counter = written.counter
        report = counter.rows_report()
        held_out, eval_counter, eval_report = None, counter, SplitReport()
        if is_one_document := data.eval_fraction > 0 and len(written.unit_starts) == 1:
            written.unit_starts = written.examples.group_starts
        kept = np.arange(len(written.unit_starts))

        if data.eval is not None and stride:
            eval_counter = RowCounter()
            rows = self._rows(self._numbers("eval"), eval_counter, "raw_line")
            held_out = self._write_windows(rows, folder, eval_counter)
            eval_report = eval_counter.with_examples(eval_counter.rows_report(), held_out)
        elif data.eval is not None:
            own = self._write_split("eval", folder, None)
            eval_counter, eval_report = own.counter, own.counter.rows_report()
            held_out = self._mix("eval", folder, own, np.arange(len(own.unit_starts)), eval_report)
        elif data.eval_fraction and len(kept) > 1:
            units = choose_held_out(len(kept), data.eval_fraction, data.max_examples, self._spec.split_seed)
            report.held_out = eval_report.rows = len(units)
            kept, chosen = np.delete(kept, units), written.of(units)
            held_out = written.examples.subset(chosen)
            report.held_out_rows = counter.group(held_out, Note("held_out", "held out by data.eval_fraction"))
            if stride:
                held_out = self._window_held_out(held_out, folder, counter, as_cut=self._blocks or is_one_document)
            else:
                np.save(folder / "eval.npy", chosen)
            counter.with_examples(eval_report, held_out)

        train = self._mix("train", folder, written, kept, report)
        if feedback := self._spec.loss.feedback:
            report.preferences = count_preferences(feedback, train, report)
            if held_out is not None:
                eval_report.preferences = count_preferences(feedback, held_out, eval_report)
        full = DataReport(max_length=self._encoder.max_length, **dict(report))
        if held_out is not None:
            full.eval = eval_report
            seen = np.isin(held_out.group_digests(), train.group_digests())
            full.overlap = int(seen.sum())
            overlapping = held_out.subset(np.flatnonzero(seen[held_out.group_numbers]))
            full.overlap_rows = eval_counter.group(overlapping, Note("overlap", "also in the training data"))
        self._on_progress(self._bytes_total, self._bytes_total)
        return CacheManifest(
            report=full,
            fingerprint=_fingerprint(train, held_out),
            end_token_ids=self._in_order(counter),
            template_token_ids=self._encoders["train"].chats.inserted_ids if counter.shapes["chat"] else [],
        )

    def _in_order(self, counter: RowCounter) -> list[int]:
        """The trained end markers, with that of a chat's text answers first."""
        first = self._encoders["train"].chats.stop_ids if counter.shapes["chat"] else []
        return [end_id for end_id in dict.fromkeys([*first, *sorted(counter.end_ids)]) if end_id in counter.end_ids]

    def _numbers(self, split: Split) -> list[int]:
        return [number for number, file in enumerate(self._files) if file.split == split]

    def _by_source(self, split: Split) -> list[list[int]]:
        return [list(numbers) for _, numbers in groupby(self._numbers(split), lambda number: self._files[number].index)]

    def _mix(self, split: Split, folder: Path, written: _Written, units: Indices, report: SplitReport) -> Examples:
        """An epoch's examples: the `units`, each as often as its source's weight says."""
        examples, taken = written.examples, []
        seed = self._spec.training.seed if split == "train" else self._spec.split_seed
        files = examples.column("file")[written.unit_starts[units]]
        for numbers in self._by_source(split):
            weight, own = self._files[numbers[0]].source.weight, units[np.isin(files, numbers)]
            repeated = weighted(own, weight, [seed, numbers[0]])
            report.left_out_by_weight += max(0, len(own) - len(repeated))
            taken.append(rows := written.of(repeated))
            sums = {"tokens": examples.lengths[rows].sum(), "supervised_tokens": examples.target_counts[rows].sum()}
            report.mix.append(SourceReport(source=str(numbers[0]), weight=weight, examples=len(rows), **sums))
        np.save(folder / f"{split}.npy", rows := np.concatenate(taken))
        epoch = Examples(folder / f"{split}.arrow", rows)
        written.counter.with_examples(report, epoch, distinct=examples.subset(np.unique(rows)))
        return epoch

    def read_options(self, file: DataFile, text_unit: TextUnit | None = None) -> ReadOptions:
        source, unit = file.source, text_unit or self._text_unit
        is_header = self._encoders[file.split].shapes(source.columns).is_header
        data = self._spec.data
        columns = source.columns or data.columns
        return ReadOptions(data.format, source.encoding, unit, self._blocks, is_header, source.sheet, columns)

    def read_again(self, split: Split) -> Rows:
        return self._rows(self._numbers(split), RowCounter(), self._text_unit)

    def _rows(self, numbers: Sequence[int], counter: RowCounter, text_unit: TextUnit) -> Rows:
        for number in numbers:
            file = self._files[number]
            shapes, options = self._encoders[file.split].shapes(file.source.columns), self.read_options(file, text_unit)
            report = counter.files[number] = FileReport(source=str(number), format="")
            with file.named_errors():
                for row in read_file(file.path, file.suffix, options, report, self._progress_of(number)):
                    report.rows += 1
                    limiter.note_step()
                    if isinstance(row.value, RunningText):
                        row = row._replace(value=RunningText(_with_named_errors(file, row.value.pieces)))
                    yield SourcedRow(number, row, shapes)

    def _progress_of(self, number: int) -> Callable[[int], None]:
        def advance(position: int) -> None:
            if position > self._bytes_read[number]:
                self._bytes_done += position - self._bytes_read[number]
                self._bytes_read[number] = position
            self._on_progress(min(self._bytes_done, self._bytes_total), self._bytes_total)

        return advance

    def _write_split(self, split: Split, folder: Path, total: int | None) -> _Written:
        pools = self._by_source(split)
        sources = [self._files[numbers[0]].source for numbers in pools]
        limits = [min(filter(None, (source.max_examples, total)), default=None) for source in sources]
        if not any(limits) and all(source.weight == 1 for source in sources):
            pools, limits = [self._numbers(split)], [None]  # Blocks may then run on from one source into the next.
        written = self._write(split, folder, pools, limits)
        if total is not None and sum(written.pool_sizes) > total:
            # Only now is it known what each source can fill. Later rows must count as never checked.
            shares = fair_shares(written.pool_sizes, total)
            del written
            (folder / f"{split}.arrow").unlink()
            written = self._write(split, folder, pools, shares)
        return written

    def _write(self, split: Split, folder: Path, pools: list[list[int]], limits: Sequence[int | None]) -> _Written:
        path, counter, sizes = folder / f"{split}.arrow", RowCounter(), []
        starts = array("q")  # A list would take five times the memory.
        with ExampleWriter(path) as writer:
            for numbers, limit in zip(pools, limits, strict=True):
                rows, before = self._rows(numbers, counter, self._text_unit), len(starts)
                end = None if limit is None else before + limit
                if self._blocks:
                    write_blocks(rows, self._encoder, writer, counter, end, self._cores)
                    starts.extend(range(before, writer.count))
                else:
                    self._write_rows(rows, self._encoders[split], writer, counter, starts, end)
                sizes.append(len(starts) - before)
        return _Written(Examples(path), counter, np.array(starts, dtype=np.int64), sizes)

    def _write_rows(
        self,
        rows: Rows,
        encoder: RowEncoder,
        writer: ExampleWriter,
        counter: RowCounter,
        starts: MutableSequence[int],
        end: int | None,
    ) -> None:
        def wanted() -> Rows:
            for item in rows:
                if len(starts) == end:
                    counter.leave_unused(item.file, item.row.line)
                else:
                    yield item

        def encode(batch: list[SourcedRow]) -> list[EncodedRow]:
            return encoder.encode([(item.row.value, item.shapes) for item in batch])

        for (file, row, _), outcome in map_batches(encode, wanted(), lambda item: item.row.size, self._cores):
            if len(starts) == end:
                counter.leave_unused(file, row.line)
            elif outcome.examples:
                starts.append(writer.count)
                is_group = outcome.shape == "chat" or outcome.last_is_rejected
                for number, example in enumerate(outcome.examples, 1):
                    is_last = number == len(outcome.examples)
                    full_length, rejected = outcome.full_length * is_last, outcome.last_is_rejected and is_last
                    writer.add(
                        example, file, row.line, full_length, continues=number > 1 and is_group, rejected=rejected
                    )
                counter.shapes[outcome.shape] += 1
                counter.end_ids |= outcome.end_ids
                counter.note(file, row.line, outcome.notes)
            else:
                assert outcome.dropped is not None
                counter.drop(file, row.line, outcome.dropped)

    def _cutter(self, writer: ExampleWriter) -> WindowCutter:
        assert self._spec.evaluation.stride is not None
        return WindowCutter(writer, self._encoder.part_length, self._spec.evaluation.stride)

    def _write_windows(self, rows: Rows, folder: Path, counter: RowCounter) -> Examples:
        with ExampleWriter(folder / "eval.arrow") as writer:
            write_windows(rows, self._encoder, self._cutter(writer), counter, self._cores)
        return Examples(folder / "eval.arrow")

    def _window_held_out(self, held_out: Examples, folder: Path, counter: RowCounter, *, as_cut: bool) -> Examples:
        if set(counter.shapes) != {"text"}:
            raise invalid(
                "evaluation.stride needs plain text, but data.train has chats or token ids. Remove the stride, or give "
                "plain text as data.eval."
            )
        origins = list(zip(held_out.column("file").tolist(), held_out.column("line").tolist(), strict=True))
        if not as_cut:
            # Read again, since an example may have lost its end to max_length.
            again, wanted = RowCounter(), set(origins)
            rows = self._rows(self._numbers("train"), again, self._text_unit)
            return self._write_windows((each for each in rows if (each.file, each.row.line) in wanted), folder, again)
        with ExampleWriter(folder / "eval.arrow") as writer:
            cutter = self._cutter(writer)
            for index, origin in enumerate(origins):
                cutter.feed(held_out.take([index])[0].input_ids.astype(np.int32), *origin)
            cutter.finish()
        return Examples(folder / "eval.arrow")


def _with_named_errors(file: DataFile, pieces: Iterator[str]) -> Iterator[str]:
    with file.named_errors():
        yield from pieces


def _fingerprint(train: Examples, held_out: Examples | None) -> str:
    digest = xxhash.xxh3_128(str(len(train)).encode())
    for examples in (train, held_out):
        if examples is not None:
            digest.update(examples.column("digest").astype("<u8").tobytes())
    return digest.hexdigest()
