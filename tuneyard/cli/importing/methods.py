"""The model, its adapter and the loss."""

import re
from typing import Any

from .config import Config, ConfigError
from .draft import Blank, Draft

_EMBEDDINGS = ("lm_head", "embed_tokens")
# TRL's `dapo` is only DAPO's way of averaging.
_NORMALIZATIONS = {"dapo": "token", "bnpo": "token", "grpo": "sequence", "dr_grpo": "constant"}
_ACCURACY = ("accuracy_reward", "trl.rewards.accuracy_reward")


def carry_model(draft: Draft, earlier_adapter: str = "") -> None:
    """`earlier_adapter` is the tool's key for one that training goes on from."""
    config, key = draft.config, draft.their("model")
    name = config.take(key, str, "")
    has_adapter = bool(config.take(earlier_adapter, object))
    if draft.options.model is not None:
        name, key = draft.options.model, "--model"
        draft.unneeded += [earlier_adapter] * has_adapter
    found = draft.find(name) if not re.fullmatch(r"\w[\w.-]*", name) or draft.find(f"{name}/config.json") else None
    if has_adapter and key != "--model":
        draft.lose(earlier_adapter, "a job starts from a whole model")
        draft.set("model", Blank(f"{name} merged with the adapter of {earlier_adapter}", "a/b"))
    else:
        draft.set("model", draft.spelled(found) if found else name or Blank("the model", "a/b"), key)
    revision = draft.their("model.revision")
    if config.take(revision, str, "main") != "main":
        if key == "--model" or has_adapter:
            draft.lose(revision, "it is of the configuration's own model")
        else:
            draft.carry("model.revision", str)
    if config.take("trust_remote_code", bool):
        draft.carry("model.trust_remote_code", bool)


def carry_tokens(draft: Draft, tokens: list[str], origin: str) -> None:
    if tokens:
        draft.set("model.special_tokens", list(dict.fromkeys(tokens)), origin)


def carry_lora(
    draft: Draft, *, rank: int | None, alpha: float | None, dropout: float | None = None, targets: str | None = None
) -> None:
    """The arguments are the tool's defaults."""
    draft.set("adapter.type", "lora")
    for key, kind, default in (("adapter.rank", int, rank), ("adapter.alpha", float, alpha)):
        if draft.carry(key, kind, default) is None:
            draft.set(key, Blank(f"what {draft.their(key)} would be, which the configuration lacks", 8))
    if draft.config.take("lora_dropout", float, dropout or 0):
        draft.carry("adapter.dropout", float, dropout)
    key = draft.their("adapter.targets")
    given, names = draft.config.peek(key), draft.config.names(key)
    for name in set(names) & set(_EMBEDDINGS):
        draft.lose(key, f"an adapter leaves {' and '.join(_EMBEDDINGS)} alone")
        names.remove(name)
    if draft.tool == "axolotl" and draft.config.take("lora_target_linear", bool):
        draft.set("adapter.targets", "all", "lora_target_linear")
    elif names in (["all"], ["all-linear"]) or (not given and targets):
        draft.set("adapter.targets", "all", draft.origin(key))
    elif not given:
        draft.set("adapter.targets", ["q_proj", "v_proj"], "PEFT's default for Llama, Mistral, Qwen and Gemma")
        draft.note(f"Without {key}, PEFT chooses by the architecture. Check adapter.targets for any other family.")
    elif names and all(re.fullmatch(r"\w+(\.\w+)*", name) for name in names):
        draft.set("adapter.targets", names, key)
    else:
        draft.lose(key, "adapter.targets takes the ends of layers' names, not a pattern")
        draft.set("adapter.targets", Blank(f'the layers that {key} matched, or "all"', "all"))


def carry_four_bits(draft: Draft, key: str) -> None:
    if "adapter.type" in draft.values:
        draft.set("adapter.base_bits", 4, key)
    else:
        draft.lose(key, "a 4-bit base needs an adapter")


