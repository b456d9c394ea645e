"""A model's configuration, with the spec's changes."""

import difflib
import math
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as VISION_LANGUAGE

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import ContextExtension, ModelOptions
from tuneyard.models._architectures import ARCHITECTURES

# Formats in which makers publish their only weights, and which transformers widens with plain PyTorch.
_DEQUANTIZED = ("mxfp4", "fp8")


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    value_size: int

    @property
    def query_width(self) -> int:
        return self.queries * self.size

    @property
    def key_width(self) -> int:
        return self.keys * self.size

    def of_one_rank(self, ranks: int) -> "Heads":
        """In sequence parallelism: the fewest queries that cover all, with the fewest keys that serve equal numbers."""
        queries, per_key = -(-self.queries // ranks), self.queries // self.keys
        return Heads(queries, queries // math.gcd(queries, per_key), self.size, self.value_size)


def _layer_configs(config: Any) -> list[Any]:
    """Where layers differ, as Gemma 4's do, the whole model's configuration refuses to answer for them."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def setting(config: Any, *names: str) -> Any:
    """The first that the family has, or None. Of layers that differ, the largest."""
    for name in names:
        given = [getattr(layer, name, None) for layer in _layer_configs(config)]
        if values := [each for value in given for each in (value if isinstance(value, list) else [value]) if each]:
            return max(values)
    return None


def head_shapes(config: Any) -> list[Heads]:
    """Of a text model's configuration: each kind of layer's. A model without attention has no heads."""

    def of(layer: Any) -> Heads:
        queries = setting(layer, "num_attention_heads") or 0
        size = setting(layer, "qk_head_dim", "head_dim") or layer.hidden_size // max(1, queries)
        keys = setting(layer, "num_key_value_heads") or queries
        return Heads(queries, keys, size, setting(layer, "v_head_dim") or size)

    return list(dict.fromkeys(map(of, _layer_configs(config))))


def attention_heads(config: Any) -> Heads:
    """Those of the layers that take the most memory."""
    return max(head_shapes(config), key=lambda heads: heads.query_width + heads.key_width)


def auto_class(config: PreTrainedConfig) -> Any:
    """What loads the model whole, as it was published. `AutoModelForCausalLM` would leave some towers out."""
    is_published_for_text = CAUSAL.get(config.model_type) in (config.architectures or [])
    own_code = getattr(config, "auto_map", {})
    has_towers = config.model_type in VISION_LANGUAGE or "AutoModelForImageTextToText" in own_code
    if has_towers and not is_published_for_text and "AutoModelForCausalLM" not in own_code:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def has_text_class(config: PreTrainedConfig) -> bool:
    """Whether the family has a second class, for its language model alone."""
    return config.model_type in CAUSAL.keys() & VISION_LANGUAGE.keys() and (
        CAUSAL[config.model_type] != VISION_LANGUAGE[config.model_type]
    )


def is_dequantized(config: PreTrainedConfig) -> bool:
    """Whether loading widens the weights that this configuration, from `load_config`, describes."""
    stored = getattr(config, "quantization_config", None)
    return isinstance(stored, dict) and stored.get("quant_method") in _DEQUANTIZED


def load_config(folder: Path, options: ModelOptions, *, may_be_quantized: bool = False) -> PreTrainedConfig:
    def unsupported(reason: str) -> RunError:
        return RunError(ErrorCode.MODEL_UNSUPPORTED, f"{options.name} {reason}")

    try:
        config, unused = AutoConfig.from_pretrained(
            folder, trust_remote_code=options.trust_remote_code, return_unused_kwargs=True, **options.arguments
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise unsupported("brings its own code. If you trust it, set model.trust_remote_code.") from error
        cause = " ".join(str(error).split())[:300]
        raise unsupported(f"has a configuration that did not load ({cause}). Check it, and model.arguments.") from error
    for key in options.arguments.keys() & unused.keys():
        nearest = difflib.get_close_matches(key, config.to_dict(), n=1, cutoff=0)[0]
        message = f"model.arguments.{key} is not a setting of {options.name}; the nearest is {nearest}."
        raise RunError(ErrorCode.INVALID_SPEC, message)
    is_factorised = isinstance(config, tuple(each.config_class for each in ARCHITECTURES.values()))
    has_own_class = is_factorised or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_known = has_own_class or config.model_type in CAUSAL or auto_class(config) is AutoModelForImageTextToText
    if config.is_encoder_decoder or config.get_text_config().is_encoder_decoder or not is_known:
        kind = "an encoder and a decoder" if is_known else "no language model's head"
        raise unsupported(f"is a {config.model_type} model, with {kind}. Choose a decoder-only causal language model.")
    is_quantized = any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    if is_dequantized(config):
        config.quantization_config["dequantize"] = True
    elif is_quantized and not may_be_quantized:
        raise unsupported("is quantized. Start from its unquantized weights.")
    if options.context is not None:
        _extend_context(config.get_text_config(), options.context)
    return config


def context_length(config: PreTrainedConfig) -> int | None:
    """None for a model without a limit, as with ALiBi or recurrence."""
    text = config.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The rotary settings: one dictionary, or one per kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    per_layer = [value for value in settings.values() if isinstance(value, dict)]
    return per_layer or ([settings] if settings else [])


def _extend_context(config: PreTrainedConfig, wanted: ContextExtension) -> None:
    def refused(reason: str) -> RunError:
        return RunError(ErrorCode.INVALID_SPEC, f"model.context cannot be applied: {reason}.")

    current = context_length(config)
    if not rope_settings(config) or current is None:
        raise refused(f"a {config.model_type} model has no rotary positions; remove it")
    if wanted.length < current:
        raise refused(f"the model's context is already {current} tokens; remove it, or ask for more")
    for rope in rope_settings(config):
        if wanted.rope_theta is not None:
            rope["rope_theta"] = wanted.rope_theta
        if wanted.rope_scaling == "none":
            continue
        existing = rope.get("rope_type", "default")
        if existing not in ("default", wanted.rope_scaling):
            raise refused(f'the model already has "{existing}" scaling; set rope_scaling to "none" to keep that')
        original = rope.get("original_max_position_embeddings") or round(current / rope.get("factor", 1))
        rope.update(rope_type=wanted.rope_scaling, factor=wanted.length / original)
        if wanted.rope_scaling == "yarn":
            rope["original_max_position_embeddings"] = original
    config.max_position_embeddings = wanted.length
