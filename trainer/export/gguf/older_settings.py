"""What the converter looks for, and transformers has since stopped saving."""

import re
from typing import Any


def with_older_names(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config") or config
    rotated = (text.get("rope_parameters") or {}).get("partial_rotary_factor")
    older = {"n_ctx": text.get("n_positions"), "partial_rotary_factor": rotated, "rotary_pct": rotated}
    if text.get("model_type") == "lfm2":
        older["block_ff_dim"] = text["intermediate_size"]
    if text.get("model_type") == "gemma4_text":  # Its global layers are those that have settings of their own.
        own: dict[str, int] = next(iter((text.get("per_layer_config") or {}).values()), {})
        older["global_head_dim"] = own.get("head_dim", text["head_dim"])
        older["num_global_key_value_heads"] = own.get("num_key_value_heads")
    text.update({name: value for name, value in older.items() if value is not None})
    return config


def add_unused_weights(tensors: dict[str, Any], text: dict[str, Any]) -> None:
    """Gemma's blocks that borrow keys and values are saved without their own, which llama.cpp loads and never uses."""
    if not (shared := text.get("num_kv_shared_layers")):
        return
    kinds = text["layer_types"]
    for block in range(len(kinds) - shared, len(kinds)):
        alike = rf"(?<=\.layers\.){kinds.index(kinds[block])}(?=\.self_attn\.[kv]_)"
        for name in [name for name in tensors if re.search(alike, name) and "_tower" not in name]:
            tensors.setdefault(re.sub(alike, str(block), name), tensors[name])
