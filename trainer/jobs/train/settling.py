"""What a run's `auto` resources come to, on the hardware and the models that it has."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.runs import FastPath, WarningCode
from tuneyard.core.spec import Resources

from ...forward.install import install_paths
from ...forward.last_block import is_worth_trimming
from ...forward.path import ForwardPath
from ...forward.probe import has_token_wise_mlps
from ...forward.split_probe import why_not_split
from ...modeling.experts import router_loss_coefficient
from ...planning.budget import MemoryBudget
from ...planning.memory import Execution, Workload
from ...planning.planning import departs_from, describe_job, plan_execution, should_share_prefixes
from ...planning.remedies import remedies
from ...planning.size import ModelSize
from ...preparation.prepared import PreparedRun
from ...preparation.resolved import write_resolved
from ...runtime.fallbacks import fast_paths
from ...runtime.ranks import Ranks
from ...runtime.reporting import Reporter

log = logging.getLogger(__name__)


class Settled(NamedTuple):
    job: Workload
    execution: Execution
    path: ForwardPath
    extra_paths: dict[str, ForwardPath]


def settle(
    run: PreparedRun,
    size: ModelSize,
    model: PreTrainedModel,
    extra_models: Mapping[str, PreTrainedModel],
    ranks: Ranks,
    reporter: Reporter,
) -> Settled:
    """Plan by what is free now, and tell the launcher what to try if that runs out. Collective."""
    wanted, device, models = run.spec.resources, ranks.device, {"model": model, **extra_models}
    job = describe_job(run, size)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    budget = ranks.from_main(lambda: MemoryBudget(free, run.host_memory_mib << 20))
    allowed = wanted.model_copy(update={} if fast_paths.allows(FastPath.COMPILE) else {"compile": False})
    execution = plan_execution(allowed, job, budget)
    # A router balances its experts over the tokens of a micro-batch, so it must see them all.
    share = not router_loss_coefficient(model) and ranks.from_main(lambda: should_share_prefixes(run, execution))
    paths = dict(zip(models, install_paths([*models.values()], run.spec, run.longest, ranks, share=share), strict=True))
    if ranks.count > 1 and job.can_split and (obstacle := ranks.from_main(lambda: _obstacle(models, paths))):
        if wanted.sequence_parallel not in ("auto", 1):
            message = f'{obstacle}. Set resources.sequence_parallel to "auto", or choose another model.'
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
        log.info("%s.", obstacle)
        job = replace(job, can_split=False)
        execution = plan_execution(allowed, job, budget)

    if departs_from(wanted, execution) and ranks.is_main:
        message = f"The resources that the spec sets cannot fit this machine, so the run takes others: {execution}."
        reporter.warn(WarningCode.SETTINGS_CHANGED, message)
    if not budget.fits(execution, job):
        log.warning("By its estimate, the run leaves less memory to spare than it should, and may run out.")
    reporter.send(remedies(wanted, execution, job, budget))
    # A rank whose slice is all targets would gain nothing, and the others would wait for it.
    can_trim = has_token_wise_mlps(model) and execution.sequence_parallel == 1 and not execution.tiled_mlp
    path = replace(paths.pop("model"), trims_last_block=can_trim and _should_trim(run, size, execution))
    return Settled(job, execution, path, paths)


def _obstacle(models: Mapping[str, PreTrainedModel], paths: Mapping[str, ForwardPath]) -> str | None:
    # One that pads has made the others pad too, and only it has a cause.
    for name in sorted(models, key=lambda each: paths[each].cause is None):
        if problem := why_not_split(models[name], paths[name]):
            return f"The {name} cannot have its examples split between ranks, since {problem}"
    return None


def _should_trim(run: PreparedRun, size: ModelSize, execution: Execution) -> bool:
    wanted, train = run.spec.resources, run.data.train
    if wanted.trim_last_block != "auto":
        return wanted.trim_last_block
    tokens = int(train.lengths.sum()) * run.plan.total_steps / run.plan.steps_per_epoch / wanted.ranks
    share = 1 - int(train.target_counts.sum()) / int(train.lengths.sum())
    return is_worth_trimming(tokens, share, size.width * size.mlp_width, compiled=execution.compile)


def write_choices(run: PreparedRun, execution: Execution, path: ForwardPath, output: Path) -> None:
    chosen = {name: value for name, value in asdict(execution).items() if name in Resources.model_fields}
    wanted = run.spec.resources
    chosen |= {"attention": path.attention or wanted.attention, "share_prefixes": path.shares_prefixes}
    chosen |= {"trim_last_block": path.trims_last_block, "device": "gpu" if execution.on_gpu else "cpu"}
    spec = run.spec.model_copy(update={"resources": wanted.model_copy(update=chosen)})
    longest = int(run.data.train.lengths.max())
    write_resolved(run.resolved.model_copy(update={"spec": spec, "longest_example": longest}), output)
