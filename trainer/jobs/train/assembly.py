"""Putting a prepared run on the hardware: the model, its forward path, the objective, the engine and the loader."""

import logging
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tuneyard.core.runs import FastPath, Phase, WarningCode
from tuneyard.core.spec import Resources

from ...batching.loader import Loader
from ...batching.micro_batch import MicroBatch
from ...building import model_warnings
from ...building.four_bit import pack_base
from ...building.fp8 import use_fp8
from ...building.model import DTYPES
from ...building.placing import place
from ...checkpoints.format import Checkpoint
from ...export.merging import as_exported
from ...export.writing import release_memory
from ...forward.compiling import compile_blocks
from ...forward.install import install_paths, loader_for
from ...forward.last_block import is_worth_trimming
from ...forward.path import ForwardPath
from ...forward.probe import can_trim_last_block
from ...grading.answering import Answerer
from ...metrics.throughput import ThroughputMeter
from ...modeling.dropout import remove_dropout
from ...modeling.experts import keep_idle_experts_in_step, router_loss_coefficient
from ...modeling.structure import blocks
from ...objectives import build_objective
from ...objectives.extra_model import ExtraModel
from ...objectives.module import Output, TrainingModule
from ...objectives.objective import Objective, Setup
from ...objectives.scorer import Scorer
from ...objectives.sequence_loss import SequenceLoss
from ...planning.budget import MemoryBudget
from ...planning.memory import Execution, Workload, estimate_memory
from ...planning.planning import departs_from, describe_job, plan_execution, should_share_prefixes
from ...planning.remedies import remedies
from ...planning.size import ModelSize, size_of
from ...preparation.prepared import PreparedRun
from ...preparation.resolved import write_resolved
from ...runtime.fallbacks import fast_paths
from ...runtime.ranks import Ranks
from ...runtime.reporting import Reporter
from ...training.engine import Engine
from ...training.sampling import Sampler
from .precomputation import Precomputation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    objective: Objective
    engine: Engine
    loader: Loader
    sampler: Sampler
    answerer: Answerer
    throughput: ThroughputMeter
    config: PreTrainedConfig  # For checkpoints.


def assemble(run: PreparedRun, checkpoint: Checkpoint | None, precomputation: Precomputation) -> Assembly:
    objective = build_objective(run.spec.loss)
    if objective.needs_starting_model(run, precomputation.notes, precomputation.ranks):
        parts = _assemble(run, objective, None, precomputation)
        _score_starting_model(parts, precomputation)
        if checkpoint is None:
            return parts
        # What was stored has been lost, and the checkpoint's weights are no longer those that it came from.
        _discard(parts.engine)
        del parts
        release_memory()
        torch.cuda.empty_cache()
    return _assemble(run, objective, checkpoint, precomputation)


def _discard(engine: Engine) -> None:
    engine.close()
    for parameter in engine.module.parameters():  # DeepSpeed's bf16 optimizer leaves them in cycles that outlive it.
        vars(parameter).clear()
        parameter.data = parameter.new_empty(0)


def _score_starting_model(parts: Assembly, precomputation: Precomputation) -> None:
    engine, progress = parts.engine, partial(precomputation.progress, Phase.CALIBRATING)

    def as_in_evaluation(batch: MicroBatch, loss: SequenceLoss | None) -> Output:
        with as_exported(engine.module.eval().model):
            output = engine.forward(batch, loss)
        engine.module.train()
        return output

    training, evaluating = (Scorer(each, parts.loader, engine.ranks) for each in (engine.forward, as_in_evaluation))
    parts.objective.score_starting_model(training, evaluating, progress)


