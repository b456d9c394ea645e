"""LLaMA-Factory's configurations, whose datasets are described in a `dataset_info.json`."""

from pathlib import Path

from tuneyard.core.spec.other_trainers import ADVICE

from . import methods, sources, training
from .config import Config, ConfigError, read_config
from .draft import Draft
from .sources import Entry

_INFO = "dataset_info.json"
_COLUMNS = {"prompt": "prompt", "query": "input", "response": "response", "messages": "messages", "system": "system"}
_COLUMNS |= {"tools": "tools", "chosen": "chosen", "rejected": "rejected", "kto_tag": "label"}
_TAGS = {"role": "role", "content": "content", "user": "user", "assistant": "assistant", "system": "system"}
_TAGS |= {"observation": "tool", "function": "call"}


def convert(draft: Draft) -> None:
    config = draft.config
    if not config.take("do_train", bool, "export_dir" not in config and "infer_backend" not in config):
        raise ConfigError(f"{draft.options.path} trains nothing; give the configuration that has do_train: true")
    if (stage := config.take("stage", str, "sft")) not in ("pt", "sft", "dpo", "kto"):
        raise ConfigError(f"stage: {stage} is a method that Tuneyard lacks; it has pt, sft, dpo and kto")
    methods.carry_model(draft, "adapter_name_or_path")
    tokens = [name for key in ("add_tokens", "add_special_tokens", "new_special_tokens") for name in config.names(key)]
    methods.carry_tokens(draft, tokens, "add_tokens and add_special_tokens")
    _carry_loss(draft, stage)
    _carry_adapter(draft)
    is_packed = config.take("packing", bool, stage == "pt") | config.take("neat_packing", bool, False)
    _carry_data(draft, stage, is_packed=is_packed)
    training.carry_optimizer(draft, "optim", epochs=3, learning_rate=5e-5, schedule="linear", warmup_ratio=0)
    defaults = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    factors = {key: config.count(key, default) for key, default in defaults.items()}
    gpus = config.count("ray_num_workers", 1) if "ray_num_workers" in config else None
    packing = "packing" if config.peek("packing") else "neat_packing"
    training.carry_batch(draft, factors, gpus, packing=packing if is_packed and stage == "sft" else None)
    training.carry_checkpoints(draft)


def _carry_loss(draft: Draft, stage: str) -> None:
    loss = draft.config.take("pref_loss", str, "sigmoid")
    if stage == "dpo" and loss in ("orpo", "simpo"):
        methods.carry_loss(draft, loss, "pref_loss")
    else:
        methods.carry_loss(draft, stage if stage in ("dpo", "kto") else "cross_entropy", "stage")
    if draft.method == "dpo":
        methods.carry_dpo_variant(draft, [loss], [], "pref_loss")


def _carry_adapter(draft: Draft) -> None:
    config = draft.config
    if (kind := config.take("finetuning_type", str, "lora")) not in ("lora", "full"):
        raise ConfigError(f"finetuning_type: {kind} is a method that Tuneyard lacks; it has full and lora")
    if kind == "lora":
        methods.carry_lora(draft, rank=8, alpha=2 * config.count("lora_rank", 8), targets="all")
        draft.origins["adapter.type"] = draft.origin("finetuning_type")
    if (bits := config.take("quantization_bit", int)) == 4:
        methods.carry_four_bits(draft, "quantization_bit")
    elif bits is not None:
        draft.lose("quantization_bit", ADVICE["load_in_8bit"])