def carry_loss(draft: Draft, method: str, origin: str) -> None:
    """`method` is the spec's name for it. The defaults are TRL's, which the other two share."""
    if draft.options.method not in (None, method):
        raise ConfigError(f"the configuration's method is {method}, by its {origin}; leave METHOD out")
    if method == "cross_entropy":
        return
    draft.set("loss.type", method, origin)
    draft.carry("loss.beta", float, 0.1 if method == "simpo" else None)
    if method == "simpo" or (method == "dpo" and "cpo_alpha" not in draft.config):
        # In TRL, SimPO is a kind of CPO, which adds the cross-entropy unless it is told not to.
        is_cpo = method == "simpo" and draft.tool != "llama_factory" and "gamma_beta_ratio" not in draft.config
        draft.carry("loss.sft_weight", float, 1.0 if is_cpo else None)
    if method == "simpo":
        draft.carry("loss.gamma", float, 0.5)
    elif method == "kto":
        draft.carry("loss.desirable_weight", float)
        draft.carry("loss.undesirable_weight", float)
    elif method == "orpo" and draft.tool != "llama_factory":
        draft.note(f"ORPO's cross-entropy covers the chosen answer here. In {draft.title} it covers the prompt too.")


def carry_dpo_variant(draft: Draft, losses: list[str], weights: list[float], key: str) -> None:
    """TRL adds up several losses, each with a weight."""
    if len(weights := weights or [1.0] * len(losses)) != len(losses):
        raise ConfigError(f"{key} should have as many losses as there are weights")
    parts = dict(zip(losses, weights, strict=True))
    sft_weight, (variant, *_) = parts.pop("sft", 0), parts or ["sft"]
    if parts not in ({"sigmoid": 1}, {"ipo": 1}, {"robust": 1}):
        draft.lose(key, "DPO has one of three losses, at a weight of 1")
        draft.set("loss.variant", Blank(f'"sigmoid", "ipo" or "robust", in place of {" + ".join(losses)}', "sigmoid"))
        return
    if sft_weight:
        draft.set("loss.sft_weight", sft_weight, key)
    smoothing = draft.config.take(name := draft.their("loss.label_smoothing"), float)
    if variant == "ipo" or (variant == "robust" and smoothing):
        draft.set("loss.variant", variant, key)
    if smoothing and variant == "sigmoid" and draft.tool != "llama_factory":
        draft.lose(name, "today's TRL ignores it with the sigmoid loss; set loss.label_smoothing if yours did not")
    elif smoothing:
        draft.carry("loss.label_smoothing", float)


def carry_grpo(draft: Draft, config: Config) -> None:
    """`config` holds TRL's keys."""
    _carry_rewards(draft, config)
    draft.carry("loss.group_size", int, 8)
    if "max_completion_length" not in config and (draft.tool == "axolotl" or "max_completion_length" in config.values):
        draft.note("Answers had no limit of their own. Here loss.max_new_tokens is 512.")
    draft.carry("loss.max_new_tokens", int)
    draft.carry("loss.temperature", float)
    draft.carry("loss.updates", int)
    draft.carry("loss.ratio", str)
    draft.carry("loss.mask_cut_off", bool)
    low = config.take("epsilon", float, 0.2)
    draft.set("loss.clip", [low, config.take("epsilon_high", float, low)], draft.origin(config.name("epsilon")))
    if (scale := config.take("scale_rewards", object)) is not None:
        scale = {"true": "group", "false": "none"}.get(str(scale).lower(), scale)
        draft.set("loss.scale_rewards", scale, config.name("scale_rewards"))
    if (loss := config.take("loss_type", str)) in _NORMALIZATIONS:
        draft.set("loss.normalization", _NORMALIZATIONS[loss], config.name("loss_type"))
    elif loss is not None:
        draft.lose("loss_type", f"GRPO has no loss like {loss}", config)
        draft.set("loss.normalization", Blank(f'"token", "sequence" or "constant", in place of {loss}', "token"))


def _carry_rewards(draft: Draft, config: Config) -> None:
    names = [*config.names("reward_model_name_or_path"), *config.names("reward_funcs")]
    weights = config.take("reward_weights", list[float]) or [1.0] * len(names)
    if len(weights) != len(names):
        raise ConfigError(f"{config.name('reward_weights')} should have one weight for each reward")
    rewards: list[Any] = []
    for number, (name, weight) in enumerate(zip(names, weights, strict=True)):
        weighted = {} if weight == 1 else {"weight": weight}
        if name in _ACCURACY:
            rewards.append({"type": "math", "reference": "{{item.solution}}"} | weighted)
        else:
            key = "reward_funcs" if name in config.names("reward_funcs") else "reward_model_name_or_path"
            draft.lose(key, "a spec holds graders, not code or reward models; an http grader can call yours", config)
            what = f"a grader in place of {name}" + f", with the weight {weight:g}" * bool(weighted)
            rewards.append(Blank(what, {"type": "math", "name": f"reward-{number}"}))
    draft.set("loss.rewards", rewards or Blank("the graders", [{"type": "math"}]), config.name("reward_funcs"))
