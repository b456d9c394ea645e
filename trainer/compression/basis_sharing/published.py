"""The authors' recipe: one rank for each kind of layer, and factors that are fitted to the inputs alone."""

from transformers import PreTrainedModel

from tuneyard.models._layers import Group, Layout

from ...runtime.result_store import ResultStore
from ..calibration import Calibrator, Piece
from ..calibration.blockwise import BlockwiseForward, GramTarget
from .factorisation import factorise, refit
from .groups import by_last_block, install, layers_of, shape_of, side_by_side


def calibrate(calibrator: Calibrator, layout: Layout, *, refits: bool) -> None:
    stages = by_last_block(layout.groups(calibrator.model))
    _factorise(calibrator.part(0, 0.5 if refits else 1), stages)
    if refits:
        _refit(calibrator.part(0.5, 1), stages)


def stored_factors(result_store: ResultStore, group: Group, *, refits: bool) -> Piece:
    return result_store.get(_factors(group)) | (result_store.get(_refitted(group)) if refits else {})


def _factorise(calibrator: Calibrator, stages: dict[int, list[Group]]) -> None:
    model, finished, forward = calibrator.model, calibrator.finished(), BlockwiseForward(calibrator)
    for stop, groups in stages.items():
        missing = [group for group in groups if _factors(group) not in finished]
        targets = {_factors(group): _gram_target(model, group) for group in missing}
        grams, made = forward.measure(stop, targets) if missing else {}, {}
        for group in calibrator.my_share(missing):
            forward.report()
            weights = side_by_side(layers_of(model, group))
            basis, coefficients = factorise(weights, grams[_factors(group)][0], group.rank)
            made[_factors(group)] = {"basis": basis.to(model.dtype), "coefficients": coefficients.to(model.dtype)}
        calibrator.keep(made)
        del grams  # Before the next are made.


def _refit(calibrator: Calibrator, stages: dict[int, list[Group]]) -> None:
    """All inputs are those of the model as it was factorised: no refitted layer is put in it."""
    model, finished, forward = calibrator.model, calibrator.finished(), BlockwiseForward(calibrator)
    for stop, groups in stages.items():
        originals = {_refitted(group): layers_of(model, group) for group in groups}
        factors = {_refitted(group): calibrator.fetch(_factors(group)) for group in groups}
        targets = {}
        for group in groups:
            inputs, _ = shape_of(model, group)
            layers = install(model, group, factors[_refitted(group)])
            if _refitted(group) not in finished:
                targets[_refitted(group)] = GramTarget(layers, inputs, inputs)
        grams, made = forward.measure(stop, targets) if targets else {}, dict[str, Piece]()
        for name in calibrator.my_share(list(targets)):
            forward.report()
            precise = {key: factor.double() for key, factor in factors[name].items()}
            coefficients = refit(side_by_side(originals[name]), grams[name][0], **precise)
            made[name] = {"coefficients": coefficients.to(model.dtype)}
        calibrator.keep(made)
        del grams  # Before the next are made.


def _factors(group: Group) -> str:
    return group.names[0]


def _refitted(group: Group) -> str:
    return f"{group.names[0]}.refitted"


def _gram_target(model: PreTrainedModel, group: Group) -> GramTarget:
    inputs, _ = shape_of(model, group)
    return GramTarget(layers_of(model, group), inputs, inputs)
