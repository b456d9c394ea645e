"""How a block's linear layers hang together, found by watching a forward pass, so that it holds for any family."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tuneyard.models._layers import weight_matrix

from ...modeling.structure import blocks
from .blockwise import first

# Well above what bf16 rounds away, and below what a norm or a factor on a layer's output would make.
_MISMATCH = 0.2


class Wiring(NamedTuple):
    stages: list[list[str]]  # In the order in which they run. The layers of a stage are given the same tensor.
    writers: list[str]  # The block's output is its input plus their outputs. Empty, if it is not so.


@torch.no_grad()
def find_wiring(model: PreTrainedModel, layers: Mapping[str, torch.nn.Module], ids: Tensor) -> list[Wiring]:
    """For each block. Layers that `ids` do not reach are left out, as are grouped ones, which are no one matrix."""
    found: dict[torch.nn.Module, Wiring] = {}
    calls: dict[str, tuple[Tensor, Tensor]] = {}
    entering: list[Tensor] = []

    def note(name: str, layer: torch.nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        if weight_matrix(layer).shape == (output.shape[-1], given[0].shape[-1]):
            calls.setdefault(name, (given[0], output.clone()))

    def begin(_: torch.nn.Module, given: tuple[Tensor, ...]) -> None:
        calls.clear()
        entering[:] = [each.clone() for each in given[:1]]

    def end(block: torch.nn.Module, _: object, output: Any) -> None:
        stages: list[list[str]] = []
        for name, (given, _output) in calls.items():
            if not stages or given is not calls[stages[-1][0]][0]:
                stages.append([])
            stages[-1].append(name)
        lone = {stage[0]: calls[stage[0]][1] for stage in stages if len(stage) == 1}
        found[block] = Wiring(stages, _writers(lone, entering[0], first(output)) if entering else [])

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        for block in blocks(model):
            hooks.enter_context(block.register_forward_pre_hook(begin))
            hooks.enter_context(block.register_forward_hook(end))
        model(input_ids=ids[None], use_cache=False)
    return [found.get(block, Wiring([], [])) for block in blocks(model)]


def _writers(outputs: dict[str, Tensor], before: Tensor, after: Tensor) -> list[str]:
    alike = {name: each for name, each in outputs.items() if each.numel() == before.numel() == after.numel()}
    if not alike:
        return []
    added = torch.stack([each.reshape_as(after).float() for each in alike.values()]).sum(0)
    mismatch = (after.float() - before.reshape_as(after).float() - added).norm(dim=-1) / added.norm(dim=-1)
    return list(alike) if mismatch.median() < _MISMATCH else []
