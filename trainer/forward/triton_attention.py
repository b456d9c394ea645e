"""Our own attention kernel for a GPU, as operators that the compiler can place in a block's graph."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention import Options, Packing


class Tiling(NamedTuple):
    rows: int  # Of queries.
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # A limit lets more programs share a multiprocessor.


class Tilings(NamedTuple):
    attend: Tiling
    queries: Tiling
    keys: Tiling


# By the size of a head, chosen to fit the registers. `benchmarks.attention --tune` times the others.
TILINGS = {
    32: Tilings(Tiling(128, 64, 4, 3), Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3)),
    64: Tilings(Tiling(128, 64, 4, 3), Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(64, 128, 8, 3)),
    256: Tilings(Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 8, 2)),
}
_MOST_PACKED = 4
_ALIGNMENT = 128


def can_attend(size: int, value_size: int, dropout: float) -> bool:
    return size in TILINGS and value_size == size and not dropout


def triton_kernel(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: Options) -> Tensor:
    firsts, ends = spans(packing.boundaries, len(query), options.window)
    return _attend(query, key, value, firsts, ends, options.scale, options.soft_cap)[0]  # type: ignore[no-any-return]


def spans(boundaries: Tensor, tokens: int, window: int | None) -> tuple[Tensor, Tensor]:
    """For each token, the first that it sees, and the first after it that does not see it."""
    at = torch.arange(tokens, dtype=torch.int32, device=boundaries.device)
    following = torch.bucketize(at, boundaries, right=True)
    firsts, ends = boundaries[following - 1], boundaries[following]
    return (firsts, ends) if window is None else (firsts.maximum(at + 1 - window), ends.minimum(at + window))


def launch(name: str, tiling: Tiling, tensors: list[Tensor], scale: float, soft_cap: float | None) -> None:
    """`tensors` begin with the queries, keys and values."""
    from . import triton_kernels  # Triton comes only with torch's builds for GPUs.

    (tokens, heads, size), key_heads = tensors[0].shape, tensors[1].shape[1]
    pack = math.gcd(heads // key_heads, _MOST_PACKED)
    if name == "differentiate_keys":
        programs = math.ceil(tokens / tiling.keys) * key_heads
    else:
        programs = math.ceil(tokens * pack / tiling.rows) * heads // pack
    parts = [part if part.stride(2) == 1 else part.contiguous() for part in tensors[:3]]
    getattr(triton_kernels, name)[(programs,)](
        *(*parts, *tensors[3:], tokens, scale, *(stride for part in parts for stride in part.stride()[:2])),
        *(heads, heads // key_heads, pack, size, soft_cap, tiling.rows, tiling.keys),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
    )


def _results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = query.shape
    filled = (tokens + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    return query.new_empty(query.shape), query.new_empty(heads * filled, dtype=torch.float32)


@torch.library.custom_op("tuneyard::triton_attend", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, firsts: Tensor, ends: Tensor, scale: float, soft_cap: float | None
) -> tuple[Tensor, Tensor]:
    results = _results(query)
    launch("attend", TILINGS[query.shape[2]].attend, [query, key, value, *results, firsts], scale, soft_cap)
    return results


def _gradients(_upstream: Tensor, saved: list[Tensor], *_: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in saved[:3]]


@torch.library.custom_op("tuneyard::triton_attend_backward", mutates_args=())
def _attend_backward(upstream: Tensor, saved: list[Tensor], scale: float, soft_cap: float | None) -> list[Tensor]:
    *parts, firsts, ends, output, log_sums = saved
    tilings, given = TILINGS[output.shape[2]], [upstream.contiguous(), log_sums, torch.empty_like(log_sums)]
    of_query, *of_others = gradients = _gradients(upstream, saved)
    launch("differentiate_queries", tilings.queries, [*parts, output, *given, of_query, firsts], scale, soft_cap)
    launch("differentiate_keys", tilings.keys, [*parts, *given, *of_others, ends], scale, soft_cap)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.soft_cap = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return (*_attend_backward(upstream, list(ctx.saved_tensors), ctx.scale, ctx.soft_cap), None, None, None, None)


_attend.register_fake(_results)
_attend_backward.register_fake(_gradients)
_attend.register_autograd(_differentiate, setup_context=_save)
