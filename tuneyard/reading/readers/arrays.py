"""Token ids and their labels as two NumPy arrays with an example in each row, as LongAlign saves them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..records import IGNORE_INDEX, BadFileError, Row
from .decoding import MAX_ROW_CHARACTERS

ARRAY_NAMES = ("inputs.npy", "labels.npy")


def read_rows(folder: Path, on_position: Callable[[int], None]) -> Iterator[Row]:
    inputs, labels = (_mapped(folder / name) for name in ARRAY_NAMES)
    if inputs.shape != labels.shape:
        raise BadFileError(
            f"has {ARRAY_NAMES[0]} of shape {inputs.shape} but {ARRAY_NAMES[1]} of shape {labels.shape}; "
            "save a label for each id"
        )
    for number, (ids, wanted) in enumerate(zip(inputs, labels, strict=True), 1):
        # The padding's id can be a real token's too, so the labels tell where it starts.
        targets = np.flatnonzero(wanted != IGNORE_INDEX)
        length = int(targets[-1]) + 1 if len(targets) else 0
        yield Row(number, {"input_ids": ids[:length].tolist(), "labels": wanted[:length].tolist()}, 8 * length)
        on_position(number * (ids.nbytes + wanted.nbytes))


def count_rows(folder: Path) -> int:
    return len(_mapped(folder / ARRAY_NAMES[0]))


def _mapped(path: Path) -> NDArray[Any]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        raise BadFileError(
            f"has a file {path.name} that is damaged or holds pickled objects, which are never read; pad the rows to "
            "one length, and save them with numpy.save"
        ) from error
    if array.ndim != 2 or array.dtype.kind not in "iu" or not 0 < array.shape[1] <= MAX_ROW_CHARACTERS:
        raise BadFileError(
            f"has {array.dtype.name} of shape {array.shape} in {path.name}; save whole numbers, with a row of up to "
            f"{MAX_ROW_CHARACTERS:,} for each example"
        )
    return np.asarray(array)
