"""Axolotl's configurations."""

from tuneyard.core.spec.other_trainers import ADVICE

from . import methods, sources, training
from .config import Config, ConfigError
from .draft import Draft
from .sources import Entry

_METHODS = {"dpo": "dpo", "ipo": "dpo", "simpo": "simpo", "orpo": "orpo", "kto": "kto", "grpo": "grpo"}
_FAST_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "swanlab", "expert_parallel", "lm_eval")
_OWN_PROMPTS = "the rows are read, but written in the model's chat template, not in this prompt format"
# The types for preferences that are named `<template>.<layout>`, by layout. Rows of the others need no mapping.
_PAIR_PROMPTS = {"default": None, "intel": "question", "icr": "input", "argilla": "instruction"}
_PAIR_PROMPTS |= {"prompt_pairs": "prompt", "ultra": "prompt", "argilla_chat": None}
_FIELDS = {f"field_{part}": part for part in ("messages", "tools", "system", "prompt", "input", "label")}
_FIELDS |= {"field_instruction": "prompt", "field_output": "response", "field_completion": "response"}
_FIELDS |= {"field_chosen": "chosen", "field_rejected": "rejected"}


def convert(draft: Draft) -> None:
    config = draft.config
    for key in ("reward_model", "process_reward_model"):
        if config.take(key, bool):
            raise ConfigError(f"{key} trains a reward model, which Tuneyard does not")
    methods.carry_model(draft, "lora_model_dir")
    _carry_tokens(draft)
    _carry_loss(draft)
    _carry_adapter(draft)
    _carry_data(draft)
    training.carry_optimizer(draft, "optimizer", epochs=1, learning_rate=None, schedule="cosine", warmup_ratio=0.03)
    _carry_batch(draft)
    training.carry_checkpoints(draft)
    if plugins := config.names("plugins"):
        if others := [each for each in plugins if not any(f".{name}." in each for name in _FAST_PLUGINS)]:
            draft.lose("plugins", f"there is nothing like {', '.join(each.rpartition('.')[2] for each in others)}")
        else:
            draft.unneeded.append("plugins")


def _carry_tokens(draft: Draft) -> None:
    special = draft.config.section("special_tokens")
    # Old configurations name roles there, such as `pad_token`, as they do under `special_tokens`.
    tokens = [] if isinstance(draft.config.peek("tokens"), dict) else draft.config.take("tokens", list[str], [])
    tokens += special.take("additional_special_tokens", list[str], [])
    methods.carry_tokens(draft, tokens, "tokens and additional_special_tokens")


def _carry_loss(draft: Draft) -> None:
    config = draft.config
    name = config.take("rl", str) if config.take("rl", object) else None
    if name is not None and name not in _METHODS:
        raise ConfigError(f"rl: {name} is a method that Tuneyard lacks; it has {', '.join(_METHODS)}")
    methods.carry_loss(draft, _METHODS.get(name or "", "cross_entropy"), "rl")
    if name == "ipo":
        methods.carry_dpo_variant(draft, ["ipo"], [], "rl")
    elif name == "dpo":
        weights = config.take("dpo_loss_weights", list[float], [])
        methods.carry_dpo_variant(draft, config.names("dpo_loss_type") or ["sigmoid"], weights, "dpo_loss_type")
    elif name == "grpo":
        methods.carry_grpo(draft, config.section("trl"))


def _carry_adapter(draft: Draft) -> None:
    adapter = draft.config.take("adapter", str, "")
    if adapter not in ("", "lora", "qlora"):
        raise ConfigError(f"adapter: {adapter} is one that Tuneyard lacks; it has lora and qlora")
    if adapter:
        methods.carry_lora(draft, rank=None, alpha=None)
    if draft.config.take("load_in_4bit", bool):
        methods.carry_four_bits(draft, "load_in_4bit")
    elif adapter == "qlora":
        methods.carry_four_bits(draft, "adapter")


def _carry_data(draft: Draft) -> None:
    config = draft.config
    if "pretraining_dataset" in config:
        if isinstance(name := config.peek("pretraining_dataset"), str):
            config.values["pretraining_dataset"] = [{"path": name}]
        key = "pretraining_dataset"
    else:
        key = "datasets"
    entries = [_entry(draft, each, is_text=key != "datasets") for each in config.sections(key)]
    sources.carry_sources(draft, "data.train", entries, key)
    held_out = [_entry(draft, each) for each in config.sections("test_datasets")]
    sources.carry_sources(draft, "data.eval", held_out, "test_datasets")
    sources.carry_held_out(draft, config, "val_set_size")

    is_text = bool(entries) and all("text" in each.columns for each in entries)
    if is_text and (config.peek("sample_packing") or key != "datasets"):
        draft.set("data.text_mode", "blocks", "sample_packing" if key == "datasets" else key)
        draft.note("Texts are joined into blocks, in which a document sees the one before it.")
    elif is_text:
        draft.note("A text that is longer than data.max_length is cut off. Axolotl splits it into several examples.")
    if draft.method == "grpo":  # Axolotl does not limit its prompts or answers by it.
        draft.unneeded += ["sequence_len"] * (config.take("sequence_len", int) is not None)
    else:
        draft.carry("data.max_length", int, 512)
        strategy = config.take("excess_length_strategy", str, "drop")
        own, done = ("truncate", "cut off") if draft.method == "cross_entropy" else ("drop", "dropped")
        if strategy != own and not is_text:
            draft.note(f"Examples over data.max_length are {done}, where Axolotl would {strategy}. check counts them.")
    if config.take("train_on_inputs", bool):
        draft.set("data.train_on", "all", "train_on_inputs")
    if not config.take("shuffle_merged_datasets", bool, True) and config.take("curriculum_sampling", bool):
        draft.set("data.shuffle", False, "curriculum_sampling")
    draft.carry("data.system", str)
    _check_template(draft, config)
    sources.carry_template(draft)


