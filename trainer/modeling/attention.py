"""Causal attention confined to each example, plugged into transformers' attention interface.

transformers builds no mask for an attention function that it doesn't know, so memory stays linear in length.
Padding needs no mask either: it comes after the real tokens, which never look ahead.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

Tensor = torch.Tensor

# The most scores per head that the plain path holds at once.
_BLOCK_SCORES = 1 << 21


@dataclass(frozen=True)
class Options:
    scale: float
    dropout: float = 0.0
    window: int | None = None  # How many tokens each one sees, itself included.
    soft_cap: float | None = None


@dataclass(frozen=True)
class Packing:
    """Where a packed row's examples lie. It reaches the attention function through the model's keyword arguments."""

    boundaries: Tensor
    longest: int
    # A tensor on the host, since the compiler would specialise on a list's every value.
    lengths: Tensor


# Queries are [tokens, heads, size], and so is the result. Keys and values may have fewer heads.
Kernel = Callable[[Tensor, Tensor, Tensor, Packing, Options], Tensor]


def attend_rows(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """Causal attention within each row of `[rows, heads, tokens, size]`."""
    tokens, groups = query.shape[2], query.shape[1] // key.shape[1]
    if options.window is not None and options.window >= tokens:
        options = replace(options, window=None)
    on_cpu = query.device.type == "cpu"
    # PyTorch's CPU kernel has no dropout, and its fallback holds every score.
    fused = options.window is None and options.soft_cap is None and not (on_cpu and options.dropout)
    if groups > 1 and not (fused and on_cpu):
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if fused:
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=options.dropout, is_causal=True, scale=options.scale, enable_gqa=on_cpu
        )
    size = max(1, min(1024, _BLOCK_SCORES // min(tokens, options.window or tokens)))
    if tokens <= size:
        return _attend_block(query, key, value, options)
    blocks = []
    for index, queries in enumerate(query.split(size, dim=2)):
        start = index * size
        seen = slice(max(0, start + 1 - (options.window or tokens)), start + size)
        block = checkpoint(_attend_block, queries, key[:, :, seen], value[:, :, seen], options, use_reentrant=False)
        blocks.append(block)
    return torch.cat(blocks, dim=2)


def _attend_block(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """Attention spelled out, for queries at the last of the keys' positions."""
    scores = (query @ key.transpose(2, 3)).to(torch.promote_types(query.dtype, torch.float32)) * options.scale
    if options.soft_cap is not None:
        scores = torch.tanh(scores / options.soft_cap) * options.soft_cap
    key_positions = torch.arange(key.shape[2], device=key.device)
    distance = key_positions[-query.shape[2] :, None] - key_positions
    hidden = (distance < 0) | (distance >= (options.window or key.shape[2]))
    probabilities = torch.softmax(scores.masked_fill(hidden, -torch.inf), dim=-1).to(value.dtype)
    return F.dropout(probabilities, options.dropout) @ value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def plain_kernel(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: Options) -> Tensor:
    lengths = packing.lengths.tolist()
    examples = zip(*(part.transpose(0, 1)[None].split(lengths, dim=2) for part in (query, key, value)), strict=True)
    return torch.cat([attend_rows(q, k, v, options)[0].transpose(0, 1) for q, k, v in examples])


def register(name: str, kernel: Kernel) -> str:
    """Offer a kernel to transformers, and return the name for `set_attn_implementation`."""

    def attention(
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        packing: Packing | None = None,
        seen_windows: set[int | None] | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        if seen_windows is not None:
            seen_windows.add(sliding_window)
        options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, sliding_window, softcap)
        if packing is None:
            return _attend_padded(query, key, value, options).transpose(1, 2).contiguous(), None
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        return kernel(query, key, value, packing, options)[None], None

    # transformers takes any name with "flash" in it for one of its own kernels.
    registered = f"tuneyard_{name.replace('flash', 'f')}"
    AttentionInterface.register(registered, attention)
    return registered


_attend_padded = torch.compiler.disable(attend_rows)
