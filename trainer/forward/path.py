"""How a model runs a micro-batch, and what it is given."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..batching.micro_batch import MicroBatch
from .attention import Packing


@dataclass(frozen=True)
class ForwardPath:
    """Which parts of the fast path are in use."""

    attention: str | None  # One of our kernels, or None for the model's own attention.
    packed: bool
    chunked_head: bool
    # Rotary frequencies that follow the longest example in a micro-batch would let examples affect one another.
    one_example_per_micro_batch: bool = False
    shares_prefixes: bool = False
    trims_last_block: bool = False
    cause: str | None = field(default=None, compare=False)  # Why the next faster path was passed over.

    def __str__(self) -> str:
        layout = "packed" if self.packed else "padded"
        layout = "one example per micro-batch" if self.one_example_per_micro_batch else layout
        layout += " with shared prefixes" if self.shares_prefixes else ""
        attention = f"{self.attention} attention kernel" if self.attention else "the model's own attention"
        head = "chunked head" if self.chunked_head else "full logits"
        return f"{layout}, {attention}, {head}{', trimmed last block' if self.trims_last_block else ''}"


def model_inputs(batch: MicroBatch) -> dict[str, Any]:
    # A cache would let packed examples see one another.
    inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
    if batch.lengths is not None and batch.boundaries is not None:
        inputs["position_ids"] = batch.position_ids
        lengths = torch.tensor(batch.lengths)
        sharing = batch.places, batch.distinct, batch.group.size
        inputs["packing"] = Packing(batch.boundaries, max(batch.lengths), lengths, *sharing)
    return inputs
