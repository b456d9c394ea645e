"""The configurations of TRL's command, and of scripts built on its parser, such as the Alignment Handbook's."""

import re

from . import methods, sources, training
from .config import ConfigError, read_config
from .draft import Draft
from .sources import Entry

# The command chooses the method, so the file shows it only by keys that no other method has.
_OWN_KEYS = {
    "grpo": "reward_funcs num_generations reward_weights reward_model_name_or_path use_vllm scale_rewards",
    "kto": "desirable_weight undesirable_weight",
    "simpo": "simpo_gamma gamma_beta_ratio cpo_alpha",
    "dpo": "loss_weights rpo_alpha label_smoothing f_divergence_type ld_alpha use_weighting",
}
_SUPERVISED_KEYS = ("packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field", "max_seq_length")
_LOSS_TYPES = {"kto": "kto", "apo_zero_unpaired": "kto", "simpo": "simpo", "alphapo": "simpo"}
_LOSS_TYPES |= dict.fromkeys(("nll", "chunked_nll", "dft"), "cross_entropy")
_LOSS_TYPES |= dict.fromkeys(("grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"), "grpo")
_WORDS = {"sft": "cross_entropy"} | {name: name for name in ("dpo", "kto", "orpo", "simpo", "grpo")}
_LACKING = ("ppo", "rloo", "cpo", "gkd", "bco", "xpo", "prm")
# The GPUs of the launch settings that TRL knows by name.
_LAUNCHES = {"single_gpu": 1} | dict.fromkeys(("multi_gpu", "zero1", "zero2", "zero3", "fsdp1", "fsdp2"), 8)


def convert(draft: Draft) -> None:
    config = draft.config
    methods.carry_model(draft)
    methods.carry_tokens(draft, config.names("additional_special_tokens"), "additional_special_tokens")
    _carry_loss(draft)
    if config.take("use_peft", bool):
        methods.carry_lora(
            draft, rank=16, alpha=32, dropout=0.05 if draft.method in ("cross_entropy", "grpo") else None
        )
    if config.take("load_in_4bit", bool):
        methods.carry_four_bits(draft, "load_in_4bit")
    is_packed = config.take("packing", bool)
    _carry_sources(draft)
    _carry_data(draft)
    rate = 2e-5 if draft.method == "cross_entropy" else 1e-6
    training.carry_optimizer(draft, "optim", epochs=3, learning_rate=rate, schedule="linear", warmup_ratio=0)
    defaults = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    factors = {key: config.count(key, default) for key, default in defaults.items()}
    training.carry_batch(draft, factors, _gpus(draft), packing="packing" if is_packed else None)
    training.carry_checkpoints(draft)


def _method(draft: Draft) -> tuple[str, str]:
    """With what shows it."""
    config, path = draft.config, draft.options.path
    if draft.options.method is not None:
        return draft.options.method, "METHOD"
    losses = config.names("loss_type")
    if losses and losses[0] in _LOSS_TYPES:
        return _LOSS_TYPES[losses[0]], "loss_type"
    texts = [path.parent.name, path.stem, *(config.peek(key) for key in ("output_dir", "run_name", "hub_model_id"))]
    words = set(re.findall("[a-z]+", " ".join(each for each in texts if isinstance(each, str)).lower()))
    if (lacking := words.intersection(_LACKING)) and words.isdisjoint(_WORDS):
        name = min(lacking).upper()
        raise ConfigError(f"{path} seems to be for {name}, which Tuneyard lacks; if it is not, name its METHOD")
    for method, keys in _OWN_KEYS.items():
        if own := [key for key in keys.split() if key in config]:
            return method, own[0]
    if losses:
        return "dpo", "loss_type"
    is_supervised = not any(key in config for key in ("beta", "max_prompt_length", "max_completion_length"))
    if is_supervised and (own := [key for key in _SUPERVISED_KEYS if key in config]):
        return "cross_entropy", own[0]
    named = {_WORDS[word] for word in words.intersection(_WORDS) if is_supervised or word != "sft"}
    if len(named) > 1 or not (named or is_supervised):
        raise ConfigError(
            f"{path} does not show which of TRL's trainers it is for; name it, as in: tuneyard init dpo --from {path}"
        )
    method = named.pop() if named else "cross_entropy"
    shown = "supervised" if method == "cross_entropy" else method
    draft.note(f"No key shows the method, so check that it is {shown}. If not, name it: tuneyard init METHOD --from.")
    return method, "the names of the file and its output"


def _carry_loss(draft: Draft) -> None:
    config = draft.config
    methods.carry_loss(draft, *_method(draft))
    losses = config.names("loss_type")
    if draft.method == "dpo":
        weights = config.take("loss_weights", list[float], [])
        methods.carry_dpo_variant(draft, losses or ["sigmoid"], weights, "loss_type")
    elif draft.method == "grpo":
        methods.carry_grpo(draft, config)
    elif draft.method == "simpo":
        if "gamma_beta_ratio" in config:  # SimPO's authors' own trainer.
            beta = draft.carry("loss.beta", float, 2.0) or 0
            gamma = round(beta * config.take("gamma_beta_ratio", float, 0), 10)
            draft.set("loss.gamma", gamma, "beta x gamma_beta_ratio")
        elif losses != ["simpo"] and (losses or draft.options.method is None):
            raise ConfigError("without loss_type: simpo this is CPO, which Tuneyard lacks; to use SimPO, set that")
        draft.carry("loss.label_smoothing", float)
    elif set(losses) - {"nll", "chunked_nll", "kto"}:
        draft.lose("loss_type", f"the plain loss is used in place of {losses[0]}")


