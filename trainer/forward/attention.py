"""Causal attention confined to each example, plugged into transformers' attention interface.

transformers builds no mask for an attention function that it doesn't know, so memory stays linear in length.
Padding needs no mask either: it comes after the real tokens, which never look ahead.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from .head_sharing import attend_by_heads


@dataclass(frozen=True)
class Options:
    scale: float
    dropout: float = 0.0
    window: int | None = None  # How many tokens each one sees, itself included.
    soft_cap: float | None = None
    block_scores: int = 1 << 21  # The most scores per head that the plain path holds at once.


@dataclass(frozen=True)
class Packing:
    """Where a packed row's examples lie. It reaches the attention function through the model's keyword arguments."""

    boundaries: Tensor
    longest: int
    # A tensor on the host, since the compiler would specialise on a list's every value.
    lengths: Tensor
    # As in `MicroBatch`. Attention alone sees shared prefixes in full.
    places: Tensor | None = None
    distinct: Tensor | None = None
    ranks: int = 1  # How many share the row. All else describes it whole.

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str = "cpu") -> "Packing":
        sizes = torch.tensor(lengths)
        return cls(F.pad(sizes.cumsum(0), (1, 0)).to(device, torch.int32), max(lengths), sizes)


class Call(NamedTuple):
    """What a layer asked of the attention function, noted for the check at start-up."""

    window: int | None
    ignored: list[str]  # Tensors that no kernel of ours reads, such as a bias or attention sinks.


# Queries are [tokens, heads, size], and so is the result. Keys and values may have fewer heads.
Kernel = Callable[[Tensor, Tensor, Tensor, Packing, Options], Tensor]


def _attend_rows(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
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
    return _BlockedAttention.apply(query, key, value, options)  # type: ignore[no-any-return, no-untyped-call]


class _BlockedAttention(torch.autograd.Function):
    """A block of queries at a time, each recomputed in the backward pass.

    Nothing is allocated for good between blocks, and the largest comes first. With a checkpoint per block, the host's
    heap fragments until memory is quadratic after all.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.options, ctx.seed = options, int(torch.randint(2**62, ())) if options.dropout else 0
        generator = torch.Generator(query.device).manual_seed(ctx.seed)
        output = query.new_empty(*query.shape[:3], value.shape[3])
        for rows, seen in _blocks(query.shape[2], options):
            output[:, :, rows] = _attend_block(
                query[:, :, rows], key[:, :, seen], value[:, :, seen], options, generator
            )
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        generator = torch.Generator(upstream.device).manual_seed(ctx.seed)
        totals = [torch.zeros_like(part, dtype=torch.promote_types(part.dtype, torch.float32)) for part in inputs]
        for rows, seen in _blocks(upstream.shape[2], ctx.options):
            spans = (rows, seen, seen)
            query, key, value = (
                part[:, :, span].detach().requires_grad_() for part, span in zip(inputs, spans, strict=True)
            )
            with torch.enable_grad():
                output = _attend_block(query, key, value, ctx.options, generator)
            gradients = torch.autograd.grad(output, (query, key, value), upstream[:, :, rows])
            for total, span, gradient in zip(totals, spans, gradients, strict=True):
                total[:, :, span] += gradient
        return (*(total.to(upstream.dtype) for total in totals), None)


def _blocks(tokens: int, options: Options) -> Iterator[tuple[slice, slice]]:
    """Each block's queries and the keys that they see, from the last block to the first."""
    window = options.window or tokens
    size = max(1, min(1024, options.block_scores // window))
    for end in range(tokens, 0, -size):
        start = max(0, end - size)
        yield slice(start, end), slice(max(0, start + 1 - window), end)


def _attend_block(query: Tensor, key: Tensor, value: Tensor, options: Options, generator: torch.Generator) -> Tensor:
    """Attention spelled out, for queries at the last of the keys' positions."""
    scores = (query @ key.transpose(2, 3)).to(torch.promote_types(query.dtype, torch.float32)) * options.scale
    if options.soft_cap is not None:
        scores = torch.tanh(scores / options.soft_cap) * options.soft_cap
    queries, keys = scores.shape[2:]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=key.device).tril_(keys - queries)
    if options.window is not None:
        visible.triu_(keys - queries + 1 - options.window)
    probabilities = torch.softmax(scores.where(visible, -torch.inf), dim=-1).to(value.dtype)
    if options.dropout:
        kept = torch.empty_like(probabilities).bernoulli_(1 - options.dropout, generator=generator)
        probabilities = probabilities * kept / (1 - options.dropout)
    return probabilities @ value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def plain_kernel(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: Options) -> Tensor:
    lengths = packing.lengths.tolist()
    examples = zip(*(part.transpose(0, 1)[None].split(lengths, dim=2) for part in (query, key, value)), strict=True)
    return torch.cat([_attend_rows(q, k, v, options).squeeze(0).transpose(0, 1) for q, k, v in examples])


def _rows(tokens: Tensor, indices: Tensor) -> Tensor:
    """As an embedding, whose gradient a GPU sums in fp32 where an index repeats."""
    return F.embedding(indices, tokens.flatten(1)).view(-1, *tokens.shape[1:])


def _attend_packed(
    kernel: Kernel, packing: Packing, options: Options, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    if packing.places is None or packing.distinct is None:
        return kernel(query, key, value, packing, options)
    query, key, value = (_rows(part, packing.places) for part in (query, key, value))
    return kernel(query, key, value, packing, options).index_select(0, packing.distinct)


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
        calls: list[Call] | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        if calls is not None:
            given = {name for name, value in (others | {"mask": attention_mask}).items() if isinstance(value, Tensor)}
            calls.append(Call(sliding_window, sorted(given - {"position_ids", "cache_position"})))
        options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, sliding_window, softcap)
        if packing is None:
            return _attend_padded(query, key, value, options).transpose(1, 2).contiguous(), None
        # Not `[0]`, whose gradient is copied into zeros.
        query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
        attend = partial(_attend_packed, kernel, packing, options)
        if packing.ranks == 1:
            return attend(query, key, value)[None], None
        return attend_by_heads(attend, query, key, value, packing.ranks)[None], None

    # transformers takes any name with "flash" in it for one of its own kernels.
    registered = f"tuneyard_{name.replace('flash', 'f')}"
    AttentionInterface.register(registered, attention)
    return registered


_attend_padded = torch.compiler.disable(_attend_rows)
