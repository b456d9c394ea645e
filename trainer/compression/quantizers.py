"""BitDistiller's group quantizers (arXiv 2402.10631), and the gradients that pass through them.

A weight is `[outputs, inputs]`. Each row is cut into groups, and each group is scaled by its own extremes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# For searches: a CPU is fastest on what stays in its cache, and a GPU on few and large kernels.
WEIGHTS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 25}
_SMALLEST_RANGE = 1e-5
_NF3_LEVELS = (
    *(-1, -0.5350227355957031, -0.246931403875351, 0),
    *(0.1833375245332718, 0.3819939494132996, 0.6229856610298157, 1),
)


class Groups(NamedTuple):
    """`[..., group size]` in at least float32, with each group's extremes."""

    values: Tensor
    low: Tensor
    high: Tensor
    stored_as: torch.dtype

    @classmethod
    def of(cls, weight: Tensor, group_size: int) -> "Groups":
        """A `group_size` of -1 is the whole row."""
        values = weight.to(torch.promote_types(weight.dtype, torch.float32)).contiguous()
        values = values.unflatten(-1, (-1, weight.shape[-1] if group_size == -1 else group_size))
        return cls(values, values.amin(-1, keepdim=True), values.amax(-1, keepdim=True), weight.dtype)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Groups":
        """`change` must keep the order of values, so that the extremes remain the extremes."""
        return Groups(change(self.values), change(self.low), change(self.high), self.stored_as)

    def through_extremes(self, to_low: Tensor, to_high: Tensor) -> Tensor:
        """The values' gradient, from that of their extremes. Tied extremes share it equally."""
        is_low, is_high = self.values == self.low, self.values == self.high
        shares = (to_low / is_low.sum(-1, keepdim=True), to_high / is_high.sum(-1, keepdim=True))
        return is_low * shares[0] + is_high * shares[1]


class Quantizer(Protocol):
    @property
    def bits(self) -> int: ...

    def levels(self, groups: Groups) -> Tensor:
        """The values that each group can hold, rising."""

    def round(self, groups: Groups, *, training: bool) -> Tensor:
        """The nearest values that the format can hold."""

    def gradient(self, groups: Groups, upstream: Tensor) -> Tensor:
        """Of `round` in training. Rounding passes it straight through, and the scales are not held constant."""


class Codes(NamedTuple):
    """A value is `(code - zero_point) * scale`."""

    codes: Tensor
    zero_points: Tensor
    scales: Tensor


@dataclass(frozen=True)
class IntegerQuantizer:
    bits: int

    @property
    def _top(self) -> int:
        return (1 << self.bits) - 1

    def _grid(self, groups: Groups) -> tuple[Tensor, Tensor]:
        scales = (groups.high - groups.low).clamp_min(_SMALLEST_RANGE) / self._top
        # An export stores scales in the model's precision, so training uses them as they will be stored.
        scales = scales.to(groups.stored_as).to(scales.dtype)
        return scales, (-(groups.low / scales).round()).clamp(0, self._top)

    def levels(self, groups: Groups) -> Tensor:
        scales, zero_points = self._grid(groups)
        return (torch.arange(self._top + 1, device=scales.device) - zero_points) * scales

    def encode(self, groups: Groups, *, training: bool = False) -> Codes:
        scales, zero_points = self._grid(groups)
        steps = groups.values / scales
        rounded = _halves_away_from_zero(steps) if training else steps.round_()
        return Codes(rounded.add_(zero_points).clamp_(0, self._top), zero_points, scales)

    def round(self, groups: Groups, *, training: bool) -> Tensor:
        codes, zero_points, scales = self.encode(groups, training=training)
        return codes.sub_(zero_points).mul_(scales)

    def gradient(self, groups: Groups, upstream: Tensor) -> Tensor:
        scales, zero_points = self._grid(groups)
        steps = groups.values / scales
        unclamped = _halves_away_from_zero(steps) + zero_points
        codes = unclamped.clamp(0, self._top)
        direct = upstream * (codes == unclamped)
        to_scale = (upstream * (codes - zero_points) - direct * steps).sum(-1, keepdim=True)
        to_range = to_scale / self._top * (groups.high - groups.low >= _SMALLEST_RANGE)
        return direct + groups.through_extremes(-to_range, to_range)


def _halves_away_from_zero(values: Tensor) -> Tensor:
    return values.abs().add_(0.5).floor_().copysign_(values)


class NormalFloat3:
    """Eight levels spaced for normally distributed weights, with one scale for each sign."""

    bits = 3

    def levels(self, groups: Groups) -> Tensor:
        levels = groups.low.new_tensor(_NF3_LEVELS)
        return levels * torch.where(levels >= 0, groups.high.abs(), groups.low.abs())

    def _nearest(self, groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
        scales = torch.where(groups.values >= 0, groups.high.abs(), groups.low.abs())
        # A side whose extreme is 0 holds only zeros.
        shares = groups.values / scales.clamp_min(torch.finfo(scales.dtype).tiny)
        levels = shares.new_tensor(_NF3_LEVELS)
        return levels[torch.bucketize(shares, (levels[1:] + levels[:-1]) / 2, right=True)], shares, scales

    def round(self, groups: Groups, *, training: bool) -> Tensor:
        levels, _, scales = self._nearest(groups)
        return levels * scales

    def gradient(self, groups: Groups, upstream: Tensor) -> Tensor:
        levels, shares, _ = self._nearest(groups)
        to_scale, is_positive = upstream * (levels - shares), groups.values >= 0
        to_low = (to_scale * ~is_positive).sum(-1, keepdim=True) * groups.low.sign()
        to_high = (to_scale * is_positive).sum(-1, keepdim=True) * groups.high.sign()
        return upstream + groups.through_extremes(to_low, to_high)


QUANTIZERS: dict[str, Quantizer] = {f"int{bits}": IntegerQuantizer(bits) for bits in (2, 3, 4)} | {
    "nf3": NormalFloat3()
}


def quantize(weight: Tensor, quantizer: Quantizer, group_size: int, *, training: bool) -> Tensor:
    """Without a gradient. Integer formats round halves away from zero in training, and otherwise to even."""
    return quantizer.round(Groups.of(weight.detach(), group_size), training=training).flatten(-2).to(weight.dtype)
