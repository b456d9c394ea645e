"""The loss and the adapter."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from .graders import Graders
from .model import Model, ModelOptions, as_options
from .training import Metric
from .types import Auto, ByType, Count, Name, Section, one_of, refuse

Weighting = Literal["token", "sequence", "sequence_sum"]
Feedback = Literal["pairs", "labels"]
# With GRPO, the score that is its rewards' weighted sum.
REWARD = "reward"


class _Loss(Section):
    metric: ClassVar[Metric] = "eval_loss"
    # The kind of preference data that it learns from.
    feedback: ClassVar[Feedback | None] = None

    @property
    def teacher_options(self) -> ModelOptions | None:
        """A teacher other than the job's own model."""
        return None

    @property
    def learns_from_original(self) -> bool:
        """Whether its teacher is the job's own model, before compression."""
        return False

    @property
    def steps_per_batch(self) -> int:
        return 1


class CrossEntropyLoss(_Loss):
    """The usual loss, and the one that is meant when there is no `type`."""

    type: Literal["cross_entropy"] = "cross_entropy"
    weighting: Weighting = "token"
    """A step's loss is the mean over its targets, the mean of its examples' means, or the mean of their sums."""


class GemLoss(_Loss):
    """GEM, which keeps sampled answers diverse."""

    metric: ClassVar[Metric] = "eval_tempered_loss"

    type: Literal["gem"] = "gem"
    weighting: Weighting = "token"
    """As for cross-entropy."""
    beta: Annotated[float, Field(gt=0, le=1)] = 0.7
    """Lower values keep more entropy."""
    h: Literal["logsigmoid", "linear"] = "logsigmoid"
    """How rival tokens are weighted. `logsigmoid` about halves the gradient."""


class DistillLoss(_Loss):
    """Distillation: train towards a teacher's whole next-token distribution."""

    published_learning_rate: ClassVar[float] = 8e-6
    metric: ClassVar[Metric] = "eval_objective"

    type: Literal["distill"] = "distill"
    weighting: Weighting = "sequence_sum"
    """As for cross-entropy. It cannot be changed with `tlsd`."""
    divergence: Literal["cakld", "forward", "reverse", "jsd", "tlsd"] = "cakld"
    """How the distance from the teacher is measured."""
    teacher: Model | None = None
    """Any model with the same tokenizer. Null is the job's model before compression."""
    gamma: Annotated[Auto | Annotated[float, Field(ge=0, le=1)], one_of('"auto" or a number from 0 to 1')] = "auto"
    """CAKLD's share of reverse KL. `auto` is the teacher's mean confidence on the training data."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.divergence == "tlsd" and self.weighting != "sequence_sum":
            refuse(
                "cannot be changed with tlsd, whose own weights already make each example count the same; remove it",
                key="weighting",
            )
        if self.divergence != "cakld" and self.gamma != "auto":
            refuse('applies only to the divergence "cakld"; remove it', key="gamma")
        if isinstance(self.teacher, ModelOptions) and self.teacher.special_tokens:
            refuse("are shared with the student; list them in model.special_tokens", key="teacher.special_tokens")
        return self

    @property
    def teacher_options(self) -> ModelOptions | None:
        return None if self.teacher is None else as_options(self.teacher)

    @property
    def learns_from_original(self) -> bool:
        return self.teacher is None


_Positive = Annotated[float, Field(gt=0, le=1e6)]
_Weight = Annotated[float, Field(ge=0, le=1e6)]
_Smoothing = Annotated[float, Field(ge=0, lt=0.5)]


class _PreferenceLoss(_Loss):
    metric: ClassVar[Metric] = "eval_objective"
    feedback: ClassVar[Feedback | None] = "pairs"
    # Whether it measures from the model as it was before the first step.
    uses_reference: ClassVar[bool] = False
    # It goes before any other method's. An adapter takes ten times as much.
    own_learning_rate: ClassVar[float] = 1e-6


class DpoLoss(_PreferenceLoss):
    """DPO: favour each pair's chosen answer over its rejected one, by more than the starting model did."""

    uses_reference: ClassVar[bool] = True

    type: Literal["dpo"] = "dpo"
    beta: _Positive = 0.1
    """Higher values keep the model closer to the one that it started as."""
    variant: Literal["sigmoid", "ipo", "robust"] = "sigmoid"
    """`ipo` aims at a fixed margin per token. `robust` corrects for wrong pairs, where `sigmoid` only hedges."""
    label_smoothing: _Smoothing = 0
    """The share of pairs that are taken to be the wrong way round. It does not apply to `ipo`."""
    sft_weight: _Weight = 0
    """The weight of an added cross-entropy on the chosen answers, which keeps them likely."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.variant == "ipo" and self.label_smoothing:
            refuse('does not apply to the variant "ipo"; remove it', key="label_smoothing")
        if self.variant == "robust" and not self.label_smoothing:
            refuse('should be above 0 with the variant "robust", which is otherwise plain DPO', key="label_smoothing")
        return self


class SimpoLoss(_PreferenceLoss):
    """SimPO: compare a pair's answers by their mean log-probability per token, with no reference."""

    own_learning_rate: ClassVar[float] = 6e-7

    type: Literal["simpo"] = "simpo"
    beta: _Positive = 2
    """It multiplies the mean log-probabilities."""
    gamma: _Weight = 1
    """The margin by which the chosen answer should lead. Its authors use about half of `beta`."""
    label_smoothing: _Smoothing = 0
    """As for DPO."""
    sft_weight: _Weight = 0
    """As for DPO."""


