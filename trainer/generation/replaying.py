"""CUDA graphs for decoding, where Python would take longer to launch a token's kernels than a GPU to run them."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from ..forward.kernels import relative_error
from ..runtime.failures import first_line, shortage_behind

Function = Callable[..., Tensor]

_TOLERANCE = 0.01  # They are the same kernels, but cuBLAS may choose others on another stream.


class ReplayError(Exception):
    """The process may be left in the middle of a recording, so the run starts again, without graphs."""


class Replay:
    """Runs a function plainly, then records it, and from then on replays it.

    Only the inputs' values may change. Whatever else it reads or writes must stay where it is, and running it twice
    must do what once does.
    """

    # Every graph takes its memory from the pool of the one before, which would otherwise stay reserved, unused.
    _latest: ClassVar[torch.cuda.CUDAGraph | None] = None

    def __init__(self) -> None:
        self._can_record: bool | None = None
        self._recorded: tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...], Tensor] | None = None
        self._replays = 0

    def __call__(self, function: Function, *inputs: Tensor) -> Tensor:
        if self._can_record is None:
            result, has_waited = _watching_for_waits(function, inputs)
            self._can_record = not has_waited
            return result
        if self._can_record and self._recorded is None:
            try:
                self._record(function, tuple(each.clone() for each in inputs))
            except Exception as error:
                if shortage_behind(error) is None:
                    raise ReplayError(first_line(error)) from error
                self._can_record = False  # A graph cannot use the memory that PyTorch keeps for others.
        if self._recorded is None:
            return function(*inputs)
        graph, fixed, result = self._recorded
        for target, given in zip(fixed, inputs, strict=True):
            target.copy_(given)
        graph.replay()
        self._replays += 1
        # The first inputs that it was not recorded with show whether it has taken something for a constant.
        if self._replays == 2 and relative_error(result, function(*inputs)) > _TOLERANCE:
            raise ReplayError("its results differ from the model's")
        return result.clone()

    def _record(self, function: Function, inputs: tuple[Tensor, ...]) -> None:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which first gives all spare memory back to the driver.
        with torch.cuda.stream(_stream()):
            # Another thread may be copying a checkpoint.
            graph.capture_begin(Replay._latest.pool() if Replay._latest else None, capture_error_mode="thread_local")
            try:
                result = function(*inputs)
            finally:
                graph.capture_end()
                Replay._latest = graph
        self._recorded = graph, inputs, result


@cache
def _stream() -> torch.cuda.Stream:
    """The default one cannot be recorded."""
    return torch.cuda.Stream()


def _watching_for_waits(function: Function, inputs: tuple[Tensor, ...]) -> tuple[Tensor, bool]:
    """A model that waits for a value, as some do to route to their experts, may do something else each time."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = function(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, any("synchronizing CUDA operation" in str(each.message) for each in caught)
