"""The kinds of job. Each is run by `trainer/jobs/<kind>`."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from .base import BaseSpec, Stage
from .data import Data, EvaluationData, HubDataset, listed, template_name_in
from .destinations import Destination, ToGguf
from .graders import Grader
from .job import Spec
from .serving import ServeSpec
from .training import Evaluation, Grading, Training
from .types import ByType, refuse


class EvaluateSpec(BaseSpec):
    """Scores a model on some data, with no training. It shares the top level's other keys."""

    stages = (Stage.PREPARE, Stage.RUN)
    result = "summary.json"

    kind: Literal["evaluate"] = "evaluate"
    """What the job does."""
    data: EvaluationData
    """What to score the model on."""
    evaluation: Grading = Grading()
    """How its answers are graded."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 on a GPU that has it, else fp32."""

    def as_training(self) -> Spec:
        """A run of no steps that reads the same data in the same way, as its training data."""
        data = Data.model_validate(dict(self.data) | {"train": self.data.eval, "eval": None})
        return Spec.model_construct(
            **{key: getattr(self, key) for key in ("name", "model", "resources")},
            data=data,
            training=Training(max_steps=0),
            evaluation=Evaluation(**dict(self.evaluation)),
        )

    @property
    def named_graders(self) -> dict[str, Grader]:
        return self.evaluation.named_graders

    @property
    def data_sources(self) -> dict[str, list[str | HubDataset]]:
        return {"data.eval": listed(self.data.eval)}

    @property
    def template_name(self) -> str | None:
        return template_name_in(self.data.chat_template)


class ExportSpec(BaseSpec):
    """Converts a model to GGUF, or uploads it to the hub, with no GPU. It shares the top level's other keys."""

    stages = (Stage.EXPORT,)
    result = "export.json"

    kind: Literal["export"] = "export"
    """What the job does."""
    to: Destination
    """Where the model goes."""

    @model_validator(mode="after")
    def _check_unused(self) -> Self:
        for key in ("arguments", "special_tokens", "context"):
            if getattr(self.model_options, key):
                refuse("would change the model, which is exported as it is; remove it", key=f"model.{key}")
        for key in ("gpus_per_node", "nodes"):
            if getattr(self.resources, key) > 1:
                refuse("has no use, as an export is one process with no GPU; remove it", key=f"resources.{key}")
        return self

    @property
    def tool(self) -> str | None:
        return "llama.cpp" if isinstance(self.to, ToGguf) else None

    def with_system(self, trained_with: str | None) -> Self:
        """With the `data.system` of the run that made its model, unless it has its own."""
        if not isinstance(self.to, ToGguf) or self.to.system is not None:
            return self
        return self.model_copy(update={"to": self.to.model_copy(update={"system": trained_with})})


AnySpec = Annotated[Spec | EvaluateSpec | ExportSpec | ServeSpec, ByType(default="train", key="kind")]