class OrpoLoss(_PreferenceLoss):
    """ORPO: cross-entropy on the chosen answers, plus a penalty on the rejected ones' odds, with no reference."""

    own_learning_rate: ClassVar[float] = 5e-6
    sft_weight: ClassVar[float] = 1

    type: Literal["orpo"] = "orpo"
    beta: _Positive = 0.1
    """The weight of the penalty."""


class KtoLoss(_PreferenceLoss):
    """KTO: learn from single answers that are labelled desirable or undesirable."""

    feedback: ClassVar[Feedback | None] = "labels"
    uses_reference: ClassVar[bool] = True

    type: Literal["kto"] = "kto"
    beta: _Positive = 0.1
    """As for DPO."""
    desirable_weight: _Positive = 1
    """The weight of a desirable row. Together, those should weigh 1 to 1.33 times as much as the others."""
    undesirable_weight: _Positive = 1
    """The weight of an undesirable row."""


_VARIANTS: dict[str, dict[str, object]] = {
    "dapo": {"mask_cut_off": True, "resample": 3},
    "dr_grpo": {"normalization": "constant", "scale_rewards": "none"},
    "gspo": {"ratio": "sequence", "normalization": "sequence", "clip": [3e-4, 4e-4], "updates": 2},
}


class GrpoLoss(_Loss):
    """GRPO: sample several answers to each prompt, and move towards those that the graders score higher.
    `training.batch_size` counts prompts."""

    own_learning_rate: ClassVar[float] = 1e-6

    type: Literal["grpo"] = "grpo"
    rewards: Annotated[Graders, Field(min_length=1)]
    """The graders. An answer's reward is the sum of their scores, each times its `weight`."""
    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    """The answers to each prompt."""
    max_new_tokens: Annotated[int, Field(ge=1, le=32_768)] = 512
    """The longest answer. `data.max_length` also limits the prompt and the answer together."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1
    """Of sampling, and of the log-probabilities in the loss. The model's own penalties and cut-offs are not applied."""
    variant: Literal["grpo", "dapo", "dr_grpo", "gspo"] = "grpo"
    """Sets the defaults of the keys below to those of a published variant."""
    normalization: Literal["token", "sequence", "constant"] = "token"
    """The loss is the mean over the step's tokens, the mean of its answers' means, or the sum over the number of
    answers times `max_new_tokens`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides an answer's lead over its group's mean."""
    updates: Annotated[int, Field(ge=1, le=64)] = 1
    """The optimizer steps that each batch of sampled answers is used for."""
    clip: Annotated[list[Annotated[float, Field(gt=0, le=100)]], Field(min_length=2, max_length=2)] = [0.2, 0.28]
    """How far the probability ratio may fall and rise from 1. It acts only with several `updates`."""
    ratio: Literal["token", "sequence"] = "token"
    """Whether each token has its own probability ratio, or an answer's tokens share their geometric mean."""
    beta: Annotated[float, Field(ge=0)] = 0
    """The weight of the KL divergence from the starting model. Above 0, each GPU also holds that model."""
    mask_cut_off: bool = False
    """Leave answers that were cut off out of the loss. Their rewards still count in their group's mean."""
    overlong_tokens: Annotated[int, Field(ge=0, le=32_768)] = 0
    """Over this many last tokens of `max_new_tokens`, an answer's reward falls by up to 1."""
    resample: Annotated[int, Field(ge=0, le=20)] = 0
    """How many times to try other prompts in the place of a group whose rewards are all equal."""
    signal_patience: Count = 25
    """Fail if, in this many steps from the start, no group's rewards have differed."""

    @property
    def steps_per_batch(self) -> int:
        return self.updates

    @model_validator(mode="before")
    @classmethod
    def _variant_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(variant := values.get("variant"), str):
            return values
        budget = values.get("max_new_tokens", cls.model_fields["max_new_tokens"].default)
        penalty = {"overlong_tokens": int(budget // 5)} if variant == "dapo" and isinstance(budget, int | float) else {}
        return _VARIANTS.get(variant, {}) | penalty | values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overlong_tokens > self.max_new_tokens:
            refuse("is more than max_new_tokens; lower it", key="overlong_tokens")
        if not any(self.weights.values()):
            refuse("all have a weight of 0, so nothing could be learned; give one a weight", key="rewards")
        return self

    @property
    def weights(self) -> dict[str, float]:
        """Of the rewards, by name."""
        return {each.label: each.weight for each in self.rewards}

    @property
    def score(self) -> str:
        """What its reward on held-out prompts is called."""
        return self.rewards[0].label if list(self.weights.values()) == [1] else REWARD


PreferenceLoss = DpoLoss | SimpoLoss | OrpoLoss | KtoLoss
Loss = Annotated[CrossEntropyLoss | GemLoss | DistillLoss | PreferenceLoss | GrpoLoss, ByType(default="cross_entropy")]


class Lora(Section):
    """LoRA, or with `base_bits` QLoRA."""

    published_learning_rate: ClassVar[float] = 1e-4

    type: Literal["lora"] = "lora"
    rank: Annotated[int, Field(ge=1, le=4096)] = 8
    """A higher one can learn more, and makes a larger adapter."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """The adapter counts for alpha / rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """On the adapter's input. It must be 0 with quantization."""
    targets: Annotated[
        Literal["all"] | Annotated[list[Name], Field(min_length=1)],
        one_of('"all" or a list of layer names such as ["q_proj", "v_proj"]'),
    ] = "all"
    """Every linear layer but the head, or the layers with these names."""
    base_bits: Annotated[Annotated[int, Field(ge=4, le=4)] | None, one_of("4 or null")] = None
    """4 holds the frozen linear layers as NF4, which is QLoRA. It cannot be combined with quantization or `fp8`."""
