"""Measuring what layers are given, a few blocks at a time, so that only their statistics are held."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...modeling.structure import blocks
from . import Calibrator
from .grams import gram_of


def input_gram(inputs: Tensor, group_size: int) -> Tensor:
    """X'X over all tokens, for each run of `group_size` inputs: `[groups, group_size, group_size]`."""
    return gram_of(inputs.reshape(-1, inputs.shape[-1] // group_size, group_size).transpose(0, 1))


@dataclass(frozen=True)
class GramTarget:
    """Layers whose inputs are summed into one Gram matrix."""

    layers: Sequence[torch.nn.Module]
    inputs: int
    group_size: int


class ReachedError(Exception):
    """Ends a forward pass after what is of interest."""


class HiddenStates:
    """For each of a rank's examples, what the blocks that it has passed made of it. They are kept on the host."""

    def __init__(self, calibrator: Calibrator) -> None:
        self._model, self._device, self._examples = calibrator.model, calibrator.ranks.device, calibrator.examples
        self._blocks = blocks(calibrator.model)
        self._outputs: list[Any] = [None] * len(self._examples)
        self._passed = [0] * len(self._examples)

    def of(self, example: int) -> Tensor | None:
        output = self._outputs[example]
        return None if output is None else first(output).to(self._device)

    @torch.no_grad()
    def advance(self, example: int, until: int, *, stays: bool = False) -> None:
        """Go on up to block `until`. If the example `stays` where it was, a hook may end it early by `ReachedError`.

        The model itself prepares each block's masks and positions, which differ by family and even by block.
        """
        if self._passed[example] == until:
            return
        earlier = _copied(self._outputs[example], self._device)

        def stop(_module: torch.nn.Module, _arguments: object, output: Any) -> None:
            if not stays:
                self._outputs[example], self._passed[example] = _copied(output, torch.device("cpu")), until
            raise ReachedError

        with ExitStack() as restore, suppress(ReachedError):
            for skipped in self._blocks[: self._passed[example]]:
                skipped.forward = lambda *_, **__: earlier
                restore.callback(delattr, skipped, "forward")
            restore.enter_context(self._blocks[until - 1].register_forward_hook(stop))
            self._model(input_ids=self._examples[example].to(self._device)[None], use_cache=False)


class BlockwiseForward:
    """One forward pass, which stops between blocks."""

    def __init__(self, calibrator: Calibrator) -> None:
        self._calibrator = calibrator
        self._states = HiddenStates(calibrator)
        self._position, self._count = 0, len(blocks(calibrator.model))

    def report(self, blocks_ahead: float = 0) -> None:
        self._calibrator.progress((self._position + blocks_ahead) / self._count)

    def measure(self, until: int, targets: Mapping[str, GramTarget]) -> dict[str, Tensor]:
        """Go on up to block `until`, and return each target's float64 Grams over all ranks' examples. Collective."""
        calibrator, device = self._calibrator, self._calibrator.ranks.device
        grams = {
            name: torch.zeros(
                target.inputs // target.group_size, *[target.group_size] * 2, device=device, dtype=torch.float64
            )
            for name, target in targets.items()
        }
        latest: list[Tensor] = []

        def add(name: str, _: torch.nn.Module, arguments: tuple[Tensor, ...]) -> None:
            # Queries, keys and values are given the very same tensor, as are the gate and the up projection.
            if not latest or latest[0] is not arguments[0] or latest[1].shape != grams[name].shape:
                latest[:] = arguments[0], input_gram(arguments[0], targets[name].group_size)
            grams[name] += latest[1]

        with ExitStack() as hooks:
            for name, target in targets.items():
                for layer in target.layers:
                    hooks.enter_context(layer.register_forward_pre_hook(partial(add, name)))
            for example in range(count := len(calibrator.examples)):
                self.report((until - self._position) * example / count)
                self._states.advance(example, until)
        self._position = until
        return {name: calibrator.ranks.sum(gram) for name, gram in grams.items()}


def first(output: Any) -> Tensor:
    """The hidden states in a block's output."""
    return output if isinstance(output, Tensor) else output[0]


def _copied(output: Any, device: torch.device) -> Any:
    """Some blocks add to their input in place, and one may be run twice."""
    if isinstance(output, tuple | list):
        return type(output)(_copied(part, device) for part in output)
    return output.to(device, copy=True) if isinstance(output, Tensor) else output
