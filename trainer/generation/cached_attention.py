"""Attention over a cache of keys and values that is filled from packed prompts, and grows a token at a time.

transformers' own cache needs the prompts padded, copies itself for every token, and repeats each key head.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from ..forward import attention

NAME = "tuneyard_cached"
_GROWTH = 64


@dataclass
class KeyValueCache:
    """Each row's tokens begin at place 0. It reaches the attention function through the model's keyword arguments."""

    rows: int
    width: int  # The places that any row has filled, or is filling.
    layers: dict[torch.nn.Module, list[Tensor]] = field(default_factory=dict)  # [rows, key heads, places, size]
    # The row and the place of each token of the forward pass in hand.
    token_rows: Tensor = field(default_factory=torch.Tensor)
    token_places: Tensor = field(default_factory=torch.Tensor)
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def expect(self, rows: Tensor, places: Tensor) -> None:
        self.token_rows, self.token_places, self._masks = rows, places, {}

    def keep(self, rows: Tensor) -> None:
        """Those rows, in that order. One may be named several times."""
        self.rows = len(rows)
        for stored in self.layers.values():
            stored[:] = [part.index_select(0, rows) for part in stored]

    def extend(self, other: "KeyValueCache") -> None:
        """Take its rows too, after these."""
        self.rows, self.width = self.rows + other.rows, max(self.width, other.width)
        for layer, stored in self.layers.items():
            for number, parts in enumerate(zip(stored, other.layers[layer], strict=True)):
                room = max(part.shape[2] for part in parts)
                stored[number] = torch.cat([F.pad(part, (0, 0, 0, room - part.shape[2])) for part in parts])

    def add(self, layer: torch.nn.Module, *parts: Tensor) -> list[Tensor]:
        """Store keys and values `[tokens, key heads, size]`, and return all of the layer's."""
        if layer not in self.layers:
            self.layers[layer] = [part.new_zeros(self.rows, part.shape[1], 0, part.shape[2]) for part in parts]
        stored = self.layers[layer]
        if (room := stored[0].shape[2]) < self.width:
            stored[:] = [F.pad(part, (0, 0, 0, self.width + _GROWTH - room)) for part in stored]
        for whole, part in zip(stored, parts, strict=True):
            whole[self.token_rows, :, self.token_places] = part
        return [whole[:, :, : self.width] for whole in stored]

    def visible(self, window: int | None) -> Tensor:
        """What each row's newest token sees."""
        if window not in self._masks:
            behind = self.token_places[:, None] - torch.arange(self.width, device=self.token_places.device)
            self._masks[window] = ((behind >= 0) & (behind < (window or self.width)))[:, None, None]
        return self._masks[window]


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
    if packing is not None:
        assert packing.places is not None
        query, key, value = (part[0].transpose(0, 1)[packing.places] for part in (query, key, value))
        key_value_cache.add(module, key, value)
        options = attention.Options(scale, window=sliding_window, soft_cap=softcap)
        return attention.plain_kernel(query, key, value, packing, options)[packing.distinct][None], None

    keys, values = key_value_cache.add(module, key[:, :, 0], value[:, :, 0])
    (rows, heads), size = query.shape[:2], query.shape[-1]
    # The heads that share a key head stand in for a sequence of queries, so no key is repeated.
    query, visible = query.reshape(rows, keys.shape[1], -1, size), key_value_cache.visible(sliding_window)
    if softcap is None:
        output = F.scaled_dot_product_attention(query, keys, values, visible, scale=scale)
    else:
        scores = torch.tanh((query @ keys.transpose(2, 3)).float() * scale / softcap) * softcap
        output = torch.softmax(scores.where(visible, -torch.inf), -1).to(values.dtype) @ values
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(NAME, _attend)
