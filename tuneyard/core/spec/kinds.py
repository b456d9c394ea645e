"""The kinds of job. Each is run by `trainer/jobs/<kind>`."""

from typing import Annotated, Literal

from .base import BaseSpec, Stage
from .data import Data, EvaluationData, HubDataset, listed, template_name_in
from .graders import Grader
from .job import Spec
from .serving import ServeSpec
from .training import Evaluation, Grading, Training
from .types import ByType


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


AnySpec = Annotated[Spec | EvaluateSpec | ServeSpec, ByType(default="train", key="kind")]
