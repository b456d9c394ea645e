"""Building the model as it is before the first step. The same recipe gives the same weights in every process."""

import logging
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from pydantic import BaseModel, field_validator
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.jobs.migrations import first_compression
from tuneyard.core.spec import Compression, Lora, ModelOptions
from tuneyard.models._layers import tie_bases

from ..compression import compression_method
from ..compression.method import Method
from ..modeling.adapter import add_lora, linear_layers, row_is_untrained
from ..modeling.config import load_config
from ..modeling.loading import build_skeleton, describe_keys, load_pretrained, stop_token_ids
from ..modeling.source import ModelSource
from ..modeling.towers import freeze_other_modalities
from ..runtime.result_store import ResultStore

log = logging.getLogger(__name__)

Precision = Literal["fp32", "bf16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Recipe(BaseModel):
    """Kept in each checkpoint, which holds only the weights that train."""

    source: ModelSource
    options: ModelOptions
    precision: Precision
    seed: int
    adapter: Lora | None
    compression: Compression | None
    tokenizer_size: int
    pad_token_id: int | None
    end_token_ids: list[int]
    template_token_ids: list[int]
    special_token_ids: list[int]  # The spec's own.
    # The first release's adapters reach neither stacked experts nor the output of linear attention.
    narrow_targets: bool = True
    first_end_token_ids: list[int] | None = None  # That the run began with, if an upgrade has changed them.
    decisions: dict[str, Any] = {}  # The compression's, once it has calibrated.

    @field_validator("compression", mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """A checkpoint has every key that its release knew."""
        return first_compression(stored) if isinstance(stored, dict) else stored

    def compression_method(self) -> Method:
        method = compression_method(self.compression)
        if self.decisions:
            method.follow(self.decisions)
        return method

    def going_on_from(self, stored: "Recipe") -> "Recipe":
        """An adapter trains the same layers and tokens as its checkpoint has, even if the examples are now others."""
        first = stored.end_token_ids if stored.first_end_token_ids is None else stored.first_end_token_ids
        kept = stored.model_dump(include={"template_token_ids", "narrow_targets", "decisions"})
        return self.model_copy(update=kept | {"first_end_token_ids": None if first == self.end_token_ids else first})

    @property
    def has_four_bit_base(self) -> bool:
        return self.adapter is not None and self.adapter.base_bits == 4


@dataclass(frozen=True)
class BuiltModel:
    # With an adapter, its layers are inside `model`, and `peft` is the wrapper that saves and merges them.
    model: PreTrainedModel
    peft: PeftModel | None
    grew: bool
    compression: Method
    linear_names: list[str]  # Of the text model's linear layers, the head aside.
    token_rows: list[int]  # The tokens whose rows train with an adapter.

    def base_layers(self) -> dict[str, Any]:
        """Those linear layers, from under their adapters."""
        adapted = (name for name in self.linear_names if isinstance(self.model.get_submodule(name), LoraLayer))
        paths = {name: name for name in self.linear_names} | {name: f"{name}.base_layer" for name in adapted}
        return {path: self.model.get_submodule(path) for path in paths.values()}

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}


def build_model(recipe: Recipe, weights_folder: Path, calibration: ResultStore | None) -> BuiltModel:
    """`calibration` is None without compression, or where a checkpoint will supply every weight that it changes."""
    name = recipe.source.name
    try:
        model, keys = load_pretrained(weights_folder, recipe.options, DTYPES[recipe.precision])
    except (SafetensorError, pickle.UnpicklingError, FileNotFoundError) as error:
        message = f"The weights of {name} are damaged or incomplete ({type(error).__name__}). Fetch them again."
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, message) from error
    keys.pop("unexpected", None)  # Published models often carry spare heads and buffers.
    if keys:
        message = (
            f"{name} has {describe_keys(keys)}, which would start at random. Use a complete causal language model."
        )
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)
    return _complete(model, recipe, calibration, None)


