"""How much a file holds, as far as that shows without making its rows."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from . import arrays, arrow, workbooks
from .decoding import open_bytes, read_errors
from .formats import columnar_format

_BLOCK = 1 << 20


class UnpackedSize(NamedTuple):
    """Of a part of a file."""

    bytes: int = 0
    rows: int = 0
    lines: int = 0
    objects: int = 0
    """Lines after the first that start as a JSON object does."""
    is_exact: bool = False
    """Whether the file's reader would find no more."""


def estimate_sizes(path: Path, on_position: Callable[[int], None]) -> Iterator[UnpackedSize]:
    """The file, part by part. `on_position` gets the stored bytes that account for the parts so far."""
    if path.is_dir():
        on_position(size := sum((path / name).stat().st_size for name in arrays.ARRAY_NAMES))
        yield UnpackedSize(size, arrays.count_rows(path), is_exact=True)
        return
    size = 0
    with read_errors(path):
        with open_bytes(path, on_position) as stream:
            block, last = stream.read(_BLOCK), b""
            columnar, is_zip = columnar_format(block), block.startswith(workbooks.MAGIC)
            while block:
                size += len(block)
                objects = block.count(b"\n{") + (last + block[:1] == b"\n{")
                yield UnpackedSize(len(block), lines=0 if columnar or is_zip else _line_ends(block), objects=objects)
                block, last = stream.read(_BLOCK), block[-1:]
        parts = arrow.part_sizes(path, columnar) if columnar else workbooks.part_sizes(path) if is_zip else ()
        for rows, unpacked in parts:
            # The container's own bytes are counted already.
            yield UnpackedSize(max(0, unpacked - size), rows, is_exact=not is_zip)
            size = max(0, size - unpacked)


def _line_ends(block: bytes) -> int:
    return max(block.count(b"\n"), block.count(b"\r") if b"\r" in block else 0)
