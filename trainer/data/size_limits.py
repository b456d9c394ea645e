"""The limits on the size of unpacked data, checked before any of it is tokenized."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from tuneyard.core.settings import PreparationLimits
from tuneyard.core.spec import Spec
from tuneyard.reading.readers.formats import ReadOptions, read_file
from tuneyard.reading.readers.sizes import UnpackedSize, estimate_sizes
from tuneyard.reading.report import FileReport

from ..runtime.limits import limiter
from .errors import invalid
from .sources.files import DataFile

# Less data than this may unpack as far as this much, since a small file can compress very well.
_MIN_STORED_BYTES = 2_000_000
# However short, a row takes as long to prepare as about this many bytes of text, and a blank line to read as these.
# The default ratio thus allows a row for every two bytes, as many as an uncompressed file can have.
_BYTES_PER_ROW, _BYTES_PER_LINE = 1000, 50


class SizeLimits:
    """The limits hold for all files together, and at every point, so that the work ends where one is passed."""

    def __init__(self, spec: Spec, limits: PreparationLimits) -> None:
        self._spec, self._limits = spec, limits
        self._positions: dict[Path, int] = {}  # A file that is listed again adds nothing to what is stored.
        self._stored = self._bytes = self._lines = self._rows = self._used_rows = 0
        self._rows_of: Counter[tuple[str, int]] = Counter()

    def check(self, files: Sequence[DataFile], options: Callable[[DataFile], ReadOptions]) -> None:
        for file in files:
            with file.named_errors():
                self._check_file(file, options(file))

    def _check_file(self, file: DataFile, options: ReadOptions) -> None:
        size = count = lines = objects = 0
        is_exact = False
        for part in estimate_sizes(file.path, lambda position: self._advance(file, position)):
            size, count, is_exact = size + part.bytes, count + part.rows, part.is_exact
            lines, objects = lines + part.lines, objects + part.objects
            self._add(file, part)
        if is_exact:
            return
        report = FileReport(source="", format="")
        rows = read_file(file.path, file.suffix, options, report, lambda _: None)
        first = list(islice(rows, 1))
        # Where every line is an object, counting those is a hundred times as fast as parsing them.
        if report.format == "jsonl" and objects >= lines - 1:
            self._add(file, UnpackedSize(rows=objects + len(first)))
            return
        for number, characters in _running_totals(row.size for row in chain(first, rows)):
            # Only what is not counted yet. Cells that share one text hold more than their file.
            self._add(file, UnpackedSize(max(0, characters - size), max(0, number - count)))
            size, count = max(0, size - characters), max(0, count - number)

    def _advance(self, file: DataFile, position: int) -> None:
        if (added := position - self._positions.get(file.path, 0)) > 0:
            self._positions[file.path] = position
            self._stored += added

    def _add(self, file: DataFile, part: UnpackedSize) -> None:
        limiter.note_step()
        self._bytes += part.bytes
        self._lines += part.lines
        self._rows += part.rows
        self._used_rows += self._used(file, part.rows)
        limits = self._limits
        allowed = limits.compression_ratio * max(self._stored, _MIN_STORED_BYTES)
        for unit, count, cost in (
            ("rows", self._rows, _BYTES_PER_ROW),
            ("bytes", self._bytes, 1),
            ("lines", self._lines, _BYTES_PER_LINE),
        ):
            if count * cost > allowed:
                raise invalid(
                    f"With {file.name}, {self._stored:,} bytes of data unpack to more than {allowed // cost:,} {unit}, "
                    "which is the limit for that size. Remove what is repeated, or store the data uncompressed. The "
                    "limit follows from the workers' TUNEYARD_MAX_COMPRESSION_RATIO."
                )
        if self._bytes > limits.unpacked_bytes:
            raise invalid(
                f"With {file.name}, the data is more than {limits.unpacked_bytes:,} bytes once unpacked. Use fewer or "
                "smaller files. The limit is the workers' TUNEYARD_MAX_UNPACKED_BYTES."
            )
        if self._used_rows > limits.rows:
            raise invalid(
                f"With {file.name}, the data has more than {limits.rows:,} rows. Use fewer, or set data.max_examples. "
                "The limit is the workers' TUNEYARD_MAX_DATA_ROWS."
            )

    def _used(self, file: DataFile, rows: int) -> int:
        """How many of these further rows become examples of their own, each of which takes memory."""
        data, before = self._spec.data, self._rows_of[file.split, file.index]
        self._rows_of[file.split, file.index] += rows
        if data.text_mode == "blocks" or (file.split == "eval" and self._spec.evaluation.stride):
            return 0
        limits = (before + rows, file.source.max_examples, data.max_examples if file.split == "train" else None)
        return max(0, min(limit for limit in limits if limit is not None) - before)


def _running_totals(sizes: Iterator[int]) -> Iterator[tuple[int, int]]:
    """The number and the size of a few rows at a time."""
    while some := list(islice(sizes, 64)):
        yield len(some), sum(some)
