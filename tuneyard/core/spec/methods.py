"""The loss and the adapter."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from tuneyard.core.spec.types import Name, Section, one_of

Weighting = Literal["token", "sequence", "sequence_sum"]


class CrossEntropyLoss(Section):
    type: Literal["cross_entropy"] = "cross_entropy"
    weighting: Weighting = "token"
    """A step's loss is the mean over its targets, the mean of its examples' means, or the mean of their sums."""


class GemLoss(Section):
    type: Literal["gem"] = "gem"
    weighting: Weighting = "token"
    beta: Annotated[float, Field(gt=0, le=1)] = 0.7
    """Lower values keep more entropy."""
    h: Literal["logsigmoid", "linear"] = "logsigmoid"


def _loss_tag(value: Any) -> str:
    if isinstance(value, BaseModel):
        value = value.model_dump()
    return f"<{value.get('type', 'cross_entropy')}>" if isinstance(value, dict) else "<cross_entropy>"


Loss = Annotated[
    Annotated[CrossEntropyLoss, Tag("<cross_entropy>")] | Annotated[GemLoss, Tag("<gem>")],
    Discriminator(
        _loss_tag,
        custom_error_type="refused",
        custom_error_message='should be "cross_entropy" or "gem"; no other loss is available in this release',
        custom_error_context={"key": "type"},
    ),
]


class Lora(Section):
    type: Literal["lora"] = "lora"
    rank: Annotated[int, Field(ge=1, le=4096)] = 8
    alpha: Annotated[float, Field(gt=0)] = 32
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    targets: Annotated[
        Literal["all"] | Annotated[list[Name], Field(min_length=1)],
        one_of('"all" or a list of layer names such as ["q_proj", "v_proj"]'),
    ] = "all"
    """Every linear layer but the head, or the layers with these names."""
