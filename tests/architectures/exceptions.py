"""What an architecture's tiny configuration needs beyond the rules. `...` leaves a setting to its class."""

_LOW_PAD = {"pad_token_id": 1}  # It also numbers a row of the positions.
_MAMBA = {"mamba_d_head": 16}
_HEAD = {"head_dim": 8}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"] * 2}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 260, "<|extra_200|>": 261}}
_SMALL_CODEC = {"base_channels": 32, "latent_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
_COMPASS = {
    "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
}
_GEMMA = {"global_head_dim": 16}
_DOTS = {"per_layer_config": {}, "head_dim": 16}
_MOLMO = {"adapter_config": {"vision_feature_layer": [0]}, "text_config": {"rope_scaling_layers": ...}}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
_BYTES = {"hidden_size_global": 32, "vocab_size": 264}

EXCEPTIONS = {
    **dict.fromkeys(("camembert", "data2vec-text", "roberta", "roberta-prelayernorm", "xglm"), _LOW_PAD),
    **dict.fromkeys(("xlm-roberta", "xlm-roberta-xl"), _LOW_PAD),
    **{name: {"text_config": _LOW_PAD} for name in ("kosmos-2", "kosmos-2.5")},
    **dict.fromkeys(("bamba", "falcon_h1", "granitemoehybrid"), _MAMBA),
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), _HEAD),
    **dict.fromkeys(("molmo2", "molmo3"), _MOLMO),
    "apertus1p5": {
        "audio_config": {"codebook_dim": 32, "decoder_hidden_size": 32, "decoder_num_layers": 1, "codebook_size": 4}
    }
    | {"vision_config": _SMALL_CODEC | {"codebook_size": 4}, "image_token_offset": 256, "audio_token_offset": 260},
    "blt": {"encoder_hash_byte_group_vocab": 16, "encoder_config": _BYTES, "decoder_config": _BYTES},
    "chameleon": _IMAGE_TOKENS | {"vq_config": _SMALL_CODEC},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": _EXPERTS | _SPARSE},
    "deepseek_v2": _EXPERTS,
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 4, "n_output_layers": 2, "num_hidden_layers": 8}
    | {"layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2},
    "dots1": _EXPERTS,
    "dots3_note": {"text_config": _DOTS, "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32}}
    | {"audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32}},
    "dots3_note_text": _DOTS,
    "emu3": _IMAGE_TOKENS | {"vq_config": _SMALL_CODEC},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1", "spatial_target_layers": [0]}
    | {"vision_config": {"hidden_size": 64}},
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _GEMMA),
    **{name: {"text_config": _GEMMA} for name in ("gemma4", "gemma4_unified")},
    "inkling_mm_model": {"vision_config": {"n_layers": 6, "patch_size": 2}},  # Fewer layers need SciPy.
    "muse_spark": {"text_config": {"qk_scale_factor": 1.0}},  # Sharp attention magnifies rounding beyond the tolerance.
    "hrm_text": {"num_layers_per_stack": 2, "num_hidden_layers": 16},
    "hunyuan_vl": {"text_config": _HEAD | _SECTIONS},
    "janus": {"vq_config": _SMALL_CODEC},
    "kolibri1_1": {
        "index_layers": [1, 3],
        "kv_source_layers": ...,
        "mlp_only_layers": [0],
        "head_dim": 16,
        "index_num_heads": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "mistral4": {"head_dim": ..., "rope_parameters": ...},
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl": {"text_config": _SECTIONS},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "is_decoder": True},
    "step3p7": {"text_config": {"sliding_window": 6}},
    "unlimited_ocr": {"text_config": {"num_key_value_heads": 4}},
    "xlm": {"causal": True},
    "xmod": _LOW_PAD | {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16, "num_key_value_heads": 4, "mamba_dt_rank": 4},
    "zamba2": dict.fromkeys(("attention_hidden_size", "attention_head_dim", "mamba_headdim", "hybrid_layer_ids"), ...),
    "zaya": {"num_experts_per_tok": 1},
}

# Where a class refuses its own defaults, what its config.json needs to be read at all.
REQUIRED = {"gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}}
