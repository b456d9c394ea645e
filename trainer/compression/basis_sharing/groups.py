"""A group of layers on one basis, as matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tuneyard.models._layers import Group, factorise_layers, weight_matrix

from ..calibration import Piece


def layers_of(model: PreTrainedModel, group: Group) -> list[torch.nn.Module]:
    return [model.get_submodule(name) for name in group.names]


def shape_of(model: PreTrainedModel, group: Group) -> tuple[int, int]:
    """Of its weights side by side: the inputs, and the outputs of all its layers."""
    outputs, inputs = weight_matrix(model.get_submodule(group.names[0])).shape
    return inputs, outputs * len(group.names)


def side_by_side(layers: list[torch.nn.Module]) -> Tensor:
    return torch.cat([weight_matrix(layer).detach() for layer in layers]).T.double()


def by_last_block(groups: Iterable[Group]) -> dict[int, list[Group]]:
    """In runs of blocks that no group reaches out of, each under the number of the block after it."""
    groups = list(groups)
    stops = sorted({group.blocks.stop for group in groups} - {inner for group in groups for inner in group.blocks[1:]})
    return {
        stop: [group for group in groups if start < group.blocks.stop <= stop]
        for start, stop in zip([0, *stops], stops, strict=False)
    }


@torch.no_grad()
def install(model: PreTrainedModel, group: Group, factors: Piece) -> list[torch.nn.Module]:
    layers = factorise_layers(model, group)
    assert layers[0].basis is not None
    layers[0].basis.copy_(factors["basis"])
    for layer, coefficients in zip(layers, factors["coefficients"].chunk(len(layers), dim=1), strict=True):
        layer.coefficients.weight.copy_(coefficients.T)
    return list(layers)
