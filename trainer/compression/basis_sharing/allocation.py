"""Dealing out parameters between groups, each to where it saves the most loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_BISECTIONS = 64
_PRICES = (1e-100, 1e100)


class Demand(NamedTuple):
    losses: Tensor  # What leaving out each direction would add to the loss, falling.
    inputs: int
    outputs: int  # Of all the group's layers.

    def parameters(self, rank: int | None) -> int:
        return self.inputs * self.outputs if rank is None else rank * (self.inputs + self.outputs)


def allocate(demands: Sequence[Demand], budget: int, step: int) -> list[int | None]:
    """Ranks in multiples of `step`, with None for a group that stays whole. The budget must allow `step` to each."""
    menus = [_menu(demand, step) for demand in demands]
    ranks = _at_the_lowest_price(menus, budget)
    # A whole group is a large step, and can leave much of the budget. The others share that.
    narrowed = [menu.of_the_kind(rank) for menu, rank in zip(menus, ranks, strict=True)]
    return _at_the_lowest_price(narrowed, budget)


class _Menu(NamedTuple):
    ranks: list[int | None]  # Rising, and None last.
    losses: Tensor
    parameters: Tensor

    def of_the_kind(self, rank: int | None) -> "_Menu":
        part = slice(-1, None) if rank is None else slice(-1)
        return _Menu(self.ranks[part], self.losses[part], self.parameters[part])


def _menu(demand: Demand, step: int) -> _Menu:
    lost = demand.losses.double().cpu().flip(0).cumsum(0).flip(0).tolist()
    ranks = [rank for rank in range(step, len(lost), step) if demand.parameters(rank) < demand.parameters(None)]
    columns = [*(lost[rank] for rank in ranks), 0], [demand.parameters(rank) for rank in [*ranks, None]]
    return _Menu([*ranks, None], *torch.tensor(columns, dtype=torch.float64))


def _at_the_lowest_price(menus: list[_Menu], budget: int) -> list[int | None]:
    """At a price for each parameter, a group takes what costs least in all. The price rises until the budget holds."""

    def chosen(price: float) -> list[int]:
        return [int((menu.losses + price * menu.parameters).argmin()) for menu in menus]

    low, high = _PRICES
    for _ in range(_BISECTIONS):
        price = math.sqrt(low * high)
        spent = sum(int(menu.parameters[at]) for menu, at in zip(menus, chosen(price), strict=True))
        low, high = (price, high) if spent > budget else (low, price)
    return [menu.ranks[at] for menu, at in zip(menus, chosen(high), strict=True)]
