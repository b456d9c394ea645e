"""Each idea for speed: the same steps with and without it, compared in speed, losses and gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple

from benchmarks.bench import Result
from benchmarks.kit.findings import Finding, Item, check, describe, largest_gap, speed
from benchmarks.kit.setting import Kit
from benchmarks.workloads import WARM_UP_STEPS
from tests.support.rows import merged

Changes = dict[str, Any]


class Gaps(NamedTuple):
    """Relative differences between two runs."""

    loss: float  # Of any step.
    norm: float  # Likewise.
    gradient: float  # Of any parameter in the first step. One that is wrong is off by about 1.


_ROUNDING, _FP8_ROUNDING = Gaps(0.002, 0.05, 0.1), Gaps(0.01, 0.15, 0.5)


def gaps(idea: Result, base: Result) -> Gaps:
    curves = ([[row[name] for row in run.rows] for run in (idea, base)] for name in ("loss", "grad_norm"))
    got, wanted = (run.rows[0]["gradients"] for run in (idea, base))
    errors = [
        math.dist(got[name], values) / (math.hypot(*values) or 1) if name in got else math.inf
        for name, values in wanted.items()
    ]
    return Gaps(*(largest_gap(*pair) for pair in curves), max(errors) if math.isfinite(sum(errors)) else math.inf)


@dataclass(frozen=True)
class Experiment:
    what: str
    changes: Changes  # To the spec, on top of `base`.
    base: Changes = field(default_factory=dict)
    workload: str = "1b"
    tolerance: Gaps = _ROUNDING
    needs: tuple[str, ...] = ()  # "a GPU", "the compiler", or a module.

    def _lacking(self, kit: Kit) -> str | None:
        ranks = self.base.get("resources", {}).get("gpus_per_node", 1)
        if 0 < len(kit.gpus) < ranks:
            return f"{ranks} GPUs"
        present = {"a GPU": bool(kit.gpus), "the compiler": kit.may_compile}
        return next((need for need in self.needs if not (present[need] if need in present else find_spec(need))), None)

    def find(self, kit: Kit) -> Iterator[Finding]:
        if lacking := self._lacking(kit):
            yield Finding("skipped", f"{self.what}: it needs {lacking}.")
            return
        # A trimmed last block takes a graph of its own, which each run would wait for.
        without = merged(_resources(trim_last_block=False), self.base)
        bench, changes = (
            kit.bench(self.workload, tries_compiler="the compiler" in self.needs),
            merged(without, self.changes),
        )
        if (base := bench.ours(without)) is None or (idea := bench.ours(changes)) is None:
            yield Finding(
                "failed", f"{self.what}: the run {'with' if base else 'without'} it failed. {bench.last_error}"
            )
            return
        found, ratio = gaps(idea, base), idea.tokens_per_second / base.tokens_per_second
        text = (
            f"{self.what}: {ratio:.3f} times the speed; {describe(idea)} against {describe(base)}. Losses differ by "
            f"{found.loss:.1e}, norms by {found.norm:.1e} and gradients by {found.gradient:.1e}."
        )
        if late := idea.rows[-1]["graphs"] - idea.rows[WARM_UP_STEPS - 1]["graphs"]:
            text += f" {late} graphs were compiled during the timed steps."
        faults = _faults(idea, base, changes)
        if any(gap > allowed for gap, allowed in zip(found, self.tolerance, strict=True)):
            faults.append("It computes something else.")
        figures = {"ratio": ratio, "with": speed(idea), "without": speed(base), "gaps": found._asdict()}
        yield check(not faults, " ".join([text, *faults]), **figures)


def _faults(idea: Result, base: Result, changes: Changes) -> list[str]:
    """A run that the idea did not reach would agree perfectly, and show no gain."""
    names = [name.partition(":")[2] for name in changes.get("metadata", {}).get("ideas", {})]
    paths = [next(line for line in run.log.splitlines() if "Path:" in line).split("Path:")[1] for run in (idea, base)]
    if not names and paths[0] == paths[1]:
        return ["Both runs took the same path."]
    return [f"`{name}` took no effect." for name in names if not idea.rows[-1]["effects"].get(name)]


def _idea(name: str, *values: Any) -> Changes:
    """A function of `benchmarks.ideas`, and its arguments."""
    return {"metadata": {"ideas": {name: list(values)}}}


def _resources(**values: Any) -> Changes:
    return {"resources": values}


_COMPILED, _COMPILED_ON_GPU = ("the compiler",), ("a GPU", "the compiler")
_TORCH = _resources(attention="torch")
_FP8 = {"training": {"precision": "fp8"}}
_FIXED = _idea("shapes:fix_sizes", 4)
_PREFETCH = {"overlap_comm": True, "stage3_prefetch_bucket_size": 1 << 26}  # A block of the 1B shape has 61M.

# Those that promise most for the headline come first.
EXPERIMENTS = {
    "triton": Experiment("Our attention kernel", _resources(attention="triton"), _TORCH, needs=("a GPU",)),
    "fused-products": Experiment("Fused qkv and gate/up", _idea("graphs:fuse_products"), needs=_COMPILED),
    "flash-3": Experiment(
        "FlashAttention-3", _idea("attention:use_flash_3"), _TORCH, needs=("a GPU", "flash_attn_interface")
    ),
    "flex": Experiment("FlexAttention", _idea("attention:use_flex"), needs=_COMPILED_ON_GPU),
    "fp8-head": Experiment("fp8 in the head", _idea("head:multiply_in_fp8"), _FP8, tolerance=_FP8_ROUNDING),
    "fp8-cached": Experiment("fp8 weights cast once a step", _idea("fp8:cache_weights"), _FP8, tolerance=_FP8_ROUNDING),
    "fixed-sizes": Experiment("Four fixed micro-batch sizes", _FIXED, needs=_COMPILED),
    "cudnn": Experiment(
        "cuDNN's attention, both runs at fixed sizes",
        merged(_idea("attention:use_cudnn"), _idea("shapes:fix_packing", 4096, 64)),
        _FIXED,
        needs=_COMPILED_ON_GPU,
    ),
    "recompute": Experiment("Recomputing `silu * up`", _idea("graphs:limit_activations", 0.8), needs=_COMPILED),
    "last-block": Experiment("The last block's MLP at targets only", _resources(trim_last_block=True)),
    "large-chunks": Experiment("16,384 targets at a time in the head", _idea("head:use_chunks_of", 16_384)),
    "small-chunks": Experiment("2,048 targets at a time in the head", _idea("head:use_chunks_of", 2048)),
    "fp8-rows": Experiment("fp8 scales by row", _idea("fp8:scale_by_row"), _FP8, tolerance=_FP8_ROUNDING),
    "cuda-graphs": Experiment(
        "CUDA graphs and fixed shapes, on a 135M shape",
        merged(
            _idea("graphs:use_cuda_graphs"), merged(_idea("shapes:fix_sizes", 2), _idea("shapes:fix_packing", 1024, 64))
        ),
        workload="135m",
        needs=_COMPILED_ON_GPU,
    ),
    "shared-prefix": Experiment(
        "Computing a shared prefix once", _resources(share_prefixes=True), _resources(share_prefixes=False), "prefixed"
    ),
    "overlap": Experiment(
        "`overlap_comm` in ZeRO-2", _idea("zero:set_options", {"overlap_comm": True}), _resources(gpus_per_node=2)
    ),
    "prefetch": Experiment(
        "A block's prefetch in ZeRO-3", _idea("zero:set_options", _PREFETCH), _resources(gpus_per_node=2, zero_stage=3)
    ),
}
ITEMS = [Item(name, experiment.find, share=0.4) for name, experiment in EXPERIMENTS.items()]
