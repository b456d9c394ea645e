"""The checks of `tuneyard doctor` that need torch, and what they find. `trainer/doctor/` has their code."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from pydantic import BaseModel, Field


class Verdict(StrEnum):
    """From the best to the worst."""

    SKIPPED = "skipped"
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


class Finding(BaseModel):
    verdict: Verdict
    detail: str = Field(description="The figure, why it was skipped, or what is wrong.")
    fix: str | None = None  # From a check, None means its usual fix, and empty that `detail` has it.
    stops_training: bool = Field(default=False, description="Jobs would fail here, or give wrong results.")


class Result(Finding):
    check: str
    seconds: float = 0

    @property
    def explanation(self) -> str:
        return f"{self.detail.removesuffix('.')}. {self.fix or ''}".strip()

    @classmethod
    def of(cls, check: str, finding: Finding, seconds: float = 0) -> Self:
        return cls(check=check, seconds=round(seconds, 2), **finding.model_dump())


class CheckRequest(BaseModel):
    """A line to a checking process, which answers with a `CheckReply`."""

    check: str
    passed: list[str]


class CheckReply(BaseModel):
    finding: Finding | None = None
    error: str | None = None  # It raised, after which neither CUDA nor the process group can be trusted.


@dataclass(frozen=True)
class Check:
    name: str
    fix: str
    is_short: bool = True  # A GPU worker runs these when it starts.
    is_optional: bool = False  # A job goes on without it if it cannot run.
    is_collective: bool = False
    seconds: float = 120


_REPORT = "Try the versions in constraints.txt and another GPU, and report this."
_COMPILER_FIX = "Install gcc, g++ and Python's headers, or set resources.compile to false."

# A process can do no other check until it has passed these.
PREREQUISITES = (
    Check("device", "Repair the driver or torch, or leave the GPU out of CUDA_VISIBLE_DEVICES.", is_collective=True),
    Check("libraries", "Reinstall: pip install '.[worker]' -c constraints.txt", is_collective=True, seconds=300),
)
COMPILER = Check("compiler", _COMPILER_FIX, is_optional=True, seconds=300)
COMPILED_BLOCKS = Check("compiled blocks", _COMPILER_FIX, is_short=False, is_optional=True, seconds=600)
CHECKS = (
    *PREREQUISITES,
    Check("packing", _REPORT),
    Check("padding", _REPORT),
    Check("shared prefixes", _REPORT),
    Check("trimmed last block", _REPORT),
    Check("head: cross-entropy", _REPORT),
    Check("head: GEM", _REPORT),
    Check("head: distillation", _REPORT),
    Check(
        "collectives",
        "Give a container more shared memory (--shm-size). If NCCL_P2P_DISABLE=1 cures it, turn off PCI ACS or the "
        "IOMMU. NCCL_DEBUG=INFO shows more.",
        is_collective=True,
    ),
    Check("transport", "NCCL_DEBUG=INFO shows more.", is_optional=True, is_collective=True),
    Check("attention: triton", _COMPILER_FIX, is_short=False, is_optional=True),
    Check("attention: flash_attn", "Build flash-attn against this torch, or uninstall it.", is_optional=True),
    Check("attention: torch", "Install flash-attn, or the torch in constraints.txt.", is_optional=True),
    COMPILER,
    COMPILED_BLOCKS,
    # On a GPU these are compiled too, once that has been seen to work.
    Check("gradient checkpointing", _REPORT, seconds=300),
    Check("optimizer step", _REPORT, is_collective=True, seconds=600),
    Check("fp8", 'Set training.precision to "bf16".', is_short=False, is_optional=True, seconds=300),
    Check("4-bit base", "Reinstall bitsandbytes for this CUDA.", is_short=False, is_optional=True, seconds=300),
    Check("speed", "Try again while no job runs.", is_short=False, is_optional=True, is_collective=True, seconds=600),
)
# The optional ones come last, so that it is they that go without if time runs out.
SHORT_CHECKS = tuple(sorted((check for check in CHECKS if check.is_short), key=lambda check: check.is_optional))
