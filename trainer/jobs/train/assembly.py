"""Putting a prepared run on the hardware: the model, its forward path, the objective, the engine and the loader."""

import logging
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tuneyard.core.runs import FastPath, Phase, WarningCode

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
from ...forward.install import loader_for
from ...forward.path import ForwardPath
from ...forward.saving_memory import offload_inputs, tile_mlps
from ...grading.answering import Answerer
from ...metrics.throughput import ThroughputMeter
from ...modeling.dropout import remove_dropout
from ...modeling.experts import keep_idle_experts_in_step
from ...modeling.structure import blocks
from ...objectives import build_objective
from ...objectives.extra_model import ExtraModel
from ...objectives.module import Output, TrainingModule
from ...objectives.objective import Objective, Setup
from ...objectives.scorer import Scorer
from ...objectives.sequence_loss import SequenceLoss
from ...planning.memory import Execution, estimate_memory
from ...planning.size import size_of
from ...preparation.prepared import PreparedRun
from ...runtime.fallbacks import fast_paths
from ...runtime.ranks import Ranks
from ...training.engine import Engine
from ...training.sampling import Sampler
from .precomputation import Precomputation
from .settling import settle, write_choices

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
    job, execution, path, extra_paths = settle(run, size, model, extra, ranks, precomputation.reporter)
    if ranks.is_main:
        # Before anything goes on the device, so that a run that is too large can be restarted smaller.
        write_choices(run, execution, path, precomputation.output)
    warnings = [
        *model_warnings.on_loading(run.config),
        *model_warnings.on_adapter(built, spec),
        *model_warnings.on_path(path, spec, "model"),
        *(text for name, each in extra_paths.items() for text in model_warnings.on_path(each, spec, name)),
    ]
    if execution.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif spec.resources.gradient_checkpointing is True or spec.resources.offload_activations is True:
        warnings.append("This model has no gradient checkpointing, and trains without it.")
    if execution.tiled_mlp:
        tile_mlps(blocks(model))
    elif spec.resources.tiled_mlp is True:
        warnings.append("This model's MLPs are not known to take each token alone, so it trains without tiling them.")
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
    tokens, degree = execution.micro_batch_tokens, execution.sequence_parallel
    loader = loader_for(path, tokens, ranks, keeps_groups=objective.compares_groups, degree=degree)
    placed = {name: _place_extra(name, extra[name], extra_paths[name], execution, ranks) for name in extra}
    progress = partial(precomputation.progress, Phase.CALIBRATING)
    outlets = precomputation.records, precomputation.reporter, precomputation.stop.raise_if_received
    objective.start(Setup(run, placed, loader, ranks, precomputation.notes, progress, answerer, *outlets))
    module = TrainingModule(
        model, path, objective.loss, execution.head_chunk, compiled=execution.compile, guide=objective.guide
    )
    if execution.offload_activations:
        offload_inputs(blocks(model))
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


def _place_extra(name: str, model: PreTrainedModel, path: ForwardPath, plan: Execution, ranks: Ranks) -> ExtraModel:
    if plan.compile:
        compile_blocks(blocks(model))
    log.info("The %s's path: %s.", name, path)
    return ExtraModel(place(model, ranks), path.chunked_head, plan.head_chunk)
