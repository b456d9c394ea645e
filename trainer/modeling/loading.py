"""Loading a model as it was published, with or without its weights."""

import copy
import io
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import ModelOptions

from .config import auto_class, has_text_class, is_dequantized, load_config
from .towers import freeze_other_modalities, spare_parameters


def load_pretrained(
    folder: Path, options: ModelOptions, dtype: torch.dtype, *, may_be_quantized: bool = False
) -> tuple[PreTrainedModel, dict[str, set[str]]]:
    """The model, and the keys that its files lack or have to spare, which transformers would only warn of."""
    config = load_config(folder, options, may_be_quantized=may_be_quantized)
    model, keys = _load_as(auto_class(config), folder, config, options, dtype)
    towers = spare_parameters(model)
    of_towers = {name for name, parameter in model.named_parameters() if parameter in towers}
    if of_towers and of_towers <= keys.get("missing", set()) and has_text_class(config):
        del model, towers  # Its files were stripped of them, and its configuration was left as it was.
        config = load_config(folder, options, may_be_quantized=may_be_quantized)
        return _load_as(AutoModelForCausalLM, folder, config, options, dtype)
    return model, keys


@torch.no_grad()
def load_for_inference(folder: Path, options: ModelOptions, dtype: torch.dtype) -> PreTrainedModel:
    """Any export or published model, on the host."""
    with redirect_stderr(io.StringIO()):  # compressed-tensors' progress bars have no switch.
        try:
            model, keys = load_pretrained(folder, options, dtype, may_be_quantized=True)
        except SafetensorError as error:
            message = f"The weights in {options.name} are damaged. Fetch them again."
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, message) from error
        keys.pop("unexpected", None)
        if keys:
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, f"{options.name} has {describe_keys(keys)}. Fetch it again.")
        # A packed model unpacks its weights on its first forward pass.
        model.eval()(input_ids=torch.zeros((1, 1), dtype=torch.long))
    return model


def _load_as(
    kind: Any, folder: Path, config: PreTrainedConfig, options: ModelOptions, dtype: torch.dtype
) -> tuple[PreTrainedModel, dict[str, set[str]]]:
    model, report = kind.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        trust_remote_code=options.trust_remote_code,
        attn_implementation=_own_attention(config),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        weights_only=True,
    )
    if is_dequantized(config):
        # transformers 5.17 widens MXFP4 to bf16 whatever was asked for, and would undo the widening on saving.
        model._weight_conversions = None
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, dtype))
    keys = {
        "missing": set(report["missing_keys"]),
        "unexpected": set(report["unexpected_keys"]),
        "wrongly shaped": {entry[0] for entry in report["mismatched_keys"]},
    }
    return model, {kind: names for kind, names in keys.items() if names}


def _own_attention(config: PreTrainedConfig) -> str | None:
    """What generation and calibration use, and a model that cannot take ours."""
    # On an H100 PyTorch prefers cuDNN, which plans anew for each shape, and so for each generated token. With a mask
    # or few key heads it has also given wrong values (PyTorch's issues 193893 and 196678).
    torch.backends.cuda.enable_cudnn_sdp(False)
    # PyTorch's fused attention has no soft cap.
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def describe_keys(keys: dict[str, set[str]]) -> str:
    return "; ".join(f"{len(names)} {kind} weights, such as {min(names)}" for kind, names in keys.items())


def build_skeleton(
    config: PreTrainedConfig, options: ModelOptions, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """The model's layers and shapes, without weights."""
    with torch.device("meta"):
        model = auto_class(config).from_config(
            copy.deepcopy(config),
            dtype=dtype,
            trust_remote_code=options.trust_remote_code,
            attn_implementation=_own_attention(config),
        )
    freeze_other_modalities(model)
    return model


def stop_token_ids(generation: GenerationConfig) -> list[int]:
    ids = generation.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])
