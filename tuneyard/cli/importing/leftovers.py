"""Accounting for each key that no converter has read."""

from fnmatch import fnmatchcase
from typing import Any

from tuneyard.core.spec.other_trainers import ADVICE, OWN_KEYS

from .draft import Draft

# Whatever their values, they have no bearing on the trained weights but for rounding.
_UNNEEDED = """
    output_dir overwrite_* *cache_dir dataset_prepared_path tokenized_path skip_prepare_dataset save_* saves_per_epoch
    eval_* evals_per_epoch evaluation_strategy do_train do_eval do_predict per_device_eval_batch_size greater_is_better
    log_* logging_* report_to disable_tqdm plot_loss num_completions_to_print include_*token* include_tkps debug
    wandb_* use_wandb mlflow_* use_mlflow comet_* use_comet swanlab_* use_swanlab trackio_* use_tensorboard *otel_*
    hub_* push_to_hub *_hub_token hf_use_auth_token loss_watchdog_* profiler_* compute_accuracy
    deepspeed fsdp fsdp_* ddp ddp_* local_rank device_map ray_* use_ray resources_per_worker expert_parallel_size
    *gradient_checkpointing* activation_checkpointing* *_offloading use_reentrant_gc low_cpu_mem_usage *gc_steps
    *_attention attn_implementation flash_attn* use_flash_attention_2 flex_attn_* fused_attn_kernel torch_compile* tf32
    liger_* *use_liger_* enable_liger_kernel use_unsloth* unsloth_* lora_*_kernel use_*kernels *cut_cross_entropy
    chunked_cross_entropy* tiled_mlp* experts_implementation use_scattermoe use_sonicmoe
    experimental_skip_move_to_device fp8_enable_fsdp_* fp8_backend
    dataloader_* *num_proc *num_workers dataset_processes preprocessing_batch_size remove_unused_columns
    pad_token pad_to_* padding_free *_padding_free sample_packing_* batch_flattening precompute_ref_*
    use_vllm vllm vllm_* ds3_gather_for_generation auto_resume_from_checkpoints strict env
    model_type tokenizer_type processor_type is_*_derived_model lora_fan_in_fan_out lora_task_type torch_dtype dtype
    upcast_layernorm double_quantization use_bnb_nested_quant bnb_4bit_quant_storage
""".split()  # noqa: SIM905
# These match a pattern above, and do have a bearing.
_NEEDED = ["dataloader_drop_last", "eval_dataset", "vllm_*_regex", "s2_attention", "sample_packing_sequentially"]
# With these values they say what Tuneyard does anyway.
_AGREEING: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "label_smoothing_factor": (0,),
    "neftune_noise_alpha": (0,),
    "pref_ftx": (0,),
    "quantization_method": ("bnb", "bitsandbytes"),
    "quantization_type": ("nf4",),
    "bnb_4bit_quant_type": ("nf4",),
    "truncation_mode": ("keep_start",),
    "mix_strategy": ("concat",),
    "f_divergence_type": ("reverse_kl",),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "field_thinking": ("reasoning_content", "thinking", "reasoning"),
    "disable_dropout": (True,),
    "average_tokens_across_devices": (True,),
    "ignore_pad_token_for_loss": (True,),
    "freeze_vision_tower": (True,),
    "freeze_multi_modal_projector": (True,),
}
# Switches for what Tuneyard lacks, which agree with it when they are off.
_SWITCHES = """
    use_* peft_use_* load_in_8bit pissa_init pure_bf16 gptq float16 mask_history *streaming sync_ref_model resize_*
    dataloader_drop_last shift_attn train_from_scratch auto_find_batch_size resume_from_checkpoint s2_attention
""".split()  # noqa: SIM905
_REASONS = {
    "eos_token": "the stop token is the one that ends the chat template's turns",
    "eot_tokens": "the stop token is the one that ends the chat template's turns",
    "enable_thinking": "set it in data.template_options, if the model's template reads it",
    "mask_history": "every answer of a chat is trained on, unless it has a weight of 0",
    "interleave_probs": "give each source a weight, which says how often its rows appear in an epoch",
    "fraction": "give each source a weight, which says how often its rows appear in an epoch",
    "rope_scaling": "set model.context, with the new length",
    "pure_bf16": "master weights are kept in fp32",
    "qat": "see compression, which has its own formats",
    **dict.fromkeys(("images", "videos", "audios"), "only text is trained on"),
    **dict.fromkeys(("top_p", "top_k", "min_p", "repetition_penalty"), "answers are sampled by temperature alone"),
}


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def account_for_the_rest(draft: Draft) -> None:
    for name, key, value in draft.config.untaken():
        if _matches(key, _UNNEEDED) and not _matches(key, _NEEDED):
            draft.unneeded.append(name)
        elif value in _AGREEING.get(key, ()) or (value is False and _matches(key, _SWITCHES)):
            continue
        elif key in OWN_KEYS and key not in _REASONS:
            draft.lost[name] = f"it is for another method or tool; set {OWN_KEYS[key]} if it should apply"
        else:
            draft.lost[name] = _REASONS.get(key) or ADVICE.get(key) or "Tuneyard knows no counterpart"
