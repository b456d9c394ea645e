"""Layers that compute `(x @ basis) @ coefficients + bias`, with one basis for several blocks."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import cycle
from typing import Any, Self

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

# Version 1 has one `rank` for each projection.
FORMAT_VERSION = 2


def weight_matrix(layer: Any) -> torch.Tensor:
    """A linear layer's weight as `[outputs, inputs]`. GPT-2's layers store it the other way round."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # type: ignore[no-any-return]


class BasisLinear(nn.Module):
    """The first layer of a group owns the basis, so that it is saved once. The others borrow it."""

    def __init__(self, replaced: nn.Module, rank: int, owner: "BasisLinear | None") -> None:
        super().__init__()
        weight = weight_matrix(replaced)
        self.out_features, self.in_features = weight.shape
        self.coefficients = nn.Linear(rank, self.out_features, bias=False, device=weight.device, dtype=weight.dtype)
        self.coefficients.bias = replaced.bias  # type: ignore[assignment]
        # In a tuple, or the owner would become a child of this layer.
        self._owner: tuple[BasisLinear, ...] = () if owner is None else (owner,)
        self.basis: nn.Parameter | None
        self.register_parameter("basis", None)
        if owner is None:
            self.basis = nn.Parameter(weight.new_empty(self.in_features, rank).normal_(std=self.in_features**-0.5))

    def tie(self, tied: bool) -> None:
        """Hold a borrowed basis as this layer's own parameter too, which sharded training needs and saving refuses."""
        for owner in self._owner:
            self.basis = owner.basis if tied else None

    def _basis(self) -> torch.Tensor:
        return self._owner[0]._basis() if self.basis is None else self.basis

    @property
    def weight(self) -> torch.Tensor:
        """The dense `[outputs, inputs]` weight that the factors stand for."""
        return self.coefficients.weight @ self._basis().T

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # A device map may put the owner's block elsewhere.
        return self.coefficients(inputs @ self._basis().to(inputs.device))  # type: ignore[no-any-return]


def tie_bases(model: nn.Module, tied: bool) -> None:
    for module in model.modules():
        if isinstance(module, BasisLinear):
            module.tie(tied)


@dataclass(frozen=True)
class Projection:
    layers_per_basis: int
    ranks: list[int | None]  # Of each group, or one for all. None leaves a group's layers whole.


@dataclass(frozen=True)
class Group:
    """The layers on one basis."""

    path: str
    blocks: range
    names: list[str]
    rank: int


@dataclass(frozen=True)
class Layout:
    """Which layers are factorised. It is `basis_sharing` in an export's configuration."""

    blocks: str  # The path of the list of blocks.
    projections: dict[str, Projection]  # By path within a block.

    def to_config(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_config(cls, stored: dict[str, Any]) -> Self:
        if stored["format_version"] not in (1, FORMAT_VERSION):
            raise ValueError("This model was written by a newer release of Tuneyard. Upgrade it to load the model.")
        projections = {
            path: Projection(
                each["layers_per_basis"], [each["rank"]] if stored["format_version"] == 1 else each["ranks"]
            )
            for path, each in stored["projections"].items()
        }
        return cls(stored["blocks"], projections)

    def _runs(self, model: nn.Module) -> Iterator[tuple[str, range, list[str], int | None]]:
        count = len(list(model.get_submodule(self.blocks).children()))
        for path, projection in self.projections.items():
            for first, rank in zip(range(0, count, projection.layers_per_basis), cycle(projection.ranks)):
                blocks = range(first, min(first + projection.layers_per_basis, count))
                yield path, blocks, [f"{self.blocks}.{block}.{path}" for block in blocks], rank

    def groups(self, model: nn.Module) -> Iterator[Group]:
        """Those that are factorised."""
        for path, blocks, names, rank in self._runs(model):
            if rank is not None:
                outputs, inputs = weight_matrix(model.get_submodule(names[0])).shape
                # A short last group may not have the rank that a full one is given.
                yield Group(path, blocks, names, min(rank, inputs, outputs * len(names)))

    def whole_layers(self, model: nn.Module) -> list[str]:
        return [name for _, _, names, rank in self._runs(model) if rank is None for name in names]


def factorise_layers(model: nn.Module, group: Group) -> list[BasisLinear]:
    """Replace a group's layers. The biases are kept; the factors are yet to be filled in."""
    layers: list[BasisLinear] = []
    for name in group.names:
        layers.append(BasisLinear(model.get_submodule(name), group.rank, layers[0] if layers else None))
        model.set_submodule(name, layers[-1])
    return layers
