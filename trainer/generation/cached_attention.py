"""Attention over a cache of keys and values that is filled from packed prompts, and grows a token at a time.

transformers' own cache needs the prompts padded, copies itself for every token, and repeats each key head.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from ..forward import attention, kernels
from .replaying import Replay

NAME = "tuneyard_cached"
GROWTH = 128


@dataclass
class KeyValueCache:
    """Each row's tokens begin at place 0. It reaches the attention function through the model's keyword arguments."""

    rows: int
    width: int  # The places that any row has filled, or is filling.
    layers: dict[torch.nn.Module, list[Tensor]] = field(default_factory=dict)  # [rows, key heads, places, size]
    # The row and the place of each token of the forward pass in hand.
    token_rows: Tensor = field(default_factory=torch.Tensor)
    token_places: Tensor = field(default_factory=torch.Tensor)
    replay: Replay = field(default_factory=Replay)  # Of a step, for as long as the layers' tensors and `width` last.
    _masks: dict[int | None, Tensor] = field(default_factory=dict)
    _spans: dict[tuple[int, ...], list[Tensor]] = field(default_factory=dict)

    def expect(self, rows: Tensor, places: Tensor) -> None:
        self.token_rows, self.token_places, self._masks, self._spans = rows, places, {}, {}

    def set_width(self, width: int) -> None:
        if width != self.width:
            self.width, self.replay = width, Replay()

    def keep(self, rows: Tensor) -> None:
        """Those rows, in that order. One may be named several times."""
        self.rows, self.replay = len(rows), Replay()
        for stored in self.layers.values():
            stored[:] = [part.index_select(0, rows) for part in stored]

    def extend(self, other: "KeyValueCache") -> None:
        """Take its rows too, after these."""
        self.rows, self.width, self.replay = self.rows + other.rows, max(self.width, other.width), Replay()
        for layer, stored in self.layers.items():
            for number, parts in enumerate(zip(stored, other.layers[layer], strict=True)):
                room = max(part.shape[2] for part in parts)
                stored[number] = torch.cat([F.pad(part, (0, 0, 0, room - part.shape[2])) for part in parts])

    def add(self, layer: torch.nn.Module, *parts: Tensor) -> list[Tensor]:
        """Store keys and values `[tokens, key heads, size]`, and return all of the layer's, with their spare room."""
        if layer not in self.layers:
            self.layers[layer] = [part.new_zeros(self.rows, part.shape[1], 0, part.shape[2]) for part in parts]
        stored = self.layers[layer]
        if (room := stored[0].shape[2]) < self.width:
            stored[:] = [F.pad(part, (0, 0, 0, self.width + -self.width % GROWTH - room)) for part in stored]
        for whole, part in zip(stored, parts, strict=True):
            whole[self.token_rows, :, self.token_places] = part
        return stored

    def visible(self, window: int | None) -> Tensor:
        """What each row's newest token sees."""
        if window not in self._masks:
            behind = self.token_places[:, None] - torch.arange(self.width, device=self.token_places.device)
            self._masks[window] = ((behind >= 0) & (behind < (window or self.width)))[:, None, None]
        return self._masks[window]

    def spans(self, key_heads: int, group: int, room: int) -> list[Tensor]:
        """With each row's key head taken for an example: where its queries and its keys begin, and its keys' count."""
        if (shape := (key_heads, group, room)) not in self._spans:
            numbers = torch.arange(self.rows * key_heads + 1, dtype=torch.int32, device=self.token_places.device)
            counts = (self.token_places.int() + 1)[:, None].repeat(1, key_heads).flatten()
            self._spans[shape] = [numbers * group, numbers * room, counts]
        return self._spans[shape]


def _attend_to_filled(query: Tensor, keys: Tensor, values: Tensor, cache: KeyValueCache, scale: float) -> Tensor:
    """It reads no row further than it is filled, as attention with a mask would."""
    (_, key_heads, group, size), room = query.shape, keys.shape[2]
    *starts, counts = cache.spans(key_heads, group, room)
    parts = (part.reshape(-1, 1, size) for part in (query, keys, values))
    return torch.ops.aten._flash_attention_forward(  # type: ignore[no-any-return]
        *parts, *starts, group, room, 0.0, False, False, scale=scale, seqused_k=counts
    )[0]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    key_value_cache: KeyValueCache,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    packing: attention.Packing | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    has_kernel = softcap is None and kernels.suits_torch_kernel(query, value)
    if packing is not None:
        assert packing.places is not None
        query, key, value = (part[0].transpose(0, 1)[packing.places] for part in (query, key, value))
        key_value_cache.add(module, key, value)
        options = attention.Options(scale, window=sliding_window, soft_cap=softcap)
        kernel = kernels.torch_kernel if has_kernel else attention.plain_kernel
        return kernel(query, key, value, packing, options)[packing.distinct][None], None

    keys, values = key_value_cache.add(module, key[:, :, 0], value[:, :, 0])
    (rows, heads), size, width = query.shape[:2], query.shape[-1], key_value_cache.width
    # The heads that share a key head stand in for a sequence of queries, so no key is repeated.
    query = query.reshape(rows, keys.shape[1], -1, size)
    if has_kernel and width <= (sliding_window or width):
        return _attend_to_filled(query, keys, values, key_value_cache, scale).reshape(rows, 1, heads, -1), None
    keys, values, visible = keys[:, :, :width], values[:, :, :width], key_value_cache.visible(sliding_window)
    if softcap is None:
        output = F.scaled_dot_product_attention(query, keys, values, visible, scale=scale)
    else:
        scores = torch.tanh((query @ keys.transpose(2, 3)).float() * scale / softcap) * softcap
        output = torch.softmax(scores.where(visible, -torch.inf), -1).to(values.dtype) @ values
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(NAME, _attend)
