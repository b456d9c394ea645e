"""Compressing layers in the order in which they run, so that each makes up for the errors of those before it.

Every example passes through the original and through the model as it is compressed so far. A layer is then fitted to
give, from its inputs in the second, its outputs in the first. One that adds to the residual stream is also to remove
the error that the stream has gathered.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tuneyard.models._layers import weight_matrix

from . import Calibrator, Piece
from .blockwise import HiddenStates, ReachedError
from .grams import damp, gram_of
from .wiring import Wiring, find_wiring

_PROBE_TOKENS = 16
# Much less fits the calibration text at the cost of all other text, and much more fits neither.
_DAMPING = 3


class Fitter(Protocol):
    """Weights are `[outputs, inputs]`. Each layer's piece is stored under the layer's name."""

    def prepare(self, stage: list[str]) -> None:
        """Called on every rank, before a stage's layers are fitted or read back."""

    def fit(self, wanted: dict[str, Tensor], gram: Tensor) -> dict[str, Piece]:
        """For each layer, the nearest that it can come to the `wanted` weight, on inputs with this X'X."""

    def weight(self, name: str, piece: Piece) -> Tensor:
        """What the compressed layer computes with."""


class _Call(NamedTuple):
    given: Tensor
    output: Tensor


@torch.no_grad()
def fit_in_order(calibrator: Calibrator, layers: Mapping[str, torch.nn.Module], fitter: Fitter) -> None:
    """`layers` must be given every token, as experts are not. Collective."""
    probe = calibrator.all_examples[0][:_PROBE_TOKENS].to(calibrator.ranks.device)
    wirings, finished = find_wiring(calibrator.model, layers, probe), calibrator.finished()
    models = _BothModels(calibrator, layers)
    for index, wiring in enumerate(wirings):
        block = calibrator.part(index / len(wirings), (index + 1) / len(wirings))
        for number, stage in enumerate(wiring.stages):
            part = block.part(number / len(wiring.stages), (number + 1) / len(wiring.stages))
            fitter.prepare(stage)
            if missing := [name for name in stage if name not in finished]:
                gram, shortfalls = models.measure(part, wiring, stage)
                own = {name: shortfalls[name] for name in calibrator.my_share(missing)}
                calibrator.keep(fitter.fit(_corrected(layers, gram, own), gram) if own else {})
                finished.update(missing)
                del gram, shortfalls, own
            for name in stage:
                models.compress(name, fitter.weight(name, calibrator.fetch(name)))
        block.progress(1)
        models.leave_block()


def _corrected(layers: Mapping[str, torch.nn.Module], gram: Tensor, shortfalls: dict[str, Tensor]) -> dict[str, Tensor]:
    """By ridge regression, with the original's weights as the prior."""
    factor = torch.linalg.cholesky(gram)
    return {name: weight_matrix(layers[name]) + each.cholesky_solve(factor).T for name, each in shortfalls.items()}


class _BothModels:
    """They are one model, whose current block has two sets of weights."""

    def __init__(self, calibrator: Calibrator, layers: Mapping[str, torch.nn.Module]) -> None:
        self._calibrator, self._layers = calibrator, layers
        self._original, self._compressed = HiddenStates(calibrator), HiddenStates(calibrator)
        self._weights: dict[str, Tensor] = {}  # The compressed ones, laid out as the layers' own.
        self._block = 0

    def compress(self, name: str, weight: Tensor) -> None:
        own = self._layers[name].get_parameter("weight")
        is_transposed = weight_matrix(self._layers[name]) is not own
        self._weights[name] = torch.empty_like(own).copy_(weight.T if is_transposed else weight)

    @contextmanager
    def _as_compressed(self) -> Iterator[None]:
        with ExitStack() as restore:
            for name, weight in self._weights.items():
                parameter = self._layers[name].get_parameter("weight")
                restore.callback(setattr, parameter, "data", parameter.data)
                parameter.data = weight
            yield

    def leave_block(self) -> None:
        self._block += 1
        for example in range(len(self._calibrator.examples)):
            self._original.advance(example, self._block)
            with self._as_compressed():
                self._compressed.advance(example, self._block)
        self._weights.clear()

    def measure(self, part: Calibrator, wiring: Wiring, stage: list[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """The damped X'X, and for each layer X'E, where E is what its outputs lack. Collective."""
        # In float64, the sums are the same however the examples are dealt. Rounding would magnify any difference.
        zeros = partial(torch.zeros, dtype=torch.float64, device=part.ranks.device)
        shortfalls = {name: zeros(weight_matrix(self._layers[name]).T.shape) for name in stage}
        gram = zeros([len(shortfalls[stage[0]])] * 2)
        is_writer = stage[0] in wiring.writers
        watched = wiring.writers[: wiring.writers.index(stage[0]) + 1] if is_writer else stage
        for example in range(count := len(part.examples)):
            part.progress(example / count)
            drift = self._drift(example) if is_writer else None  # Before the original moves on.
            # The original has no more to wait for after the last stage, and so goes on to the block's end.
            wanted = self._watch(self._original, example, watched, stops=stage is not wiring.stages[-1])
            with self._as_compressed():
                seen = self._watch(self._compressed, example, watched, stops=True)
            if len(seen) < len(watched):  # Some layers wait for an example that is long enough.
                continue
            errors = {name: wanted[name].output - seen[name].output for name in watched}
            if is_writer:
                gathered = [] if drift is None else [drift.reshape_as(errors[stage[0]])]
                errors = {stage[0]: torch.stack([*gathered, *errors.values()]).sum(0)}
            gram += gram_of(inputs := seen[stage[0]].given)
            for name, error in errors.items():
                shortfalls[name] += inputs.T @ error  # It only corrects, so the model's precision is enough.
        precise = torch.promote_types(part.model.dtype, torch.float32)
        shortfalls = {name: part.ranks.sum(each).to(precise) for name, each in shortfalls.items()}
        return damp(part.ranks.sum(gram).to(precise), part.tokens, _DAMPING), shortfalls

    def _drift(self, example: int) -> Tensor | None:
        """What the residual stream lacks on entering the block. None in the first, whose inputs are the same."""
        wanted, seen = self._original.of(example), self._compressed.of(example)
        return None if wanted is None or seen is None else wanted - seen

    def _watch(self, states: HiddenStates, example: int, names: list[str], *, stops: bool) -> dict[str, _Call]:
        calls: dict[str, _Call] = {}

        def note(name: str, _: torch.nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
            calls.setdefault(name, _Call(given[0].flatten(0, -2), output.flatten(0, -2).clone()))
            if stops and len(calls) == len(names):
                raise ReachedError

        with ExitStack() as hooks:
            for name in names:
                hooks.enter_context(self._layers[name].register_forward_hook(partial(note, name)))
            states.advance(example, self._block + 1, stays=stops)
        return calls
