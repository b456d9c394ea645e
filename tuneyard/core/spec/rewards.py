"""Learning from rewards."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from .graders import Graders
from .losses import BaseLoss
from .types import Count, refuse

# The score that is the rewards' weighted sum.
REWARD = "reward"

_VARIANTS: dict[str, dict[str, object]] = {
    "dapo": {"mask_cut_off": True, "resample": 3},
    "dr_grpo": {"normalization": "constant", "scale_rewards": "none"},
    "gspo": {"ratio": "sequence", "normalization": "sequence", "clip": [3e-4, 4e-4], "updates": 2},
}


class GrpoLoss(BaseLoss):
    """GRPO: sample several answers to each prompt, and move towards those that the graders score higher.
    `training.batch_size` counts prompts."""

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
