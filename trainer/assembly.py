"""Putting a prepared run on the hardware: the model, its forward path, the engine and the loader."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

import torch

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import Resources
from tuneyard.trainer.batching.loader import Loader
from tuneyard.trainer.batching.micro_batch import collate
from tuneyard.trainer.checkpoints.format import Checkpoint
from tuneyard.trainer.engine import Engine
from tuneyard.trainer.export.writing import weights_folder
from tuneyard.trainer.losses import build_loss
from tuneyard.trainer.modeling import attention
from tuneyard.trainer.modeling.building import BuiltModel, Precision, Recipe, build_model
from tuneyard.trainer.modeling.experts import keep_idle_experts_in_step
from tuneyard.trainer.modeling.forward import ForwardPath, TrainingModule
from tuneyard.trainer.modeling.kernels import choose_kernel
from tuneyard.trainer.modeling.probe import choose_path
from tuneyard.trainer.preparation import PreparedRun
from tuneyard.trainer.ranks import Ranks
from tuneyard.trainer.sampling import Sampler
from tuneyard.trainer.tuning import ModelSize, plan_execution

log = logging.getLogger(__name__)

_GPU_TOKEN_MULTIPLE = 128


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    loader: Loader
    sampler: Sampler
    resources: Resources  # As they were chosen.


def make_recipe(run: PreparedRun) -> Recipe:
    spec, tokenizer = run.spec, run.tokenizer
    return Recipe(
        source=run.resolved.model,
        options=spec.model_options,
        precision=cast(Precision, spec.training.precision),
        seed=spec.training.seed,
        adapter=spec.adapter,
        tokenizer_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        end_token_ids=list(run.data.end_token_ids),
        template_token_ids=list(run.data.template_token_ids),
        special_token_ids=tokenizer.convert_tokens_to_ids(spec.model_options.special_tokens),
    )


def assemble(run: PreparedRun, recipe: Recipe, checkpoint: Checkpoint | None, ranks: Ranks, cache: Path) -> Assembly:
    spec = run.spec
    built = build_model(recipe, weights_folder(recipe.source, cache, recipe.options.trust_remote_code))
    if checkpoint is not None:
        checkpoint.load_weights(built)
    model = built.model
    own_attention = model.config._attn_implementation
    size = _size(built)
    execution = ranks.from_main(lambda: plan_execution(spec.resources, size, run.longest, _gpu_bytes(ranks)))
    path = _install_attention(run, built, ranks)
    if execution.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            message = "This model has no gradient checkpointing. Set resources.gradient_checkpointing to false."
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    keep_idle_experts_in_step(model)
    if execution.compile:
        # A machine without a compiler should train slowly rather than not at all, unless compiling was asked for.
        torch._dynamo.config.suppress_errors = spec.resources.compile == "auto"

    module = TrainingModule(
        model, path, build_loss(spec.loss), execution.head_chunk, compiled=execution.compile
    ).train()
    engine = Engine(module, built, spec.training, execution, ranks)
    loader = Loader(
        rank=ranks.index,
        ranks=ranks.count,
        capacity=1 if path.one_example_per_pass else execution.micro_batch_tokens,
        packed=path.packed,
        multiple=_GPU_TOKEN_MULTIPLE if ranks.device.type == "cuda" else 1,
    )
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
    chosen = {name: value for name, value in asdict(execution).items() if name in Resources.model_fields}
    resources = spec.resources.model_copy(update=chosen | {"attention": path.attention or spec.resources.attention})
    return Assembly(engine, loader, Sampler(run, engine, own_attention), resources)


def _install_attention(run: PreparedRun, built: BuiltModel, ranks: Ranks) -> ForwardPath:
    model = built.model
    path = ranks.from_main(lambda: choose_path(model, pack=run.spec.batching != "pad", longest=run.longest))
    if path.attention is None:
        return path
    name, kernel = "plain", attention.plain_kernel
    if path.packed:
        name, kernel = choose_kernel(
            run.spec.resources.attention, model.config.get_text_config(), ranks.device, model.dtype
        )
    model.set_attn_implementation(attention.register(name, kernel))
    return replace(path, attention=name)


def _size(built: BuiltModel) -> ModelSize:
    config = built.model.config.get_text_config()
    return ModelSize(
        parameters=sum(parameter.numel() for parameter in built.model.parameters()),
        trainable=sum(parameter.numel() for parameter in built.trainable().values()),
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        vocabulary=config.vocab_size,
        bytes_per_value=built.model.dtype.itemsize,
    )


def _gpu_bytes(ranks: Ranks) -> int | None:
    return torch.cuda.mem_get_info(ranks.device)[0] if ranks.device.type == "cuda" else None
