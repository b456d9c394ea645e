"""CUDA graphs for decoding. Python takes several times as long to launch a token's kernels as a GPU to run them."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

Function = Callable[..., Tensor]


class Replay:
    """Runs a function plainly, then records it, and from then on replays it.

    Only the inputs' values may change. Whatever else it reads or writes must stay where it is.
    """

    # Every graph takes its memory from the pool of the one before, which would otherwise stay reserved, unused.
    _latest: ClassVar[torch.cuda.CUDAGraph | None] = None

    def __init__(self) -> None:
        self._can_record: bool | None = None
        self._recorded: tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...], Tensor] | None = None

    def __call__(self, function: Function, *inputs: Tensor) -> Tensor:
        if self._can_record is None:
            result, has_waited = _watching_for_waits(function, inputs)
            self._can_record = not has_waited
            return result
        if self._can_record and self._recorded is None:
            try:
                self._record(function, tuple(each.clone() for each in inputs))
            except torch.OutOfMemoryError:  # A graph cannot use the memory that PyTorch keeps for others.
                self._can_record = False
        if self._recorded is None:
            return function(*inputs)
        graph, fixed, result = self._recorded
        for target, given in zip(fixed, inputs, strict=True):
            target.copy_(given)
        graph.replay()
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
