"""The whole spec, and the checks that span its sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from tuneyard.core.spec.data import Data
from tuneyard.core.spec.methods import CrossEntropyLoss, Lora, Loss
from tuneyard.core.spec.model import Model, ModelOptions
from tuneyard.core.spec.resources import Resources
from tuneyard.core.spec.training import Checkpointing, Evaluation, Training
from tuneyard.core.spec.types import Name, Section, one_of, refuse


class Spec(Section):
    """A fine-tuning job. Only `model` and `data.train` are required."""

    version: Annotated[int, Field(ge=1, le=1), one_of("1, the only version that this release reads")] = 1
    name: Name | None = None
    model: Model
    data: Data
    loss: Loss = CrossEntropyLoss()
    batching: Literal["pack", "pad", "sort"] = "pack"
    """`pack` and `pad` give the same result. `sort` makes each step of examples of similar length."""
    adapter: Lora | None = None
    compression: Annotated[None, one_of("null: compression is not available in this release")] = None
    training: Training = Training()
    checkpoint: Checkpointing = Checkpointing()
    evaluation: Evaluation = Evaluation()
    resources: Resources = Resources()
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    """Higher runs first."""
    max_attempts: Annotated[int, Field(ge=1, le=100)] = 3
    """The most crashes in a row with no new checkpoint between them."""
    metadata: Annotated[dict[str, JsonValue], Field(max_length=100)] = {}
    """Yours: stored and returned as it is."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        needs_eval = {
            "checkpoint.export": self.checkpoint.export == "best",
            "evaluation.early_stopping": self.evaluation.early_stopping is not None,
            "evaluation.stride": self.evaluation.stride is not None,
            "evaluation.every_steps": self.evaluation.every_steps is not None and not self.evaluation.prompts,
        }
        for key, needed in needs_eval.items():
            if needed and not self.data.has_eval:
                refuse("needs evaluation data; set data.eval or data.eval_fraction", key=key)
        if (self.evaluation.stride or 0) > self.data.max_length:
            refuse("would skip text; use a stride of at most data.max_length", key="evaluation.stride")
        if self.batching == "sort" and not self.data.shuffle:
            refuse('"sort" reorders examples, but data.shuffle is false; change one of them', key="batching")
        return self

    @property
    def model_options(self) -> ModelOptions:
        return ModelOptions(name=self.model) if isinstance(self.model, str) else self.model

    @property
    def models(self) -> dict[str, ModelOptions]:
        """Every model that the job loads, by the key that names it."""
        return {"model": self.model_options}

    @property
    def data_files(self) -> list[str]:
        """The files and folders that the spec names, as it spells them."""
        return [source for source in self.data.train_sources + self.data.eval_sources if isinstance(source, str)]
