"""OpenAI's three methods, each as keys of a spec."""

import hashlib
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tuneyard.core.spec import DpoLoss, GrpoLoss, PreferenceLoss, Spec
from tuneyard.core.spec.types import Auto, Count, Section, one_of, refuse
from tuneyard.reading.rows.columns import USUAL_NAMES

from .graders import Document, OpenAIGrader

MethodName = Literal["supervised", "dpo", "reinforcement"]

# What `learning_rate_multiplier` multiplies: the spec's `auto` rate for a full fine-tune.
UNIT_RATES = {"supervised": 2e-5, "dpo": DpoLoss.own_learning_rate, "reinforcement": GrpoLoss.own_learning_rate}
# What `compute_multiplier` multiplies.
UNIT_GROUP: int = GrpoLoss.model_fields["group_size"].default
# The key of a spec's `metadata` that holds the grader as it was sent.
SENT_GRADER = "openai_grader"
# All but a row's `messages` and `tools` is the grader's, also what would otherwise be taken for a part of the chat.
ITEM_COLUMNS = {
    "messages": "messages",
    "ignore": ["*", *(name for part in ("system", "reasoning", "response", "weight") for name in USUAL_NAMES[part])],
}

_CountOrAuto = Annotated[Auto | Count | None, one_of('"auto" or a whole number above 0')]
_NumberOrAuto = Annotated[Auto | Annotated[float, Field(gt=0)] | None, one_of('"auto" or a number above 0')]


def unsupported(advice: str) -> AfterValidator:
    def check(value: object) -> None:
        if value:
            refuse(f"is not supported; {advice}")

    return AfterValidator(check)


class OpenAIHyperparameters(Section):
    n_epochs: _CountOrAuto = None
    batch_size: _CountOrAuto = None
    learning_rate_multiplier: _NumberOrAuto = None

    @property
    def chosen(self) -> dict[str, Any]:
        return {key: value for key, value in self if value not in (None, "auto", "default")}


class OpenAIDpoHyperparameters(OpenAIHyperparameters):
    beta: _NumberOrAuto = None


class OpenAIReinforcementHyperparameters(OpenAIHyperparameters):
    compute_multiplier: Annotated[
        Auto | Annotated[float, Field(ge=0.25, le=128)] | None,
        one_of(f'"auto" or a number from 0.25 to 128, as it multiplies the {UNIT_GROUP} answers to each prompt'),
    ] = None
    eval_interval: _CountOrAuto = None
    eval_samples: _CountOrAuto = None
    reasoning_effort: Literal["default", "low", "medium", "high"] | None = None


class OpenAISupervised(Section):
    hyperparameters: OpenAIHyperparameters | None = None


class OpenAIDpo(Section):
    hyperparameters: OpenAIDpoHyperparameters | None = None


class OpenAIReinforcement(Section):
    grader: OpenAIGrader | None = None
    hyperparameters: OpenAIReinforcementHyperparameters | None = None
    response_format: Annotated[
        dict[str, Any] | None,
        unsupported("sampling is not constrained, so ask for JSON in the prompt; sample.output_json works without it"),
    ] = None


class OpenAIMethod(Section):
    type: Annotated[str, Field(examples=[*UNIT_RATES])]
    supervised: OpenAISupervised | None = None
    dpo: OpenAIDpo | None = None
    reinforcement: OpenAIReinforcement | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type not in UNIT_RATES:
            refuse(f"{self.type[:64]!r} is not supported; use 'supervised', 'dpo' or 'reinforcement'", key="type")
        for name in UNIT_RATES:
            if name != self.type and (section := getattr(self, name)) is not None and section.model_fields_set:
                refuse(f'does not apply to the type "{self.type}"; remove it or change that', key=name)
        if self.type == "reinforcement" and not (self.reinforcement and self.reinforcement.grader):
            refuse("is required, with a grader", key="reinforcement")
        return self

    @property
    def hyperparameters(self) -> OpenAIHyperparameters | None:
        own = getattr(self, self.type)
        return own.hyperparameters if own else None


def method_of(spec: Spec) -> MethodName:
    """The nearest, for a loss that OpenAI does not have."""
    if isinstance(spec.loss, GrpoLoss):
        return "reinforcement"
    return "dpo" if isinstance(spec.loss, PreferenceLoss) else "supervised"


def keeping_grader(spec: Spec, grader: Document) -> Spec:
    kept: Any = {"grader": grader, "rewards_sha256": _rewards_hash(spec)}
    return spec.model_copy(update={"metadata": spec.metadata | {SENT_GRADER: kept}})


def sent_grader(spec: Spec) -> Document | None:
    """None for a native spec, also one that was copied from such a job and given other rewards."""
    kept = spec.metadata.get(SENT_GRADER)
    if not isinstance(kept, dict) or kept.get("rewards_sha256") != _rewards_hash(spec):
        return None
    return grader if isinstance(grader := kept.get("grader"), dict) else None


def _rewards_hash(spec: Spec) -> str:
    return hashlib.sha256(spec.loss.model_dump_json(include={"rewards"}, exclude_defaults=True).encode()).hexdigest()