def _carry_data(draft: Draft, stage: str, *, is_packed: bool) -> None:
    config = draft.config
    folder = config.take("dataset_dir", str, "data")
    path = draft.find(f"{folder}/{_INFO}") or (None if "dataset_dir" in config else draft.find(_INFO))
    info = None if path is None else read_config(path, f"{_INFO}: ")
    if info is not None:
        config.adopt(info)
        info.dismiss()  # The datasets that this run does not use.
    most = config.take("max_samples", int)
    for key, their_key in (("data.train", "dataset"), ("data.eval", "eval_dataset")):
        entries = []
        for name in config.names(their_key):
            if folder == "ONLINE":
                entry = Entry([{"dataset": name}])
            elif path is None or info is None:
                entry = sources.missing(f"the dataset {name}, since there is no {folder}/{_INFO} to describe it")
            elif not isinstance(described := info.values.get(name), dict):
                entry = sources.missing(f"the dataset {name}, which {path} does not describe")
            else:
                info.adopt(own := Config(described, f"{info.prefix}{name}."))
                entry = _entry(draft, own, path.parent, stage)
            entry.max_examples = min(filter(None, [entry.max_examples, most]), default=None)
            entries.append(entry)
        sources.carry_sources(draft, key, entries, their_key)
    sources.carry_held_out(draft, config, "val_size")
    draft.carry("data.max_length", int, 2048)
    if stage in ("dpo", "kto"):
        draft.note("Examples over data.max_length are dropped, where LLaMA-Factory cuts them. check counts them.")
    if stage == "pt" and is_packed:
        draft.set("data.text_mode", "blocks", draft.origin("packing"))
    if config.take("train_on_prompt", bool):
        draft.set("data.train_on", "all", "train_on_prompt")
    if config.take("disable_shuffling", bool):
        draft.set("data.shuffle", False, "disable_shuffling")
    if config.take("default_system", str):
        draft.carry("data.system", str)
    if stage == "pt" and config.take("template", str) is not None:
        draft.unneeded.append("template")


def _entry(draft: Draft, config: Config, folder: Path, stage: str) -> Entry:
    split, subset = config.take("split", str, "train"), config.take("subset", str)
    file, hub_id = config.take("file_name", str), config.take("hf_hub_url", str)
    for key in ("ms_hub_url", "om_hub_url", "file_sha1", "ranking"):
        config.take(key, object)
    if hub_id and "folder" not in config:
        entry = sources.dataset(draft, hub_id, split, subset=subset, key=config.name("split"))
    elif cloud := config.take("cloud_file_name", str):
        entry = sources.local(draft, cloud)
    elif file and not hub_id:
        entry = sources.local(draft, str(folder / file))
    else:
        entry = sources.missing(f"a copy of {config.prefix.rstrip('.')}, as a file")
    if (rows := config.take("num_samples", int)) is not None:
        entry.max_examples = rows
        draft.lose("num_samples", "max_examples takes the first rows, not a random sample, and repeats none", config)
    entry.columns = _columns(draft, config, stage)
    tags = config.section("tags")
    for tag, meaning in _TAGS.items():
        if not sources.is_usual(meaning, word := tags.take(f"{tag}_tag", str)) and word is not None:
            draft.lose(f"{tag}_tag", "a chat is read by its usual keys and roles, so rename these in the data", tags)
    return entry


def _columns(draft: Draft, config: Config, stage: str) -> dict[str, str]:
    given, formatting = config.section("columns"), config.take("formatting", str, "alpaca")
    usual = {"prompt": "instruction", "response": "output"}
    if formatting != "alpaca":
        usual = {"messages": "conversations" if formatting == "sharegpt" else "messages"}
    columns = usual | {part: name for key, part in _COLUMNS.items() if (name := given.take(key, str))}
    if given.take("history", str, "history") != "history":
        draft.lose("history", "earlier turns are read only from a column named history, so rename it", given)
    if stage == "pt":
        return {"text": columns.get("prompt", "text")}
    if formatting == "alpaca" and ("input" in columns or "columns" not in config):
        draft.note("A row's input follows its instruction after a blank line, where LLaMA-Factory starts a new line.")
    unread = {"sft": ("chosen", "rejected", "label"), "dpo": ("response", "label"), "kto": ("chosen", "rejected")}
    return {part: name for part, name in columns.items() if part not in unread[stage]}
