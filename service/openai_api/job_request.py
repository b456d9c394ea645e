"""From the parameters of `fine_tuning.jobs.create` to a spec."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any

from pydantic import AfterValidator

from tuneyard.core.spec import Spec
from tuneyard.core.spec.parsing import SpecError, check_storable, parse_spec
from tuneyard.core.spec.types import Section, refuse

from .graders import Document, Judges, OpenAIGrader, as_reward, as_shown, naming_keys
from .methods import (
    ITEM_COLUMNS,
    SENT_GRADER,
    UNIT_GROUP,
    UNIT_RATES,
    OpenAIHyperparameters,
    OpenAIMethod,
    keeping_grader,
    unsupported,
)

# These look like hub ids, so a job would otherwise be queued, and fail only then.
_OPENAI_MODEL = re.compile(r"ft:.*|(gpt-[3-9]|o[1-9]|babbage-|davinci-)[^/]*")
GRADER_PARAMETER = "method.reinforcement.grader"
_PARAMETERS = {
    "name": "suffix",
    "data.train": "training_file",
    "data.eval": "validation_file",
    "training.seed": "seed",
    "training.epochs": "{}.n_epochs",
    "training.batch_size": "{}.batch_size",
    "training.learning_rate": "{}.learning_rate_multiplier",
    "loss.beta": "{}.beta",
    "evaluation.every_steps": "{}.eval_interval",
    "evaluation.max_graded": "{}.eval_samples",
}


def _check_model(name: str) -> str:
    if _OPENAI_MODEL.fullmatch(name):
        refuse(f"{name[:100]!r} is OpenAI's own; name an open one, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    return name


class OpenAIJobRequest(Section):
    model: Annotated[str, AfterValidator(_check_model)]
    training_file: str
    validation_file: str | None = None
    method: OpenAIMethod | None = None
    hyperparameters: OpenAIHyperparameters | None = None
    seed: int | None = None
    suffix: str | None = None
    metadata: dict[str, str] | None = None
    integrations: Annotated[
        list[Any] | None, unsupported("the operator can send all jobs' metrics to Weights & Biases")
    ] = None

    @property
    def _method(self) -> OpenAIMethod:
        return self.method or OpenAIMethod(type="supervised")

    @property
    def _grader(self) -> OpenAIGrader | None:
        return self._method.reinforcement.grader if self._method.reinforcement else None

    def to_spec(self, priority: int, judges: Judges) -> Spec:
        in_method, outside = self._method.hyperparameters, self.hyperparameters
        if in_method and outside and any(getattr(in_method, key) != value for key, value in outside):
            raise SpecError.at("hyperparameters", "differ from those in method; give them in one place")
        wanted = (in_method or outside or OpenAIHyperparameters()).chosen
        multiplier = wanted.get("learning_rate_multiplier")
        document: Document = {
            "name": self.suffix or None,
            "model": self.model,
            "data": {"train": self.training_file, "eval": self.validation_file},
            "training": _given(
                epochs=wanted.get("n_epochs"),
                batch_size=wanted.get("batch_size"),
                learning_rate=multiplier and rounded(multiplier * UNIT_RATES[self._method.type]),
                seed=self.seed,
            ),
            "priority": priority,
            "metadata": self.metadata or {},
        }
        if self._method.type == "dpo":
            document["loss"] = _given(type="dpo", beta=wanted.get("beta"))
        if (grader := self._grader) is None:
            return _parse(document)
        check_storable(grader.model_dump(), (GRADER_PARAMETER,))
        document |= self._reinforcement(as_reward(grader, judges), wanted)
        document["data"] |= {
            "columns": ITEM_COLUMNS,
            "template_options": _given(reasoning_effort=wanted.get("reasoning_effort")),
        }
        return keeping_grader(_parse(document), as_shown(grader))

    def _reinforcement(self, reward: Document, wanted: dict[str, Any]) -> Document:
        if SENT_GRADER in (metadata := self.metadata or {}):
            raise SpecError.at(f"metadata.{SENT_GRADER}", "is where the job keeps its grader; choose another key")
        evaluation = _given(every_steps=wanted.get("eval_interval"), max_graded=wanted.get("eval_samples"))
        if evaluation and self.validation_file is None:
            key = next(iter(evaluation))
            raise SpecError.at(f"evaluation.{key}", "needs a validation_file; give one, or remove it")
        group_size = round(UNIT_GROUP * wanted.get("compute_multiplier", 1))
        return {
            "loss": {"type": "grpo", "rewards": [reward], "group_size": group_size},
            "evaluation": evaluation,
            "metadata": metadata | {SENT_GRADER: None},  # It counts toward the limit on keys.
        }

    @contextmanager
    def naming_parameters(self) -> Iterator[None]:
        """A problem with the spec is told of the parameter that it comes from."""
        place = f"method.{self._method.type}.hyperparameters" if self._method.hyperparameters else "hyperparameters"
        try:
            with naming_keys(self._grader, GRADER_PARAMETER) if self._grader else nullcontext():
                yield
        except SpecError as error:
            for problem in error.problems:
                if problem.field in _PARAMETERS:
                    problem.field = _PARAMETERS[problem.field].format(place)
            raise SpecError(*error.problems) from None


def _given(**values: object) -> Document:
    return {key: value for key, value in values.items() if value is not None}


def _parse(document: Document) -> Spec:
    spec = parse_spec(document)
    assert isinstance(spec, Spec)
    return spec


def rounded(number: float) -> float:
    """Without the error of one multiplication, so that a multiplier comes back as it was given."""
    return float(f"{number:.12g}")
