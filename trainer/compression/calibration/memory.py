"""Estimates of the memory that calibration takes beside the model's weights, in bytes."""

from typing import NamedTuple

from transformers import PreTrainedModel

from ...modeling.structure import blocks

# For each logit: itself, its float32 copy, the log-softmax and the gradient of either.
_BYTES_OF_A_LOGIT = 14


class Widths(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    vocabulary: int
    bytes_per_value: int


class CalibrationNeed(NamedTuple):
    device: float = 0  # On each rank.
    host: float = 0  # On all nodes together.


def widths_of(model: PreTrainedModel) -> Widths:
    config, first = model.config.get_text_config(), blocks(model)[0]
    widest = max(max(each.shape) for each in first.parameters())
    return Widths(len(blocks(model)), config.hidden_size, widest, config.vocab_size, model.dtype.itemsize)


def block_bytes(widths: Widths, tokens: int) -> int:
    """What a block's forward pass makes of one example."""
    return tokens * ((10 * widths.width + 4 * widths.mlp_width) * widths.bytes_per_value + 8 * widths.width)


def backward_bytes(widths: Widths, tokens: int, *, recomputes: bool) -> int:
    block, states = block_bytes(widths, tokens), tokens * widths.width * widths.bytes_per_value
    kept = widths.layers * (states if recomputes else block)
    return kept + max(2 * block, _BYTES_OF_A_LOGIT * tokens * widths.vocabulary)


def sequential_need(widths: Widths, lengths: list[int]) -> CalibrationNeed:
    """The widest Gram matrix in float64 and its copies, or what fitting the MLP's first layers takes."""
    solving = widths.mlp_width * max(20 * widths.mlp_width + 16 * widths.width, 96 * widths.width)
    return CalibrationNeed(
        solving + 2 * block_bytes(widths, max(lengths)), 2 * hidden_state_bytes(widths, sum(lengths))
    )


def hidden_state_bytes(widths: Widths, tokens: int) -> int:
    return tokens * widths.width * widths.bytes_per_value
