"""Tokenized examples in an Arrow file: written a batch at a time, read through a memory map."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from tuneyard.reading.records import IGNORE_INDEX, Ids, Tokens

from ..runtime.limits import limiter

Indices = NDArray[np.int64]

_METADATA = {
    "length": pa.int32(),
    "targets": pa.int32(),
    "full_length": pa.int32(),
    "file": pa.int32(),
    "line": pa.int64(),
    "digest": pa.uint64(),
    "continues": pa.bool_(),
    "rejected": pa.bool_(),
}
_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32()), **_METADATA})
_BATCH_EXAMPLES = 1 << 16


class Example(NamedTuple):
    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    """Unshifted, and -100 where not a target. The first is never a target."""


def members(starts: Indices, count: int, chosen: Indices) -> Indices:
    """The items of the `chosen` runs, in that order. The runs begin at `starts`, and hold `count` items in all."""
    sizes = np.diff(starts, append=count)[chosen]
    items: Indices = np.repeat(starts[chosen] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
    return items


def digest_of(example: Tokens, *, rejected: bool = False) -> int:
    return xxhash.xxh3_64_intdigest(example.input_ids.tobytes() + example.labels.tobytes(), seed=int(rejected))


def _metadata(
    example: Tokens, file: int = 0, line: int = 0, full_length: int = 0, continues: bool = False, rejected: bool = False
) -> tuple[int, ...]:
    length, targets = len(example.input_ids), int(np.count_nonzero(example.labels != IGNORE_INDEX))
    digest = digest_of(example, rejected=rejected)
    return length, targets, max(length, full_length), file, line, digest, continues, rejected


def _record_batch(examples: Sequence[Tokens], metadata: Sequence[tuple[int, ...]]) -> pa.RecordBatch:
    offsets = np.cumsum([0, *(len(example.input_ids) for example in examples)], dtype=np.int32)
    lists = [
        pa.ListArray.from_arrays(offsets, np.concatenate([getattr(example, name) for example in examples]))
        for name in ("input_ids", "labels")
    ]
    columns = zip(zip(*metadata, strict=True), _METADATA.values(), strict=True)
    return pa.record_batch(lists + [pa.array(column, kind) for column, kind in columns], schema=_SCHEMA)


class ExampleWriter:
    def __init__(self, path: Path, batch_tokens: int = 1 << 21) -> None:
        self.count = 0
        self._batch_tokens = batch_tokens
        # Python's own file, so that a full disk raises an OSError with its errno.
        self._file = path.open("wb")
        self._writer = pa.ipc.new_stream(self._file, _SCHEMA)
        self._examples: list[Tokens] = []
        self._metadata: list[tuple[int, ...]] = []
        self._tokens = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._file:
            if error_type is None:
                self._flush()
                self._writer.close()

    def add(
        self,
        example: Tokens,
        file: int,
        line: int,
        full_length: int = 0,
        *,
        continues: bool = False,
        rejected: bool = False,
    ) -> None:
        """With `continues`, it joins the group of the example before."""
        self._examples.append(example)
        self._metadata.append(_metadata(example, file, line, full_length, continues, rejected))
        self.count += 1
        self._tokens += len(example.input_ids)
        if self._tokens >= self._batch_tokens or len(self._examples) >= _BATCH_EXAMPLES:
            self._flush()

    def _flush(self) -> None:
        if not self._examples:
            return
        self._writer.write_batch(_record_batch(self._examples, self._metadata))
        self._examples, self._metadata, self._tokens = [], [], 0


class Examples:
    """The examples of an Arrow file, or those at `rows`, which may repeat."""

    def __init__(self, source: Path | pa.Table, rows: Indices | None = None) -> None:
        from datasets.table import MemoryMappedTable

        self._table = MemoryMappedTable.from_file(str(source)).table if isinstance(source, Path) else source
        self._rows = np.arange(len(self._table)) if rows is None else rows
        self._batches: list[tuple[Ids, Ids, Ids]] = [
            (
                batch["input_ids"].offsets.to_numpy(),
                *(batch[name].values.to_numpy() for name in ("input_ids", "labels")),
            )
            for batch in self._table.to_batches()
        ]
        self._starts = np.cumsum([0, *(len(offsets) - 1 for offsets, _, _ in self._batches)])
        self.lengths: Indices = self.column("length").astype(np.int64)
        self.target_counts: Indices = self.column("targets").astype(np.int64)
        # A subset may lack a group's earlier examples.
        self._continues = self.column("continues") & (np.diff(self._rows, prepend=self._rows[:1]) == 1)

    @classmethod
    def of(cls, examples: Sequence[Tokens]) -> Self:
        """In memory, each a group of its own."""
        return cls.of_groups([each] for each in examples)

    @classmethod
    def of_groups(cls, groups: Iterable[Sequence[Tokens]]) -> Self:
        """In memory."""
        rows = [(each, _metadata(each, continues=place > 0)) for group in groups for place, each in enumerate(group)]
        return cls(pa.Table.from_batches([_record_batch(*zip(*rows, strict=True))]))

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def group_starts(self) -> Indices:
        """Where each group begins. A group trains together: one chat's examples, a pair, or else a single example."""
        return np.flatnonzero(~self._continues)

    @cached_property
    def digests(self) -> NDArray[np.uint64]:
        return self.column("digest")

    @cached_property
    def is_rejected(self) -> NDArray[np.bool_]:
        """Whether each is the rejected answer of a pair, or an undesirable one. Older files have no such column."""
        return self.column("rejected") if "rejected" in self._table.column_names else np.zeros(len(self), dtype=bool)

    @property
    def group_numbers(self) -> Indices:
        """The group of each example, counted from 0."""
        return np.asarray(np.cumsum(~self._continues) - 1)

    def members(self, groups: Indices) -> Indices:
        """The examples of `groups`, in that order."""
        return members(self.group_starts, len(self), groups)

    def group_digests(self) -> NDArray[np.uint64]:
        """Equal for groups of equal examples."""
        return np.add.reduceat(self.column("digest"), self.group_starts)

    def sample(self, count: int, seed: int) -> Indices:
        """Random indices, without repeats. RandomState's stream is frozen, so they survive an upgrade of numpy."""
        return np.random.RandomState(seed).permutation(len(self))[:count]

    def subset(self, indices: Indices) -> "Examples":
        # Not by its path, since another job may be replacing the file.
        return Examples(self._table, self._rows[np.sort(indices)])

    def column(self, name: str) -> NDArray[Any]:
        """A column of metadata: `full_length` before cutting, its `file` and `line`, or its `digest`."""
        limiter.note_step()  # Each scan of all examples begins here.
        values: NDArray[Any] = self._table[name].to_numpy()[self._rows]
        return values

    def take(self, indices: Sequence[int]) -> list[Example]:
        rows = self._rows[np.asarray(indices, dtype=np.int64)]
        batches = np.searchsorted(self._starts, rows, side="right") - 1
        examples = []
        for batch, row in zip(batches.tolist(), (rows - self._starts[batches]).tolist(), strict=True):
            offsets, input_ids, labels = self._batches[batch]
            span = slice(offsets[row], offsets[row + 1])
            examples.append(Example(input_ids[span].astype(np.int64), labels[span].astype(np.int64)))
        return examples
