"""What a method has to calibrate with. Only the main rank touches the disk, so nodes need no shared folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

from torch import Tensor
from transformers import PreTrainedModel

from tuneyard.core import runs

from ...runtime.ranks import Ranks
from ...runtime.result_store import ResultStore

T = TypeVar("T")
Piece = dict[str, Tensor]


def calibration_store(output: Path) -> ResultStore:
    return ResultStore(output / runs.PRECOMPUTED / "calibration")


@dataclass(frozen=True)
class Calibrator:
    model: PreTrainedModel
    all_examples: list[Tensor]  # As token ids.
    ranks: Ranks
    result_store: ResultStore
    progress: Callable[[float], None]
    free_bytes: int  # On the device that has the least, beside the model.

    @property
    def examples(self) -> Sequence[Tensor]:
        return self.my_share(self.all_examples)

    @property
    def tokens(self) -> int:
        """Of all ranks."""
        return sum(map(len, self.all_examples))

    def my_share(self, work: Sequence[T]) -> Sequence[T]:
        return work[self.ranks.index :: self.ranks.count]

    def part(self, start: float, end: float) -> Self:
        """For the work between these shares of the whole."""
        return replace(self, progress=lambda done: self.progress(start + done * (end - start)))

    def for_drafts(self) -> Self:
        """For pieces that only lead to others. Checkpoints carry none of them."""
        return replace(self, result_store=ResultStore(self.result_store.folder.with_name("calibration_drafts")))

    def finished(self) -> set[str]:
        """The pieces in the result store. Collective."""
        return self.ranks.from_main(self.result_store.names)

    def keep(self, own: Mapping[str, Piece]) -> None:
        """Store the pieces that each rank has made. Collective."""
        for maker, names in enumerate(self.ranks.gather(list(own))):
            for name in names:
                piece = own.get(name, {}) if maker == 0 else self.ranks.tensors_of(maker, own.get(name, {}))
                if self.ranks.is_main:
                    self.result_store.put(name, piece)

    def fetch(self, name: str) -> Piece:
        """A stored piece, on each rank's device. Collective."""
        return self.ranks.tensors_of(0, self.result_store.get(name) if self.ranks.is_main else {})
