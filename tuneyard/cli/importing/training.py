"""The optimizer, the batch and checkpoints. All three tools hand these to transformers' Trainer."""

import math

from .config import ConfigError
from .draft import Blank, Draft

_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_ADAMW = {"adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "adamw_torch_xla", "paged_adamw_32bit"}
_LION = {"lion_32bit", "paged_lion_32bit", "lion_pytorch"}
_USUAL_GPUS_PER_NODE = 8
_EACH_EPOCH = "the best step is chosen among epochs' ends, unless evaluation.every_steps has a number of steps"


def carry_optimizer(
    draft: Draft, key: str, *, epochs: float, learning_rate: float | None, schedule: str, warmup_ratio: float
) -> None:
    """The arguments are the tool's defaults, and `key` its name for the optimizer."""
    config = draft.config
    draft.carry("training.epochs", float, epochs)
    if (steps := config.take("max_steps", int, -1)) > 0:
        draft.set("training.max_steps", steps, "max_steps")
    if draft.carry("training.learning_rate", float, learning_rate) is None:
        draft.set("training.learning_rate", Blank("the learning rate, which the configuration lacks", 1e-5))
    _carry_schedule(draft, schedule, warmup_ratio)

    name = config.take(key, str, "adamw_torch")
    is_lion = "lion" in name.split("_")
    if is_lion:
        draft.set("training.optimizer", "lion", key)
    if name not in _ADAMW | _LION:
        draft.lose(key, f"in place of {name}, the optimizer is {'Lion' if is_lion else 'AdamW'} with 32-bit state")
    # The Trainer gives Lion these too.
    if is_lion or "adam_beta1" in config or "adam_beta2" in config:
        betas = [config.take("adam_beta1", float, 0.9), config.take("adam_beta2", float, 0.999)]
        draft.set("training.betas", betas, "adam_beta1 and adam_beta2")
    draft.carry("training.eps", float)
    draft.carry("training.weight_decay", float)
    draft.carry("training.max_grad_norm", float)
    draft.carry("training.seed", int)
    _carry_precision(draft)
    if config.take("use_cpu", bool):
        draft.set("resources.device", "cpu", "use_cpu")
    if config.take("group_by_length", bool):
        draft.set("batching", "sort", "group_by_length")


def _carry_schedule(draft: Draft, default: str, default_ratio: float) -> None:
    config, key = draft.config, draft.their("training.schedule")
    if (schedule := config.take(key, str, default)) in _SCHEDULES:
        draft.set("training.schedule", _SCHEDULES[schedule], draft.origin(key))
    else:
        draft.lose(key, f"in place of {schedule}, the schedule is a cosine that falls to 0")
    steps, ratio = config.take("warmup_steps", float), config.take("warmup_ratio", float)
    if schedule == "constant":
        draft.set("training.warmup_ratio", 0, f"the constant schedule of {draft.title} has no warm-up")
        for key in ("warmup_steps", "warmup_ratio"):
            if config.take(key, float):
                draft.note(f"{key} has no effect in {draft.title} with the constant schedule, so it has none here.")
    elif steps and steps >= 1:
        draft.set("training.warmup_steps", int(steps), "warmup_steps")
    elif steps or (steps == 0 and (ratio is None or draft.tool == "axolotl")):  # Below 1, it is a ratio.
        draft.set("training.warmup_ratio", steps, "warmup_steps")
    else:
        draft.carry("training.warmup_ratio", float, default_ratio)


def _carry_precision(draft: Draft) -> None:
    config = draft.config
    bf16 = None if config.take("bf16", object) == "auto" else config.take("bf16", bool)
    if config.take("fp16", object) not in (None, False, "auto"):
        draft.lose("fp16", "the precision is bf16 on a GPU that has it, else fp32")
    elif bf16 is False and not config.peek("pure_bf16"):
        draft.set("training.precision", "fp32", "bf16")
    if config.take("fp8", bool):
        draft.set("training.precision", "fp8", "fp8")
    elif bf16:
        draft.set("training.precision", "bf16", "bf16")


def carry_batch(
    draft: Draft, factors: dict[str, int], gpus: int | None, *, packing: str | None = None, gpus_a_batch: int = 1
) -> None:
    """`factors` give one GPU's share of a step, `gpus` is the configuration's own count, and `packing` the key that
    makes each sequence of many examples. With tensor or context parallelism, `gpus_a_batch` share one micro-batch."""
    if (known := draft.options.gpus or gpus) is not None:
        _carry_gpus(draft, known)
    gpus = known or gpus_a_batch
    if gpus % gpus_a_batch:
        raise ConfigError(f"the configuration splits each batch over {gpus_a_batch} GPUs; give a multiple as --gpus")
    size = math.prod(factors.values()) * gpus // gpus_a_batch
    counted = f"{gpus} GPU{'s' * (gpus > 1)}"
    formula = " x ".join([*(f"{key} {value}" for key, value in factors.items()), counted])
    formula += f" / {gpus_a_batch} that share a batch" * (gpus_a_batch > 1)
    if known is None:
        draft.note(
            f"The configuration does not say how many GPUs it ran on, so training.batch_size is for {counted}. "
            "If there were more, convert it again with --gpus."
        )
    if draft.method == "grpo":
        _set_prompts(draft, size, formula)
    elif packing and draft.values.get("data.text_mode") != "blocks":
        _set_packed(draft, size, formula, packing)
    else:
        draft.set("training.batch_size", size, formula)
    if draft.options.example_tokens and not packing:
        draft.note("--example-tokens is not used, as the configuration packs no examples.")


def _carry_gpus(draft: Draft, gpus: int) -> None:
    nodes = draft.config.count(draft.their("resources.nodes"), 1)
    if gpus % nodes or gpus // nodes > _USUAL_GPUS_PER_NODE:
        draft.note(f"Set resources.gpus_per_node and resources.nodes. Any number gives the result of {gpus} GPUs.")
    elif gpus > 1:
        draft.set("resources.gpus_per_node", gpus // nodes, "any number gives the same result")
        if nodes > 1:
            draft.set("resources.nodes", nodes, draft.their("resources.nodes"))


def _set_prompts(draft: Draft, answers: int, formula: str) -> None:
    """TRL's batch counts answers."""
    group = draft.values["loss.group_size"]
    if group < 2 or answers % group:
        what = f"the prompts in a step; {formula} is {answers} answers, which make no whole groups of {group}"
        draft.set("training.batch_size", Blank(f"{what}, so check --gpus", 1))
    else:
        draft.set("training.batch_size", answers // group, f"{formula} / {group} answers to a prompt")
    section = "trl." if draft.tool == "axolotl" else ""
    accumulation = draft.config.count("gradient_accumulation_steps", 1)
    for key, usual in (("generation_batch_size", answers), ("steps_per_generation", accumulation)):
        if draft.config.take(section + key, int, usual) != usual:
            draft.lose(section + key, "each step samples the answers that it trains on")


def _set_packed(draft: Draft, sequences: int, formula: str, key: str) -> None:
    length, tokens = draft.values.get("data.max_length"), draft.options.example_tokens
    if tokens and length:
        examples = round(sequences * max(1, length / tokens))
        draft.set("training.batch_size", examples, f"{formula} x {length} tokens / a mean of {tokens:g}")
        return
    draft.set("training.batch_size", sequences, f"{formula}, before packing: see below")
    draft.lose(
        key,
        f"a step had {sequences} packed sequence{'s' * (sequences > 1)} of several examples each, while "
        "training.batch_size counts examples, so steps are now smaller and more. To match them, convert it again with "
        "--example-tokens and the mean length that tuneyard check shows",
    )


def carry_checkpoints(draft: Draft) -> None:
    config = draft.config
    draft.carry("name", str)
    if (config.take("save_total_limit", int) or 0) > 0:
        draft.carry("checkpoint.keep", int)
    if config.take("load_best_model_at_end", bool):
        draft.set("checkpoint.export", "best", "load_best_model_at_end")
    if config.take(draft.their("evaluation.early_stopping.patience"), int):
        draft.carry("evaluation.early_stopping.patience", int)
    if config.take("metric_for_best_model", str, "loss") not in ("loss", "eval_loss"):
        draft.lose("metric_for_best_model", "the held-out loss decides, unless evaluation.metric names another")

    is_judged = not {"checkpoint.export", "evaluation.early_stopping.patience"}.isdisjoint(draft.values)
    has_eval = not {"data.eval", "data.eval_fraction"}.isdisjoint(draft.values)
    for key, strategy in (("checkpoint.every_steps", "save_strategy"), ("evaluation.every_steps", "eval_strategy")):
        name, total = draft.their(key), draft.values.get("training.max_steps")
        steps = config.take(name, float, 0)
        steps = math.ceil(steps * total) if total and steps < 1 else steps
        is_in_use = config.peek(strategy) in (None, "steps") and (has_eval or name == "save_steps")
        if steps >= 1 and is_in_use:
            draft.set(key, int(steps), name)
        elif name in config and not (is_judged and is_in_use and name == "eval_steps"):
            draft.unneeded.append(name)
        elif name in config:
            draft.lose(name, _EACH_EPOCH)
    if is_judged and config.peek("evals_per_epoch") not in (None, 1):
        draft.lose("evals_per_epoch", _EACH_EPOCH)
