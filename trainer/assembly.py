"""Putting a prepared run on the hardware: the model, its forward path, the engine and the loader."""

import logging
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.runs import Phase
from tuneyard.core.spec import DistillLoss, Resources
from tuneyard.trainer.batching.loader import Loader
from tuneyard.trainer.batching.micro_batch import collate
from tuneyard.trainer.checkpoints.format import Checkpoint
from tuneyard.trainer.compression.quantized_layer import QuantizedLayer
from tuneyard.trainer.distillation.gamma import estimate_gamma
from tuneyard.trainer.distillation.teacher import Teacher
from tuneyard.trainer.engine import Engine
from tuneyard.trainer.export.writing import load_model
from tuneyard.trainer.groundwork import Groundwork
from tuneyard.trainer.losses import build_loss
from tuneyard.trainer.modeling.building import BuiltModel, Precision, Recipe
from tuneyard.trainer.modeling.experts import keep_idle_experts_in_step
from tuneyard.trainer.modeling.forward import ForwardPath, TrainingModule, compile_blocks
from tuneyard.trainer.modeling.paths import install_paths, loader_for
from tuneyard.trainer.preparation import PreparedRun, write_resolved
from tuneyard.trainer.ranks import Ranks
from tuneyard.trainer.sampling import Sampler
from tuneyard.trainer.tuning import Execution, ModelSize, plan_execution

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    loader: Loader
    sampler: Sampler
    config: PreTrainedConfig  # For checkpoints.


def make_recipe(run: PreparedRun) -> Recipe:
    spec, tokenizer = run.spec, run.tokenizer
    return Recipe(
        source=run.resolved.model,
        options=spec.model_options,
        precision=cast(Precision, spec.training.precision),
        seed=spec.training.seed,
        adapter=spec.adapter,
        compression=spec.compression,
        tokenizer_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        end_token_ids=list(run.data.end_token_ids),
        template_token_ids=list(run.data.template_token_ids),
        special_token_ids=tokenizer.convert_tokens_to_ids(spec.model_options.special_tokens),
    )


def assemble(run: PreparedRun, checkpoint: Checkpoint | None, groundwork: Groundwork) -> Assembly:
    spec, recipe, ranks = run.spec, groundwork.recipe, groundwork.ranks
    built = load_model(recipe, checkpoint, groundwork.calibration, groundwork.cache)
    model = built.model
    teachers = [groundwork.load_teacher(run)] if isinstance(spec.loss, DistillLoss) else []
    own_attention = model.config._attn_implementation
    size = _size(built, teachers)
    execution = ranks.from_main(lambda: plan_execution(spec.resources, size, run.longest, _gpu_bytes(ranks)))
    path, *teacher_paths = install_paths([model, *teachers], spec, run.longest, ranks)
    if ranks.is_main:
        # Before anything goes on the device, so that a run that is too large can be restarted smaller.
        _write_choices(run, execution, path, groundwork.output)
    if execution.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            message = "This model has no gradient checkpointing. Set resources.gradient_checkpointing to false."
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    keep_idle_experts_in_step(model)
    if execution.compile:
        # A machine without a compiler should train slowly rather than not at all, unless compiling was asked for.
        torch._dynamo.config.suppress_errors = spec.resources.compile == "auto"

    loader = loader_for(path, execution.micro_batch_tokens, ranks)
    loss, guide = spec.loss, None
    if isinstance(loss, DistillLoss):
        teacher = _place_teacher(run, loss, teachers[0], teacher_paths[0], execution, ranks)
        loss, guide = _with_gamma(run, loss, teacher, loader, groundwork), teacher.guide
    module = TrainingModule(
        model, path, build_loss(loss), execution.head_chunk, compiled=execution.compile, guide=guide
    )
    engine = Engine(module.train(), built, spec.training, execution, ranks)
    if checkpoint is not None:
        dummy = collate([], [], packed=path.packed, multiple=loader.multiple).to(ranks.device)
        engine.restore(checkpoint.read, checkpoint.manifest.state.step, dummy)

    log.info("Training %s of %s parameters in %s.", f"{size.trainable:,}", f"{size.parameters:,}", recipe.precision)
    log.info(
        "Path: %s, %s, %s.",
        *(path, "compiled blocks" if execution.compile else "not compiled"),
        "fused AdamW" if spec.training.optimizer == "adamw" else "Lion",
    )
    log.info(
        "Resources: %d x %s, ZeRO stage %d, offload %s, gradient checkpointing %s, micro-batches of %d tokens.",
        *(ranks.count, ranks.device.type, execution.zero_stage, execution.offload),
        *("on" if execution.gradient_checkpointing else "off", execution.micro_batch_tokens),
    )
    return Assembly(engine, loader, Sampler(run, engine, own_attention), built.compression.config(model))


def _write_choices(run: PreparedRun, execution: Execution, path: ForwardPath, output: Path) -> None:
    chosen = {name: value for name, value in asdict(execution).items() if name in Resources.model_fields}
    wanted = run.spec.resources
    resources = wanted.model_copy(update=chosen | {"attention": path.attention or wanted.attention})
    write_resolved(
        run.resolved.model_copy(update={"spec": run.spec.model_copy(update={"resources": resources})}), output
    )


def _place_teacher(
    run: PreparedRun, loss: DistillLoss, model: PreTrainedModel, path: ForwardPath, execution: Execution, ranks: Ranks
) -> Teacher:
    if execution.compile:
        compile_blocks(model)
    log.info("The teacher's path: %s.", path)
    vocabulary = None if loss.teacher is None else len(run.tokenizer)
    return Teacher(
        model.to(ranks.device), path.chunked_head, execution.head_chunk, vocabulary, loss.divergence == "tlsd"
    )


def _with_gamma(
    run: PreparedRun, loss: DistillLoss, teacher: Teacher, loader: Loader, groundwork: Groundwork
) -> DistillLoss:
    if loss.divergence != "cakld" or loss.gamma != "auto":
        return loss
    ranks = groundwork.ranks
    gamma = ranks.from_main(lambda: groundwork.notes.get_note("gamma"))
    if gamma is None:
        progress = partial(groundwork.progress, Phase.CALIBRATING)
        gamma = estimate_gamma(teacher, loader, run.data.train, run.spec.training, ranks, progress)
        if ranks.is_main:
            groundwork.notes.put_note("gamma", gamma)
    log.info("CAKLD's gamma is %.4f.", gamma)
    return loss.model_copy(update={"gamma": gamma})


def _size(built: BuiltModel, teachers: list[PreTrainedModel]) -> ModelSize:
    config = built.model.config.get_text_config()
    rounded = (module for module in built.model.modules() if isinstance(module, QuantizedLayer))
    return ModelSize(
        parameters=sum(parameter.numel() for parameter in built.model.parameters()),
        trainable=sum(parameter.numel() for parameter in built.trainable().values()),
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        vocabulary=config.vocab_size,
        bytes_per_value=built.model.dtype.itemsize,
        teacher_bytes=sum(parameter.nbytes for teacher in teachers for parameter in teacher.parameters()),
        rounded_bytes=sum(module.layer.weight.nbytes for module in rounded),
    )


def _gpu_bytes(ranks: Ranks) -> int | None:
    return torch.cuda.mem_get_info(ranks.device)[0] if ranks.device.type == "cuda" else None