def _assemble(
    run: PreparedRun, objective: Objective, checkpoint: Checkpoint | None, precomputation: Precomputation
) -> Assembly:
    spec, recipe, ranks = run.spec, precomputation.recipe, precomputation.ranks
    built = precomputation.load_student(checkpoint)
    model = built.model
    config = deepcopy(built.compression.config(model))
    if not objective.has_dropout:
        remove_dropout(model)
    extra = {name: precomputation.load_frozen(recipe_of(run)) for name, recipe_of in objective.extra_models.items()}
    own_attention = model.config._attn_implementation
    size = size_of(built, *extra.values(), four_bit=recipe.has_four_bit_base)
    job = describe_job(run, size)
    execution = _plan(run, job, ranks, precomputation.reporter)
    # A router balances its experts over the tokens of a micro-batch, so it must see them all.
    share = not router_loss_coefficient(model) and ranks.from_main(lambda: should_share_prefixes(run, execution))
    path, *others = install_paths([model, *extra.values()], spec, run.longest, ranks, share=share)
    extra_paths = dict(zip(extra, others, strict=True))
    path = replace(path, trims_last_block=can_trim_last_block(model) and _should_trim(run, size, execution))
    if ranks.is_main:
        # Before anything goes on the device, so that a run that is too large can be restarted smaller.
        _write_choices(run, execution, path, precomputation.output)
    warnings = [
        *model_warnings.on_loading(run.config),
        *model_warnings.on_adapter(built, spec),
        *model_warnings.on_path(path, spec, "model"),
        *(text for name, each in extra_paths.items() for text in model_warnings.on_path(each, spec, name)),
    ]
    if execution.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif spec.resources.gradient_checkpointing is True:  # Perhaps only by a restart that has other things to try.
        warnings.append("This model has no gradient checkpointing, and trains without it.")
    if recipe.has_four_bit_base:
        pack_base(built, ranks.device)
        log.info("%s frozen parameters are held in 4 bits.", f"{size.four_bit:,}")
    if spec.training.precision == "fp8" and fast_paths.take(FastPath.FP8):
        warnings += use_fp8(built, ranks.device, packed=path.packed)
    for warning in warnings if ranks.is_main else ():
        precomputation.reporter.warn(WarningCode.MODEL, warning)
    place(model, ranks, to_partition=execution.zero_stage == 3)
    keep_idle_experts_in_step(model)
    if execution.compile:
        fast_paths.take(FastPath.COMPILE)

    answerer = Answerer(model, run.tokenizer, ranks, run.host_bytes_per_rank, own_attention, execution.zero_stage == 3)
    loader = loader_for(path, execution.micro_batch_tokens, ranks, keeps_groups=objective.compares_groups)
    placed = {name: _place_extra(name, extra[name], extra_paths[name], execution, ranks) for name in extra}
    progress = partial(precomputation.progress, Phase.CALIBRATING)
    outlets = precomputation.records, precomputation.reporter, precomputation.stop.raise_if_received
    objective.start(Setup(run, placed, loader, ranks, precomputation.notes, progress, answerer, *outlets))
    module = TrainingModule(
        model, path, objective.loss, execution.head_chunk, compiled=execution.compile, guide=objective.guide
    )
    engine = Engine(module.train(), built, spec.training, execution, ranks)
    if checkpoint is not None:
        engine.restore(checkpoint)

    log.info(
        "Training %s of %s parameters in %s.", f"{size.trainable:,}", f"{size.parameters:,}", spec.training.precision
    )
    log.info(
        "Path: %s, %s, %s.",
        *(path, "compiled blocks" if execution.compile else "not compiled"),
        "fused AdamW" if spec.training.optimizer == "adamw" else "Lion",
    )
    log.info("Resources: %d x %s, %s.", ranks.count, ranks.device.type, execution)
    log.info("Estimated peak memory: %.2f GiB a rank.", estimate_memory(execution, job).peak / 2**30)
    throughput = ThroughputMeter(size, DTYPES[recipe.precision], ranks, run.plan.total_steps)
    sampler = Sampler(run, engine, own_attention)
    return Assembly(objective, engine, loader, sampler, answerer, throughput, config)


def _plan(run: PreparedRun, job: Workload, ranks: Ranks, reporter: Reporter) -> Execution:
    """Settle the resources by what is free now, and tell the launcher what to try if that runs out. Collective."""
    wanted, device = run.spec.resources, ranks.device
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    budget = ranks.from_main(lambda: MemoryBudget(free, run.host_memory_mib << 20))
    allowed = wanted.model_copy(update={} if fast_paths.allows(FastPath.COMPILE) else {"compile": False})
    execution = plan_execution(allowed, job, budget)
    if departs_from(wanted, execution) and ranks.is_main:
        message = f"The resources that the spec sets cannot fit this machine, so the run takes others: {execution}."
        reporter.warn(WarningCode.SETTINGS_CHANGED, message)
    if not budget.fits(execution, job):
        log.warning("By its estimate, the run leaves less memory to spare than it should, and may run out.")
    reporter.send(remedies(wanted, execution, job, budget))
    return execution


def _should_trim(run: PreparedRun, size: ModelSize, execution: Execution) -> bool:
    wanted, train = run.spec.resources, run.data.train
    if wanted.trim_last_block != "auto":
        return wanted.trim_last_block
    tokens = int(train.lengths.sum()) * run.plan.total_steps / run.plan.steps_per_epoch / wanted.ranks
    share = 1 - int(train.target_counts.sum()) / int(train.lengths.sum())
    return is_worth_trimming(tokens, share, size.width * size.mlp_width, compiled=execution.compile)


def _write_choices(run: PreparedRun, execution: Execution, path: ForwardPath, output: Path) -> None:
    chosen = {name: value for name, value in asdict(execution).items() if name in Resources.model_fields}
    wanted = run.spec.resources
    chosen |= {"attention": path.attention or wanted.attention, "share_prefixes": path.shares_prefixes}
    chosen |= {"trim_last_block": path.trims_last_block, "device": "gpu" if execution.on_gpu else "cpu"}
    spec = run.spec.model_copy(update={"resources": wanted.model_copy(update=chosen)})
    longest = int(run.data.train.lengths.max())
    write_resolved(run.resolved.model_copy(update={"spec": spec, "longest_example": longest}), output)


def _place_extra(name: str, model: PreTrainedModel, path: ForwardPath, plan: Execution, ranks: Ranks) -> ExtraModel:
    if plan.compile:
        compile_blocks(blocks(model))
    log.info("The %s's path: %s.", name, path)
    return ExtraModel(place(model, ranks), path.chunked_head, plan.head_chunk)
