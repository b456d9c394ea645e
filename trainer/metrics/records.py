"""The run's JSON Lines files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuneyard.core import runs
from tuneyard.core.files import sync, write_atomically

from ..checkpoints.state import TrainingState

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[Row]:
    """The whole rows of a file. A killed writer may have left part of another."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                return


def _encode(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"


class Records:
    """Only the main rank `writes`."""

    def __init__(self, output: Path, *, writes: bool) -> None:
        self.output = output
        self._writes = writes

    def rewind(self, state: TrainingState) -> None:
        """Forget what came after the checkpoint, so that each step has one row when it is taken again."""
        for name in (runs.METRICS, runs.SAMPLES, runs.ROLLOUTS) if self._writes else ():
            rows = [
                row
                for row in read_rows(self.output / name)
                if row["step"]
                <= (state.step if row.get("kind") == "train" or name == runs.ROLLOUTS else state.evaluated_step)
            ]
            if name == runs.METRICS or (self.output / name).exists():
                write_atomically(self.output / name, "".join(map(_encode, rows)))

    def append(self, name: str, row: Row) -> None:
        if self._writes:
            with (self.output / name).open("a", encoding="utf-8") as file:
                file.write(_encode(row))

    def sync(self) -> None:
        """Before a checkpoint, which must not outlive the rows that lead up to it."""
        for path in self.output.glob("*.jsonl") if self._writes else ():
            sync(path)
