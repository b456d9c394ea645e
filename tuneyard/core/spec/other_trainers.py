"""What Axolotl, LLaMA-Factory and TRL call things: for `tuneyard init --from`, and for the hints at unknown keys."""

from typing import NamedTuple


class Names(NamedTuple):
    """Each tool's keys, separated by spaces, today's first."""

    axolotl: str
    llama_factory: str
    trl: str


def _everywhere(name: str) -> Names:
    return Names(name, name, name)


# By the spec's key. These take the same value under either name.
RENAMED = {
    "model": Names("base_model", "model_name_or_path", "model_name_or_path"),
    "model.revision": Names("revision_of_model model_revision", "model_revision", "model_revision"),
    "model.trust_remote_code": _everywhere("trust_remote_code"),
    "name": Names("wandb_name", "run_name", "run_name"),
    "data.max_length": Names("sequence_len", "cutoff_len", "max_length max_seq_length"),
    "data.eval_fraction": Names("val_set_size", "val_size", "test_split_size"),
    "data.system": Names("default_system_message", "default_system", "system_prompt"),
    "data.chat_template": Names("chat_template_jinja", "", "chat_template_path chat_template"),
    "data.template_options": Names("chat_template_kwargs trl.chat_template_kwargs", "", "chat_template_kwargs"),
    "training.epochs": Names("num_epochs", "num_train_epochs", "num_train_epochs"),
    "training.max_steps": _everywhere("max_steps"),
    "training.learning_rate": _everywhere("learning_rate"),
    "training.schedule": Names("lr_scheduler", "lr_scheduler_type", "lr_scheduler_type"),
    "training.warmup_ratio": _everywhere("warmup_ratio"),
    "training.warmup_steps": _everywhere("warmup_steps"),
    "training.eps": _everywhere("adam_epsilon"),
    "training.weight_decay": _everywhere("weight_decay"),
    "training.max_grad_norm": _everywhere("max_grad_norm"),
    "training.seed": _everywhere("seed"),
    "adapter.rank": Names("lora_r", "lora_rank", "lora_r"),
    "adapter.alpha": _everywhere("lora_alpha"),
    "adapter.dropout": _everywhere("lora_dropout"),
    "adapter.targets": Names("lora_target_modules", "lora_target", "lora_target_modules"),
    "adapter.base_bits": Names("", "quantization_bit", ""),
    "loss.beta": Names("trl.beta rl_beta dpo_beta orpo_alpha", "pref_beta", "beta"),
    "loss.label_smoothing": Names("dpo_label_smoothing", "dpo_label_smoothing", "label_smoothing"),
    "loss.sft_weight": Names("cpo_alpha rpo_alpha", "pref_ftx", "cpo_alpha rpo_alpha sft_weight"),
    "loss.gamma": _everywhere("simpo_gamma"),
    "loss.desirable_weight": Names("kto_desirable_weight", "kto_chosen_weight", "desirable_weight"),
    "loss.undesirable_weight": Names("kto_undesirable_weight", "kto_rejected_weight", "undesirable_weight"),
    "loss.group_size": Names("trl.num_generations", "", "num_generations"),
    "loss.max_new_tokens": Names("trl.max_completion_length", "", "max_completion_length"),
    "loss.temperature": Names("trl.temperature", "", "temperature"),
    "loss.updates": Names("trl.num_iterations", "", "num_iterations"),
    "loss.ratio": Names("trl.importance_sampling_level", "", "importance_sampling_level"),
    "loss.mask_cut_off": Names("trl.mask_truncated_completions", "", "mask_truncated_completions"),
    "checkpoint.every_steps": _everywhere("save_steps"),
    "checkpoint.keep": _everywhere("save_total_limit"),
    "evaluation.every_steps": _everywhere("eval_steps"),
    "evaluation.early_stopping.patience": Names("early_stopping_patience", "early_stopping_steps", ""),
    "resources.nodes": Names("", "", "num_machines"),
}

# By what to do instead. No key of the spec takes these keys' values as they are.
DIFFERENT = {
    "training.batch_size counts a whole step's examples: set it to micro-batch x accumulation steps x GPUs. "
    "Micro-batches are sized automatically, or in tokens by resources.micro_batch_tokens": (
        "micro_batch_size per_device_train_batch_size per_device_batch_size gradient_accumulation_steps"
    ),
    "evaluation is batched automatically": "eval_batch_size per_device_eval_batch_size",
    "examples are packed by default, and training.batch_size still counts examples": (
        "sample_packing packing neat_packing padding_free"
    ),
    "name the data in data.train": "datasets dataset_name dataset_mixer dataset_mixture pretraining_dataset",
    "name the data in data.eval": "test_datasets eval_dataset",
    "each source has its own max_examples, and data.max_examples limits their sum": "max_samples",
    "the model's own chat template is used, unless data.chat_template gives a file, Jinja or another model": "template",
    'data.train_on is "assistant" for the answers alone, or "all"': (
        "train_on_inputs train_on_prompt assistant_only_loss completion_only_loss"
    ),
    "data.max_length limits the prompt and the answer together": "max_prompt_length max_prompt_len",
    'set adapter to {"type": "lora"} for LoRA': "use_peft finetuning_type peft_config lora",
    'adapter.targets is "all" by default': "lora_target_linear",
    "set adapter.base_bits to 4 for QLoRA": "load_in_4bit",
    "a frozen base is held in 16 bits, or in 4 with adapter.base_bits": "load_in_8bit",
    "an adapter trains only its own weights, and the rows of new tokens": "lora_modules_to_save additional_target",
    "adapters are plain LoRA": "use_dora peft_use_dora use_rslora peft_use_rslora pissa_init loraplus_lr_ratio",
    "loss.type chooses the method": "rl stage pref_loss loss_type",
    "loss.rewards lists graders, each with its weight": "reward_funcs reward_weights",
    "loss.clip has GRPO's lower and upper bound, and training.eps is AdamW's": "epsilon epsilon_high",
    "the reference is the model as it is before the first step": "ref_model sync_ref_model",
    'training.optimizer is "adamw" or "lion"': "optim",
    "training.betas has both": "adam_beta1 adam_beta2",
    'training.precision is "bf16", "fp8" or "fp32"': "bf16 fp16 fp8 pure_bf16 torch_dtype",
    'set batching to "sort"': "group_by_length",
    'set checkpoint.export to "best"': "load_best_model_at_end",
    "evaluation.metric names it": "metric_for_best_model",
    "that happens after each epoch, unless checkpoint.every_steps or evaluation.every_steps is set": (
        "save_strategy saves_per_epoch eval_strategy evaluation_strategy evals_per_epoch"
    ),
    "resources.zero_stage and resources.offload are chosen automatically": "deepspeed fsdp fsdp_config",
    "resources.attention is chosen automatically": "flash_attention flash_attn attn_implementation",
    "resources.compile is chosen automatically": "torch_compile",
    "a job's outputs go to the service's storage, or to the --output of tuneyard train": "output_dir",
    "every step is logged, and the operator sets up trackers": "logging_steps report_to wandb_project",
    "resume the job itself, or start a new one from a checkpoint as its model": "resume_from_checkpoint",
}

OWN_KEYS = {name.rpartition(".")[2]: own for own, names in RENAMED.items() for name in " ".join(names).split()}
# As PEFT and torch spell them.
OWN_KEYS |= {"r": "adapter.rank", "target_modules": "adapter.targets", "lr": "training.learning_rate"}
ADVICE = {name: advice for advice, names in DIFFERENT.items() for name in names.split()}