def _check_template(draft: Draft, config: Config) -> None:
    name = config.take("chat_template", str, "tokenizer_default")
    if name != "jinja" and not name.startswith("tokenizer_default"):
        draft.lose("chat_template", ADVICE["template"], config)


def _entry(draft: Draft, config: Config, *, is_text: bool = False) -> Entry:
    entry = sources.listed_dataset(draft, config)
    config.take("ds_type", str)  # The format is detected.
    _check_template(draft, config)
    _check_roles(draft, config)
    fields = config.section("type") if isinstance(config.peek("type"), dict) else config
    entry.columns = {part: name for key, part in _FIELDS.items() if (name := fields.take(key, str))}
    kind = "user_defined" if fields is not config else config.take("type", str, "")
    template, _, layout = kind.partition(".")
    if is_text or kind in ("completion", "pretrain"):
        entry.columns["text"] = config.take("field", str) or config.take("text_column", str, "text")
    elif template == "user_defined":
        _check_formats(draft, fields, entry)
    elif template in ("chatml", "llama3") and layout in _PAIR_PROMPTS:
        draft.lose("type", _OWN_PROMPTS, config)
        if prompt := _PAIR_PROMPTS[layout]:
            entry.columns = {"prompt": prompt} | entry.columns
    elif kind.partition(":")[0] == "alpaca":
        draft.lose("type", _OWN_PROMPTS, config)
        entry.columns = {"prompt": "instruction", "response": "output"}
    elif template in ("chat_template", "passthrough", "") or kind == "orpo.chat_template":
        if kind == "chat_template" and draft.method == "cross_entropy":
            entry.columns = {"messages": "messages"} | entry.columns
    else:
        draft.lose("type", f"in place of {kind}, the columns are detected; see them with tuneyard check", config)
    return entry


def _check_formats(draft: Draft, fields: Config, entry: Entry) -> None:
    """Axolotl writes such rows in no chat template but their formats."""
    if draft.method == "cross_entropy":
        entry.columns = {"prompt": "instruction", "response": "output"} | entry.columns
    if fields.take("system_prompt", str):
        draft.lose("system_prompt", "set it as data.system, which is for all sources", fields)
    formats = [key for key in fields.values if key.endswith("format") and key in fields]
    for key in formats:
        draft.lose(key, _OWN_PROMPTS, fields)
    if not formats:
        draft.note("Prompts are written in the model's chat template, where Axolotl used none.")


def _check_roles(draft: Draft, config: Config) -> None:
    """The usual spellings of a chat are all read, so they need no mapping."""
    reason = "a chat is read by its usual keys and roles, so rename these in the data"
    for part in ("role", "content"):
        if not sources.is_usual(part, config.take(f"message_field_{part}", str, part)):
            draft.lose(f"message_field_{part}", reason, config)
    mappings = config.take("message_property_mappings", dict, {})
    if not all(sources.is_usual(part, key) for part, key in mappings.items()):
        draft.lose("message_property_mappings", reason, config)
    roles = config.section("roles")
    for role in roles.values:
        if not all(sources.is_usual(role, word) for word in roles.names(role)):
            draft.lose(role, reason, roles)
    if not all(sources.is_usual("assistant", role) for role in config.names("roles_to_train")):
        draft.lose("roles_to_train", ADVICE["train_on_inputs"], config)


def _carry_batch(draft: Draft) -> None:
    config = draft.config
    factors = {key: config.count(key, 1) for key in ("micro_batch_size", "gradient_accumulation_steps")}
    if "batch_size" in config and "gradient_accumulation_steps" not in config:
        factors = {"batch_size": config.count("batch_size", 1)}
        draft.note("batch_size is taken as one GPU's share of a step. Axolotl's releases differ on that.")
    sharing = config.count("tensor_parallel_size", 1)
    sharing *= max(config.count("context_parallel_size", 1), config.count("sequence_parallel_degree", 1))
    gpus = None
    if "dp_shard_size" in config or "dp_replicate_size" in config:
        gpus = sharing * config.count("dp_shard_size", 1) * config.count("dp_replicate_size", 1)
        gpus *= config.count("expert_parallel_size", 1)
    elif config.peek("use_ray"):
        gpus = config.count("ray_num_workers", 1)
    packing = "sample_packing" if config.take("sample_packing", bool) else None
    training.carry_batch(draft, factors, gpus, packing=packing, gpus_a_batch=sharing)
