"""One rank's slice of a packed micro-batch that a sequence group shares."""

from dataclasses import replace

import torch

from ..runtime.sequence_group import SequenceGroup
from .micro_batch import MicroBatch

_BY_TOKEN = ("input_ids", "position_ids", "attention_mask")
_BY_TARGET = ("positions", "targets", "weights", "example_shares", "example_numbers", "step_targets")
# A slice without targets must still go through the head and back. The compiler would give a size of 1 its own graph.
_STAND_INS = 2


def slice_of(whole: MicroBatch, group: SequenceGroup) -> MicroBatch:
    """The group must divide the row. What describes the examples stays whole, since attention sees them whole."""
    if group.size == 1:
        return whole
    length = whole.input_ids.shape[1] // group.size
    start = group.index * length
    own = torch.nonzero(whole.positions // length == group.index)[:, 0]
    changes = {name: getattr(whole, name)[own] for name in _BY_TARGET}
    changes["positions"] -= start
    if not len(own):
        changes = {name: values.new_zeros(_STAND_INS) for name, values in changes.items()}
    changes |= {name: getattr(whole, name)[:, start : start + length].clone() for name in _BY_TOKEN}
    return replace(whole, **changes, predicting=torch.arange(length), group=group, sliced_from=whole, own_targets=own)
