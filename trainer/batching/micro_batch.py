"""The tensors of one forward pass. All index work happens here on the host, so that a step never waits on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from numpy.typing import NDArray

from tuneyard.reading.records import IGNORE_INDEX

from ..data.examples import Example
from ..runtime.sequence_group import ALONE, SequenceGroup
from .prefixes import share_prefixes

# What an idle rank runs, at weight 0, so that it takes part in every collective. It has two targets, since the
# compiler makes a graph of its own for any size of 1.
_DUMMY = Example(input_ids=np.zeros(3, dtype=np.int64), labels=np.array([IGNORE_INDEX, 0, 0], dtype=np.int64))


@dataclass(frozen=True)
class MicroBatch:
    # [rows, tokens]: one row when packed, else a row per example, padded on the right.
    input_ids: torch.Tensor
    position_ids: torch.Tensor
    attention_mask: torch.Tensor
    # The lengths of a packed row's examples, and their running sums from 0. None when padded.
    lengths: list[int] | None
    boundaries: torch.Tensor | None
    # With shared prefixes the row holds each distinct token once, and those two describe it as it would be in full.
    # These are each full token's place in the row, and each of the row's tokens' place in full.
    places: torch.Tensor | None
    distinct: torch.Tensor | None
    # [targets]: the flat position that predicts each target, its id, and its weight in the step's loss.
    positions: torch.Tensor
    targets: torch.Tensor
    weights: torch.Tensor
    # [targets]: 1 over the number of targets in the same example. 0 in a dummy, and where the statistics skip it.
    example_shares: torch.Tensor
    # [targets]: which of the micro-batch's examples each belongs to.
    example_numbers: torch.Tensor
    # Each of `positions` once, in order, with as many others as fill them up to the row's multiple.
    predicting: torch.Tensor
    # [examples] and [targets]: each one's place among those of the whole step, to look up a loss's own columns by.
    step_examples: torch.Tensor
    step_targets: torch.Tensor
    # How many targets there are up to the end of each bundle. A bundle's examples follow one another, in order.
    bundle_ends: list[int]
    is_dummy: bool
    # Of a slice: the ranks that share the micro-batch, all of it, and which of its targets are here. If none is, the
    # slice has stand-ins at weight 0.
    group: SequenceGroup = ALONE
    sliced_from: "MicroBatch | None" = None
    own_targets: torch.Tensor | None = None

    @property
    def whole(self) -> "MicroBatch":
        return self.sliced_from or self

    @property
    def has_stand_ins(self) -> bool:
        return self.own_targets is not None and not len(self.own_targets)

    @property
    def has_targets(self) -> bool:
        return not self.is_dummy and not self.has_stand_ins

    def example_totals(self, values: torch.Tensor) -> torch.Tensor:
        """From `[..., targets]` to `[..., examples]`, over all slices. Collective."""
        totals = values.new_zeros(*values.shape[:-1], len(self.step_examples))
        return self.group.sum(totals if self.has_stand_ins else totals.index_add_(-1, self.example_numbers, values))

    def real_positions(self) -> torch.Tensor:
        """Those that are not padding. A shared one is there once for each of its examples."""
        is_real, length = self.whole.attention_mask.flatten().bool(), self.input_ids.numel()
        positions = is_real.nonzero()[:, 0] if self.places is None else self.places[is_real[self.places]]
        return positions[positions // length == self.group.index] % length

    def to(self, device: torch.device) -> "MicroBatch":
        if device.type == "cpu":
            return self
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
        moved = {name: value.pin_memory().to(device, non_blocking=True) for name, value in tensors.items()}
        return replace(self, **moved, sliced_from=self.sliced_from and self.sliced_from.to(device))  # type: ignore[arg-type]


def collate(examples: Sequence[Example], weights: Sequence[float], *, packed: bool, multiple: int = 1) -> MicroBatch:
    """`weights` holds, for each example, the weight of each of its targets.

    Padding has id 0 and is told apart by position alone. A packed row is filled to `multiple` tokens.
    """
    is_dummy = not examples
    if is_dummy:
        examples, weights = [_DUMMY], [0.0]
    lengths = [len(example.input_ids) for example in examples]
    if packed:
        starts = np.cumsum([0, *lengths[:-1]])
        if filler := -sum(lengths) % multiple:
            lengths.append(filler)
        shape = (1, sum(lengths))
    else:
        starts = np.arange(len(examples)) * max(lengths)
        shape = (len(examples), max(lengths))

    input_ids, position_ids, mask = (np.zeros(shape[0] * shape[1], dtype=np.int64) for _ in range(3))
    positions, targets = [], []
    for start, example in zip(starts, examples, strict=True):
        span = slice(start, start + len(example.input_ids))
        input_ids[span], position_ids[span], mask[span] = example.input_ids, np.arange(len(example.input_ids)), 1
        predicting = np.flatnonzero(example.labels[1:] != IGNORE_INDEX)
        positions.append(start + predicting)
        targets.append(example.labels[predicting + 1])
    counts = np.array([len(ids) for ids in targets])

    return MicroBatch(
        input_ids=torch.from_numpy(input_ids.reshape(shape)),
        position_ids=torch.from_numpy(position_ids.reshape(shape)),
        attention_mask=torch.from_numpy(mask.reshape(shape)),
        lengths=lengths if packed else None,
        boundaries=_boundaries(lengths) if packed else None,
        places=None,
        distinct=None,
        positions=torch.from_numpy(np.concatenate(positions)),
        targets=torch.from_numpy(np.concatenate(targets)),
        weights=torch.from_numpy(np.repeat(np.asarray(weights, dtype=np.float64), counts)),
        example_shares=torch.from_numpy(np.repeat((not is_dummy) / counts, counts)),
        example_numbers=torch.from_numpy(np.repeat(np.arange(len(counts)), counts)),
        predicting=_predicting(np.concatenate(positions), len(input_ids), multiple),
        step_examples=torch.arange(len(counts)),
        step_targets=torch.arange(counts.sum()),
        bundle_ends=[int(counts.sum())],
        is_dummy=is_dummy,
    )


def _predicting(positions: NDArray[np.int64], tokens: int, multiple: int) -> torch.Tensor:
    is_chosen = np.zeros(tokens, dtype=bool)
    is_chosen[positions] = True
    is_chosen[np.flatnonzero(~is_chosen)[: -int(is_chosen.sum()) % multiple]] = True
    return torch.from_numpy(np.flatnonzero(is_chosen))


def _boundaries(lengths: list[int]) -> torch.Tensor:
    return torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32)


def collate_shared(examples: Sequence[Example], weights: Sequence[float], *, multiple: int = 1) -> MicroBatch:
    """A packed row in which each prefix appears once."""
    full = collate(examples, weights, packed=True)
    assert full.lengths is not None
    places, distinct = map(torch.from_numpy, share_prefixes([each.input_ids for each in examples or [_DUMMY]]))
    filler = torch.arange(-len(distinct) % multiple)
    lengths = [*full.lengths, len(filler)] if len(filler) else full.lengths
    positions = places[full.positions]

    def shortened(row: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(row[:, distinct], (0, len(filler)))

    return replace(
        full,
        input_ids=shortened(full.input_ids),
        position_ids=shortened(full.position_ids),
        attention_mask=shortened(full.attention_mask),
        lengths=lengths,
        boundaries=_boundaries(lengths),
        places=torch.cat([places, len(distinct) + filler]),
        distinct=torch.cat([distinct, len(places) + filler]),
        positions=positions,
        predicting=_predicting(positions.numpy(), len(distinct) + len(filler), multiple),
    )