def _carry_sources(draft: Draft) -> None:
    config = draft.config
    strategy = config.peek("eval_strategy") or config.peek("evaluation_strategy") or "no"
    train: list[Entry] = []
    held_out: list[Entry] = []
    if "datasets" in config or "dataset_mixture" in config:
        key = "datasets" if "datasets" in config else "dataset_mixture"
        mixture = config if key == "datasets" else config.section(key)
        for each in mixture.sections("datasets"):
            train.append(entry := sources.listed_dataset(draft, each, path_key="id" if "id" in each else "path"))
            entry.weight = each.take("weight", float, 1)
            if columns := each.names("columns"):  # The others are dropped.
                entry.columns = {part: part for part in ("messages", "text") if columns == [part]} | {"ignore": ["*"]}
        sources.carry_held_out(draft, mixture, "test_split_size")
    elif "dataset_mixer" in config:
        key, splits = "dataset_mixer", config.names("dataset_splits") or ["train", "test"]
        for name, share in config.take(key, dict[str, float], {}).items():
            for split in splits:
                entry = sources.dataset(draft, name, split, key="dataset_splits")
                entry.weight = share if "train" in split else 1
                (train if "train" in split else held_out).append(entry)
    elif name := config.take(key := "dataset_name", str, ""):
        subset = config.take("dataset_config", str) or config.take("dataset_config_name", str)
        if subset is None and isinstance(subsets := config.peek("dataset_configs"), list) and len(subsets) == 1:
            (subset,) = config.names("dataset_configs")
        for entries, part in ((train, "train"), (held_out, "test")):
            split = config.take(split_key := f"dataset_{part}_split", str, part)
            if part == "test" and strategy != "no" and (found := draft.find(name)) and found.is_file():
                entries.append(sources.missing(f"the split {split}, which a single file does not have"))
            elif part == "train" or strategy != "no":
                entries.append(sources.dataset(draft, name, split, subset=subset, key=split_key))
    for their_key, part in (("dataset_text_field", "text"), ("dataset_prompt_column", "prompt")):
        if (column := config.take(their_key, str, part)) != part:
            for entry in train + held_out:
                entry.columns[part] = column
    sources.carry_sources(draft, "data.train", train, key)
    sources.carry_sources(draft, "data.eval", held_out, key)


def _carry_data(draft: Draft) -> None:
    config, row = draft.config, sources.first_row(draft)
    if draft.method != "grpo":
        has_no_limit = config.values.get("max_length", 0) is None and "max_seq_length" not in config
        draft.carry("data.max_length", int, None if has_no_limit else 1024)
    if draft.method in ("dpo", "simpo", "orpo", "kto") and "data.max_length" in draft.values:
        draft.note("Examples over data.max_length are dropped, where TRL cuts them. check counts them.")
    if draft.method == "cross_entropy":
        _carry_targets(draft, row)
    if row is not None and isinstance(row.get("prompt"), str):
        draft.note("Prompts are written in the model's chat template. TRL uses none for a prompt that is plain text.")
    draft.carry("data.system", str)
    sources.carry_template(draft)

    order = config.take("train_sampling_strategy", str, "sequential" if draft.method == "kto" else "random")
    if order == "sequential":
        draft.set("data.shuffle", False, draft.origin("train_sampling_strategy"))
    elif order == "group_by_length":
        draft.set("batching", "sort", "train_sampling_strategy")
    # The supervised trainer shuffles its steps whatever this says.
    if config.take("shuffle_dataset", bool) is False and draft.method == "grpo":
        draft.set("data.shuffle", False, "shuffle_dataset")


def _carry_targets(draft: Draft, row: dict[str, object] | None) -> None:
    """By default TRL trains on all of a chat, but only on the completion of a prompt."""
    config = draft.config
    answers, completions = config.take("assistant_only_loss", bool), config.take("completion_only_loss", bool)
    strategy = config.take("packing_strategy", str)
    is_chat = row is not None and not {"messages", "conversations"}.isdisjoint(row) and "completion" not in row
    is_text = "dataset_text_field" in config if row is None else not is_chat and "prompt" not in row
    if answers or (completions and not is_chat):
        draft.set("data.train_on", "assistant", "assistant_only_loss" if answers else "completion_only_loss")
    elif is_chat or completions is False:
        draft.set("data.train_on", "all", draft.origin("assistant_only_loss" if is_chat else "completion_only_loss"))
    elif is_text and config.peek("packing") and strategy == "wrapped":
        draft.set("data.text_mode", "blocks", "packing_strategy")
    elif row is None:
        draft.note(
            "If the rows are chats under messages, TRL trained on all their tokens: set data.train_on to all for the "
            "same. If they are prompts with completions, or texts, nothing differs."
        )


def _gpus(draft: Draft) -> int | None:
    config = draft.config
    launch = config.take("accelerate_config", str, "")
    if "num_processes" in config:
        return config.count("num_processes", 1)
    if launch in _LAUNCHES:
        return _LAUNCHES[launch]
    if (path := draft.find(launch)) and "num_processes" in (settings := read_config(path, f"{launch}: ")):
        config.values.setdefault("num_machines", settings.peek("num_machines"))
        return settings.count("num_processes", 1)
    draft.unneeded += ["accelerate_config"] * bool(launch)
    return None
