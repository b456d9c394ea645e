"""Going on without the compiler or an optional kernel that has failed.

After the start, that means a restart from the last checkpoint. A rank that changed its path alone would hand ZeRO its
gradients in another order than its peers, and have them summed with the wrong ones.
"""

import logging
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, Failure
from tuneyard.core.runs import Failed, FastPath, WarningCode

from .failures import first_line

log = logging.getLogger(__name__)


class _Suspect(NamedTuple):
    name: str
    remedy: str
    signs: tuple[str, ...]  # In a traceback.


_SLOWER_ATTENTION = "The job goes on with another attention kernel, which may be slower"
_COMPILER_SIGNS = ("/_inductor/", "/_aot_autograd/", "/triton/", "in compile_wrapper", "torch._dynamo.exc.")
# A kernel that runs inside a compiled block shows the signs of both. The one that is cheaper to do without is first.
_SUSPECTS = {
    FastPath.CUDA_GRAPHS: _Suspect(
        "A CUDA graph", "The job goes on generating without graphs, which is slower", ("ReplayError",)
    ),
    FastPath.TRITON_ATTENTION: _Suspect("Tuneyard's attention kernel", _SLOWER_ATTENTION, ("/triton_attention.py",)),
    FastPath.FLASH_ATTN: _Suspect("flash-attn", _SLOWER_ATTENTION, ("/flash_attn/", "FlashAttention")),
    FastPath.FP8: _Suspect("Multiplying in fp8", "The job goes on in bf16", ("/torchao/", "scaled_mm")),
    FastPath.BITSANDBYTES: _Suspect(
        "bitsandbytes", "The job goes on unpacking its 4-bit weights without it, which is slower", ("/bitsandbytes/",)
    ),
    FastPath.COMPILE: _Suspect("Compiling", "The job goes on uncompiled, which is slower", _COMPILER_SIGNS),
    FastPath.TORCH_ATTENTION: _Suspect(
        "PyTorch's attention kernel", _SLOWER_ATTENTION, ("_flash_attention", "FlashAttention")
    ),
}
# What a faulty kernel leaves on a GPU. It is reported by whatever call comes next, so the traceback names no one.
_KERNEL_FAULTS = ("illegal memory access", "misaligned address", "illegal instruction", "no kernel image")


@dataclass
class FastPaths:
    """Which of them this rank uses, and which an earlier attempt saw fail."""

    _avoided: Collection[FastPath] = ()
    _warn: Callable[[WarningCode, str], None] = lambda _, message: log.warning("%s", message)
    _in_use: set[FastPath] = field(default_factory=set)

    def begin(self, avoided: Collection[FastPath], warn: Callable[[WarningCode, str], None]) -> None:
        self._avoided, self._warn, self._in_use = avoided, warn, set()

    def allows(self, path: FastPath) -> bool:
        return path not in self._avoided

    def take(self, path: FastPath) -> bool:
        """Whether it may be used. If so, it is a suspect from now on."""
        if self.allows(path):
            self._in_use.add(path)
        return self.allows(path)

    def report(self, path: FastPath, cause: str) -> str:
        suspect = _SUSPECTS[path]
        message = f"{suspect.name} failed ({cause}). {suspect.remedy}. See {runs.LOG}, and run `tuneyard doctor` there."
        self._warn(WarningCode.NOT_COMPILED if path is FastPath.COMPILE else WarningCode.KERNEL_FALLBACK, message)
        return message

    def with_fallback(self, failure: Failure, error: Exception) -> Failed:
        """If a fast path is to blame for a failure, ask for a restart without it."""
        # The disk that is full may be the compiler's own.
        path = self._culprit(error) if failure.code in (ErrorCode.TRAINER_CRASHED, ErrorCode.DISK_FULL) else None
        if path is None:
            return Failed(failure=failure)
        message = self.report(path, first_line(error))
        return Failed(failure=Failure(code=ErrorCode.KERNEL_FAILED, message=message), avoid=path)

    def _culprit(self, error: Exception) -> FastPath | None:
        in_use = [path for path in _SUSPECTS if path in self._in_use]
        if any(fault in str(error) for fault in _KERNEL_FAULTS):
            # Generated kernels are the least tried.
            return FastPath.COMPILE if FastPath.COMPILE in in_use else next(iter(in_use), None)
        text = "".join(traceback.format_exception(error))
        return next((path for path in in_use if any(sign in text for sign in _SUSPECTS[path].signs)), None)


# A process is one rank of one run, and the compiler's and the kernels' own state is as global as this.
fast_paths = FastPaths()
