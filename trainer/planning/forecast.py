"""What a run would choose and need on a named GPU, or on a CPU, for `tuneyard check`."""

import math
from dataclasses import replace
from datetime import timedelta

import numpy as np

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import Spec

from ..compression.calibration.memory import CalibrationNeed
from ..preparation.prepared import PreparedRun
from .budget import MemoryBudget, need_of
from .fitting import FitCheck
from .gpus import CARDS, Card, identify
from .memory import GIB, Execution, Workload, estimate_host_memory, estimate_memory
from .planning import departs_from, plan_execution


def find_card(name: str) -> str:
    if (known := identify(name)) is None:
        raise RunError(ErrorCode.INVALID_SPEC, f'There are no figures for "{name}". Choose from: {", ".join(CARDS)}.')
    return known


def precision_on(name: str, spec: Spec) -> str:
    card, wanted = CARDS[name], spec.training.precision
    if wanted == "fp8" and not card.has_fp8:
        raise RunError(ErrorCode.INVALID_SPEC, f'The {name} has no fp8. Set training.precision to "auto".')
    return wanted if wanted != "auto" else "bf16" if card.bf16_teraflops else "fp32"


def forecast(fit_check: FitCheck, name: str | None, host_gib: float | None) -> list[str]:
    """Lines for a person to read. If no plan fits, it raises the error that the job would get."""
    run, card = fit_check.run, None if name is None else CARDS[name]
    budget = MemoryBudget(
        None if card is None else card.memory_mib << 20, math.inf if host_gib is None else host_gib * GIB
    )
    if not fit_check.might_fit(name, budget):
        raise fit_check.too_large_error(name, budget)
    job = fit_check.job_on(name)
    plan = plan_execution(run.spec.resources, replace(job, calibration=CalibrationNeed()), budget)
    precision = run.spec.training.precision.replace("auto", "fp32")
    lines = [f"On {job.ranks} x {name or 'CPU'}, in {precision}: {plan}.", *_estimates(plan, job, budget)]
    if departs_from(run.spec.resources, plan):
        lines.append("The spec's own resources are so unlikely to fit that the job would start with these instead.")
    if not budget.fits(plan, job):
        lines.append(
            "That is unlikely to fit, but the job would try. Leave the resources on auto, or use more memory, a lower "
            "data.max_length, or LoRA with adapter.base_bits: 4."
        )
    if card is not None and card.bf16_teraflops and precision == "bf16":
        lines.append(f"At the GPU's rated speed, which no run reaches, the steps would take {_floor(run, job, card)}.")
    return lines


def _estimates(plan: Execution, job: Workload, budget: MemoryBudget) -> list[str]:
    def listed(parts: dict[str, float]) -> str:
        return ", ".join(f"{part} {size / GIB:.1f}" for part, size in parts.items())

    def out_of(limit: float) -> str:
        return f" of {limit / GIB:.1f}" if math.isfinite(limit) else ""

    # What checkpoints borrow is no need of the run's.
    lean = replace(plan, staging_bytes=0)
    memory, host = estimate_memory(lean, job), estimate_host_memory(lean, job)
    lines = [
        f"Estimated peak memory: {memory.peak / GIB:.1f}{out_of(budget.gpu or math.inf)} GiB a "
        f"{'GPU' if budget.on_gpu else 'rank'} ({listed(memory._asdict())}).",
        f"Estimated host memory: {need_of(lean, job).host / GIB:.1f}{out_of(budget.host)} GiB a node "
        f"({listed(host._asdict())}).",
    ]
    if job.calibration.device:
        least = job.size.parameters * job.size.bytes_per_value + job.calibration.device
        lines.append(f"Calibration takes {least / GIB:.1f} GiB a {'GPU' if budget.on_gpu else 'rank'} at the least.")
    if plan.offload != "none" or plan.offload_activations:
        lines.append("Offloading is slow." + " Give --host-memory to see if it fits." * math.isinf(budget.host))
    return lines


def _floor(run: PreparedRun, job: Workload, card: Card) -> timedelta:
    assert card.bf16_teraflops is not None
    train = run.data.train
    lengths = train.lengths.astype(np.float64)
    epoch = job.size.operations(lengths.sum(), float(train.target_counts.sum()), (lengths * (lengths + 1) / 2).sum())
    operations = epoch * run.plan.total_steps / run.plan.steps_per_epoch
    return timedelta(seconds=max(1, round(operations / (job.ranks * card.bf16_teraflops * 1e12))))
