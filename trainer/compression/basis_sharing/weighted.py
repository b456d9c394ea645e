"""The default recipe: factors that keep what the loss depends on, and each group's rank by what it is worth."""

import json
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tuneyard.models._layers import Group, Layout

from ...runtime.result_store import ResultStore
from ..calibration import Calibrator, Piece, T
from ..calibration.memory import backward_bytes, widths_of
from ..calibration.sequential import fit_in_order
from .allocation import Demand, allocate
from .factorisation import refit
from .groups import by_last_block, shape_of
from .sensitivity import Sensitivity, measure

_LAYOUT = "layout"
# A GPU multiplies much faster at multiples of 8. A small model cannot afford such steps.
_STEP, _STEPS_FROM = 8, 64
# The refit runs every block several times, and gains little from more text.
REFIT_TOKENS, _REFIT_EXAMPLES, _WIDEST_STRIDE = 512, 64, 4
_USABLE = 0.7  # Of the free memory.


def calibrate(calibrator: Calibrator, even: Layout, chosen: Layout | None, *, refits: bool) -> Layout:
    """`even` is the published layout, whose size is the budget. A run that has trained has `chosen` its own."""
    model, store, groups = calibrator.model, calibrator.result_store, list(even.groups(calibrator.model))
    drafts, midway = calibrator.for_drafts(), 0.6 if refits else 0.95
    _draft(drafts.part(0, midway), groups)

    def settle() -> Layout:
        if _LAYOUT not in store.names():
            text = json.dumps((chosen or _allocate(drafts, even)).to_config())
            store.put(_LAYOUT, {"json": torch.tensor(list(text.encode()), dtype=torch.uint8)})
        _cut(drafts.result_store, list(stored_layout(store).groups(model)), store)
        return stored_layout(store)

    layout = calibrator.ranks.from_main(settle)
    if refits:
        layers = {name: model.get_submodule(name) for group in groups for name in group.names}
        shorter = replace(calibrator, all_examples=[ids[:REFIT_TOKENS] for ids in for_refit(calibrator.all_examples)])
        fit_in_order(shorter.part(midway, 1), layers, _Refitter(calibrator, list(layout.groups(model))))
    return layout


def for_refit(examples: list[T]) -> list[T]:
    return examples[:: min(_WIDEST_STRIDE, max(1, len(examples) // _REFIT_EXAMPLES))]


def stored_layout(result_store: ResultStore) -> Layout:
    """It is a piece like the others, so that it is checked and copied as they are."""
    return Layout.from_config(json.loads(result_store.get(_LAYOUT)["json"].numpy().tobytes()))


def stored_factors(result_store: ResultStore, group: Group, *, refits: bool) -> Piece:
    factors = result_store.get(_factors(group))
    if refits:
        factors["coefficients"] = torch.cat([result_store.get(name)["coefficients"] for name in group.names], 1)
    return factors


def _factors(group: Group) -> str:
    return f"{group.names[0]}.factors"


def _draft(drafts: Calibrator, groups: list[Group]) -> None:
    """Factorise every group at every rank. It takes one pass over the examples if the sums of all groups fit."""
    model, finished = drafts.model, drafts.finished()
    missing = [group for group in groups if _factors(group) not in finished]
    room, longest = _USABLE * drafts.free_bytes, max(map(len, drafts.all_examples))
    recomputes = backward_bytes(widths_of(model), longest, recomputes=False) > room / 2
    passes = _in_passes(model, missing, room - backward_bytes(widths_of(model), longest, recomputes=recomputes))
    for number, watched in enumerate(passes):
        part = drafts.part(number / len(passes), (number + 1) / len(passes))
        found = measure(part.part(0, 0.9), watched, recomputes=recomputes)
        for done, stage in enumerate(stages := by_last_block(watched).values()):
            part.progress(0.9 + 0.1 * done / len(stages))
            own = drafts.my_share(stage)
            drafts.keep({_factors(group): found[group.names[0]].factorise(drafts.tokens) for group in own})
        del found


def _in_passes(model: PreTrainedModel, groups: list[Group], room: float) -> list[list[Group]]:
    passes: list[list[Group]] = []
    for stage in by_last_block(groups).values():
        if not passes or sum(Sensitivity.bytes_of(model, group) for group in passes[-1] + stage) > room:
            passes.append([])
        passes[-1] += stage
    return passes


def _allocate(drafts: Calibrator, even: Layout) -> Layout:
    groups = list(even.groups(drafts.model))
    demands = [
        Demand(drafts.result_store.get(_factors(group))["losses"].clone(), *shape_of(drafts.model, group))
        for group in groups
    ]
    budget = sum(demand.parameters(group.rank) for demand, group in zip(demands, groups, strict=True))
    ranks = allocate(demands, budget, _STEP if min(group.rank for group in groups) >= _STEPS_FROM else 1)
    projections = {
        path: replace(each, ranks=[rank for group, rank in zip(groups, ranks, strict=True) if group.path == path])
        for path, each in even.projections.items()
    }
    return replace(even, projections=projections)


def _cut(drafts: ResultStore, groups: list[Group], result_store: ResultStore) -> None:
    finished = result_store.names()
    for group in groups:
        if _factors(group) not in finished:
            draft = drafts.get(_factors(group))
            cut = {"basis": draft["basis"][:, : group.rank], "coefficients": draft["coefficients"][: group.rank]}
            result_store.put(_factors(group), cut)


@dataclass
class _Refitter:
    """The bases stay. A layer that was left whole is corrected too."""

    calibrator: Calibrator
    groups: list[Group]
    _factors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # Of the stage's layers.

    def prepare(self, stage: list[str]) -> None:
        self._factors = {}
        for group in self.groups:
            if not set(stage).isdisjoint(group.names):
                factors = self.calibrator.fetch(_factors(group))
                own = factors["coefficients"].chunk(len(group.names), 1)
                self._factors |= {name: (factors["basis"], each) for name, each in zip(group.names, own, strict=True)}

    def fit(self, wanted: dict[str, Tensor], gram: Tensor) -> dict[str, Piece]:
        return {name: self._fit(name, weight, gram) for name, weight in wanted.items()}

    def _fit(self, name: str, wanted: Tensor, gram: Tensor) -> Piece:
        dtype = self.calibrator.model.dtype
        if name not in self._factors:
            return {"weight": wanted.to(dtype)}
        factors = (each.double() for each in self._factors[name])
        return {"coefficients": refit(wanted.T.double(), gram.double(), *factors).to(dtype)}

    def weight(self, name: str, piece: Piece) -> Tensor:
        return piece["weight"] if "weight" in piece else (self._factors[name][0] @ piece["coefficients"]).T
