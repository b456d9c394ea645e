"""Two ways to hold less of a long example, beyond recomputing its blocks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

MLP_TILES = 8  # With more, the MLP's memory would be lost among the rest, and bf16 would round more sums.


def tile_mlps(blocks: Iterable[Any]) -> None:
    """Each MLP takes its tokens a part at a time, and recomputes each part in the backward pass."""
    for block in blocks:
        block.mlp.forward = partial(_in_tiles, block.mlp.forward)


def _in_tiles(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    # Autograd sums the tiles' gradients before ZeRO's hooks see any, so ranks need not agree on their number.
    run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    return torch.cat([run(tile) for tile in hidden.chunk(MLP_TILES, dim=-2)], dim=-2)


def offload_inputs(blocks: Iterable[torch.nn.Module]) -> None:
    """What a checkpointed block keeps for its recomputation waits on the host. Call it after compiling."""
    for block in blocks:
        block.forward = partial(_with_input_on_host, block.forward)


def _with_input_on_host(forward: Callable[..., Any], hidden: Tensor, *others: Any, **options: Any) -> Any:
    # transformers' own offload lies inside the compiled function. From outside, the weights must be told apart.
    address = hidden.data_ptr()

    def pack(saved: Tensor) -> tuple[Tensor, torch.device]:
        # Pinned memory would be rounded up to a power of two, for a copy that is short beside such attention.
        return saved.detach().to("cpu", copy=True) if saved.data_ptr() == address else saved, saved.device

    def unpack(packed: tuple[Tensor, torch.device]) -> Tensor:
        return packed[0].to(packed[1])

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return forward(hidden, *others, **options)
