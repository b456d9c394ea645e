"""Parquet and Arrow files, with the nulls that their fixed schema added taken out again."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..records import BadFileError, BrokenRowError, Row
from ..values import parse_json
from .decoding import open_bytes

_BATCH_ROWS = 128
_SHARED_ROWS = 16
_BATCH_BYTES = 1 << 20
# Types in which many rows can point to one value, or take no room at all, so that buffers do not show their size.
_SHARING = re.compile(r"dictionary<|run_end_encoded<|_view\b|dense_union<|: null\b.*>")


def read_rows(path: Path, file_format: str, on_position: Callable[[int], None]) -> Iterator[Row]:
    number, size = 0, path.stat().st_size
    with _damage_errors(), open_bytes(path) as stream:
        for batch in _batches(stream, file_format):
            # As Python objects, rows take many times their size.
            step = min(_BATCH_ROWS, max(1, len(batch) * _BATCH_BYTES // max(batch.nbytes, 1)))
            for start in range(0, len(batch), step):
                part = batch.slice(start, step)
                row_size = part.nbytes // len(part)
                for row in part.to_pylist():
                    number += 1
                    yield Row(number, _as_saved(row, part.schema), row_size)
            on_position(min(stream.tell(), size))


def part_sizes(path: Path, file_format: str) -> Iterator[tuple[int, int]]:
    """The rows and the bytes of each part. What a file says of its own size is not trusted."""
    with _damage_errors(), open_bytes(path) as stream:
        for batch in _batches(stream, file_format):
            yield len(batch), batch.nbytes
            for column in batch.columns:
                if _SHARING.search(str(column.type)):
                    for start in range(0, len(column), _SHARED_ROWS):
                        yield 0, len(str(column.slice(start, _SHARED_ROWS).to_pylist()))


@contextmanager
def _damage_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:  # Arrow's own is an ArrowException too.
        raise
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise BadFileError(f"is damaged or cut off ({str(error)[:200]}); copy or export it again") from error


def _batches(stream: IO[bytes], file_format: str) -> Iterator[pa.RecordBatch]:
    if file_format == "parquet":
        # Without a buffer, and with pre-buffering, a whole row group would be in memory at once.
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)
        return
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_file:
        reader = pa.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream)
    for batch in batches:
        # Arrow trusts a file's offsets unless asked, and a damaged one would crash the process.
        batch.validate(full=True)
        yield batch


def _as_saved(row: dict[str, Any], schema: pa.Schema) -> dict[str, Any] | BrokenRowError:
    try:
        return {field.name: _restored(row[field.name], field.type) for field in schema}
    except BrokenRowError as error:
        return error


def _restored(value: Any, kind: pa.DataType) -> Any:
    """A struct has every key that any row has, and a template would print the extra ones as null."""
    if value is None:
        return None
    if isinstance(value, str):
        return parse_json(value) if isinstance(kind, pa.JsonType) else value
    if pa.types.is_struct(kind):
        return {field.name: _restored(value[field.name], field.type) for field in kind if value[field.name] is not None}
    if pa.types.is_map(kind):
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_primitive(kind.value_type):
        return [_restored(item, kind.value_type) for item in value]
    return value