def build_outline(recipe: Recipe, settings_folder: Path, token_rows: list[int]) -> BuiltModel:
    """What `build_model` gives, without weights. It takes the one thing that their values decide."""
    skeleton = build_skeleton(load_config(settings_folder, recipe.options), recipe.options, DTYPES[recipe.precision])
    return _complete(skeleton, recipe, None, token_rows)


def _complete(
    model: PreTrainedModel, recipe: Recipe, calibration: ResultStore | None, token_rows: list[int] | None
) -> BuiltModel:
    rows = model.get_input_embeddings().num_embeddings
    grew = recipe.tokenizer_size > rows
    if grew:
        _grow_embeddings(model, rows, recipe.tokenizer_size)
    freeze_other_modalities(model)
    base_stops = stop_token_ids(model.generation_config)
    _settle_generation(model, recipe)
    compression = recipe.compression_method()
    compression.transform(model, calibration)
    tie_bases(model, True)
    linear_names, peft = list(linear_layers(model)), None
    if recipe.adapter is not None:
        token_rows = _fresh_tokens(model, recipe, rows, base_stops) if token_rows is None else token_rows
        peft = _adapt(model, recipe, recipe.adapter, token_rows)
    compression.wrap(model)
    return BuiltModel(model, peft, grew, compression, linear_names, token_rows or [])


def _fresh_tokens(model: PreTrainedModel, recipe: Recipe, base_rows: int, base_stops: list[int]) -> list[int]:
    fresh_tokens = {*recipe.special_token_ids, *range(base_rows, recipe.tokenizer_size)}
    # A model that doesn't stop on an end marker, or cannot single it out, was not trained on the template.
    ends = recipe.end_token_ids if recipe.first_end_token_ids is None else recipe.first_end_token_ids
    if any(token not in base_stops or row_is_untrained(model, token) for token in ends):
        fresh_tokens |= {*ends, *recipe.template_token_ids}
    return sorted(fresh_tokens)


def _adapt(model: PreTrainedModel, recipe: Recipe, adapter: Lora, token_rows: list[int]) -> PeftModel:
    torch.manual_seed(recipe.seed)
    peft = add_lora(model, adapter, token_rows, narrow=recipe.narrow_targets)
    # After compression the adapter fits no published model, and peft must not put it on the original.
    config, is_original = peft.peft_config["default"], recipe.compression is None
    config.base_model_name_or_path = recipe.source.name if is_original else ""
    config.revision = recipe.source.commit if is_original else None
    return peft


@torch.no_grad()
def _grow_embeddings(model: PreTrainedModel, rows: int, needed: int) -> None:
    """New rows start at the mean of the old ones, which leaves predictions nearly as they were and needs no seed."""
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    model.resize_token_embeddings(needed, pad_to_multiple_of=8, mean_resizing=False)
    # Beside the embeddings and the head, some models have a table for each layer.
    for name, parameter in model.named_parameters():
        if parameter.shape != shapes[name]:
            old = shapes[name][0]
            parameter[old:] = parameter[:old].mean(0, dtype=torch.float64)
    log.info("The embeddings grew from %d to %d rows.", rows, model.get_input_embeddings().num_embeddings)


def _settle_generation(model: PreTrainedModel, recipe: Recipe) -> None:
    """Stop on the end markers that are trained, and drop settings that would keep the configuration from saving."""
    generation = model.generation_config
    stops = list(dict.fromkeys([*recipe.end_token_ids, *stop_token_ids(generation)]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    if generation.pad_token_id is None or generation.pad_token_id < 0:
        generation.pad_token_id = recipe.pad_token_id
    idle = [] if generation.do_sample else ["temperature", "top_k", "top_p", "min_p", "typical_p"]
    if (generation.num_beams or 1) == 1:
        idle += ["early_stopping", "length_penalty"]
    for name in idle:
        setattr(generation, name, None)
    # Otherwise transformers would rebuild it from config.json on loading.
    generation._from_model_config = False
    try:
        generation.validate(strict=True)
    except ValueError:
        log.warning("The model's generation settings contradict each other; only its special tokens are kept.")
        kept = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        model.generation_config = GenerationConfig(**kept)
