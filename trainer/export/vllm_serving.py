"""Whether and how vLLM serves an adapter apart from its base, as of vLLM 0.36."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file

from tuneyard.core import runs

from ..building.model import BuiltModel, Recipe
from ..modeling.adapter import adapted_experts
from .adapter_base import own_base_name
from .adapter_files import PREFIX

FOLDER = "vllm"

_RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)
_EXPERT_STACKS = {"gate_up_proj", "down_proj"}
_TOKEN_LAYERS = {"embed_tokens": torch.nn.Embedding, "lm_head": torch.nn.Linear}


class Serving(NamedTuple):
    obstacle: str | None = None
    command: str = ""
    has_own_folder: bool = False


def prepare_serving(built: BuiltModel, recipe: Recipe, folder: Path, *, was_dequantized: bool) -> Serving:
    """`folder` holds the adapter as peft saved it. Where vLLM needs another form, that is written into it."""
    assert recipe.adapter is not None
    layers = {
        name.removesuffix(".token_adapter"): module
        for name, module in built.model.named_modules()
        if isinstance(module, TrainableTokensLayer)
    }
    kinds = {name.rpartition(".")[2]: type(layer.get_base_layer()) for name, layer in layers.items()}
    stacks = {wrapper.parameter_name for wrapper in adapted_experts(built.model)}
    rank = max(recipe.adapter.rank, len(built.token_rows))
    obstacles = {
        "it was trained inside the compressed layers": recipe.compression is not None,
        "it was trained on a base that was held in another precision": recipe.adapter.base_bits or was_dequantized,
        "it was trained with other settings than the base's": recipe.options.context or recipe.options.arguments,
        "it has tokens beyond the base's vocabulary": built.grew,
        "it trains tokens' rows in a kind of embedding that vLLM cannot adapt": kinds and kinds != _TOKEN_LAYERS,
        "vLLM adapts experts only in both gate_up_proj and down_proj": stacks and stacks != _EXPERT_STACKS,
        f"it needs a rank of {rank}, and vLLM's highest is {_RANK_LIMITS[-1]}": rank > _RANK_LIMITS[-1],
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        return Serving(obstacle)

    path = runs.ADAPTER
    options = [f"--enable-lora --max-lora-rank {min(limit for limit in _RANK_LIMITS if limit >= rank)}"]
    if layers:
        _save_rows_as_lora(layers, folder)
        path += f"/{FOLDER}"
        options.append("--enable-lora-embedding-modules")
    if stacks:
        module = json.dumps({"name": "tuned", "path": path, "is_3d_lora_weight": True})
        options.append(f"--enable-mixed-moe-lora-format --lora-modules '{module}'")
    else:
        options.append(f"--lora-modules tuned={path}")
    # Or it would take the chat template and the stop tokens from the base.
    base = f"{runs.ADAPTER}/{own_base}" if (own_base := own_base_name(recipe)) else "BASE_MODEL"
    start = f"vllm serve {base} --tokenizer {runs.ADAPTER} --generation-config {runs.ADAPTER}"
    return Serving(command=" \\\n  ".join([start, *options]), has_own_folder=bool(layers))


@torch.no_grad()
def _save_rows_as_lora(layers: dict[str, Any], folder: Path) -> None:
    """vLLM refuses peft's trainable tokens. A change to k rows is exactly a LoRA of rank k, with one factor one-hot."""
    config: Any = LoraConfig.from_pretrained(str(folder))
    saved = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    tensors = {name: tensor for name, tensor in saved.items() if "trainable_tokens" not in name}
    scaling = config.lora_alpha / config.r
    for name, layer in layers.items():
        ids, base = layer.token_indices["default"], layer.get_base_layer()
        change = (layer.trainable_tokens_delta["default"].float() - base.weight[ids].float()) / scaling
        one_hot = torch.zeros(len(ids), len(base.weight), dtype=torch.bfloat16)
        one_hot[range(len(ids)), ids] = 1
        if isinstance(base, torch.nn.Embedding):
            factors = {"lora_embedding_A": one_hot, "lora_embedding_B": change.T}
        else:
            factors = {"lora_A.weight": change, "lora_B.weight": one_hot.T}
        tensors |= {f"{PREFIX}{name}.{key}": factor.contiguous() for key, factor in factors.items()}
        # The same scaling as the other layers', for releases of vLLM that read neither pattern.
        config.rank_pattern[name], config.alpha_pattern[name] = len(ids), scaling * len(ids)
    config.target_modules = {*(config.target_modules or ()), *layers}
    config.trainable_token_indices = None
    config.save_pretrained(str(folder / FOLDER))
    save_file(tensors, folder / FOLDER / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
