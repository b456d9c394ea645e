"""OpenAI's graders, each as one of a spec's."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self, get_args

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from tuneyard.core.endpoints import Endpoint
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.spec.training import Metric
from tuneyard.core.spec.types import ByType, Name, Section, json_kind, refuse

Document = dict[str, Any]
# The model of each judge's endpoint that a project may use, by the endpoint's name.
Judges = Mapping[str, str]

_OPERATIONS = {"eq": "equals", "ne": "differs", "like": "contains", "ilike": "contains"}
_SAMPLING = ("temperature", "top_p", "seed", "reasoning_effort")
_KEYS = {
    "metric": "evaluation_metric",
    "prompt": "input",
    "formula": "calculate_output",
    "max_tokens": "sampling_params.max_completions_tokens",
} | {key: f"sampling_params.{key}" for key in _SAMPLING}
_REWARD = "loss.rewards.0"


def judges_for(project: str, endpoints: Mapping[str, Endpoint]) -> Judges:
    return {name: each.model for name, each in endpoints.items() if each.model and each.is_open_to(project)}


class _Grader(Section):
    type: str
    name: Name | None = None
    pass_threshold: float | None = None
    """It is kept, but the reward is the score itself."""

    def shown(self) -> Document:
        """As it was sent, where the SDK's types allow that."""
        return {"name": self.type} | self.model_dump(exclude_none=True)


class OpenAIStringCheck(_Grader):
    type: Literal["string_check"] = "string_check"
    input: str
    reference: str
    # OpenAI's guide spells it both ways.
    operation: Annotated[
        Literal["eq", "ne", "neq", "like", "ilike"], AfterValidator(lambda name: "ne" if name == "neq" else name)
    ]

    def native(self, judges: Judges, field: str) -> Document:
        how = {"operation": _OPERATIONS[self.operation], "ignore_case": self.operation == "ilike", "normalize": False}
        return {"type": "exact_match", "input": self.input, "reference": self.reference} | how


class OpenAITextSimilarity(_Grader):
    type: Literal["text_similarity"] = "text_similarity"
    input: str
    reference: str
    evaluation_metric: Annotated[str, Field(examples=["fuzzy_match"])]

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        if self.evaluation_metric == "chrf":  # The SDK could not read the job back.
            refuse("is not one of OpenAI's; use bleu, or submit a native spec", key="evaluation_metric")
        return self

    def native(self, judges: Judges, field: str) -> Document:
        texts = {"input": self.input, "reference": self.reference}
        return {"type": "similarity", "metric": self.evaluation_metric} | texts


class OpenAIText(Section):
    type: Literal["input_text", "output_text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("type") in ("input_image", "input_audio"):
            refuse(f"{values['type']} is not supported; a judge is sent only text", key="type")
        return values


_Part = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[OpenAIText, Tag("<object>")],
    Discriminator(json_kind, custom_error_type="part", custom_error_message="should be text or an object"),
]


class OpenAIMessage(Section):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        Annotated[str, Tag("<text>")] | Annotated[OpenAIText, Tag("<object>")] | Annotated[list[_Part], Tag("<list>")],
        Discriminator(json_kind),
    ]

    def native(self) -> Document:
        parts = self.content if isinstance(self.content, list) else [self.content]
        content = "\n".join(part if isinstance(part, str) else part.text for part in parts)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class _ModelGrader(_Grader):
    model: Annotated[str, Field(description="The name of one of the operator's endpoints, or its model.")]
    input: list[OpenAIMessage]

    def _judge(self, judges: Judges, field: str) -> Document:
        """Another project's endpoint looks like one that does not exist."""
        serving = (name for name, model in judges.items() if model == self.model)
        if (endpoint := self.model if self.model in judges else next(serving, None)) is None:
            choice = f"choose from {', '.join(judges)}, or " if judges else ""
            message = f"no judge is called {self.model[:100]!r} or has that model; {choice}have one added"
            raise SpecError.at(f"{field}.model", f"{message} to TUNEYARD_GRADER_ENDPOINTS")
        return {"type": "judge", "endpoint": endpoint, "prompt": [each.native() for each in self.input]}


class OpenAISampling(Section):
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    reasoning_effort: str | None = None
    max_completions_tokens: int | None = None


class OpenAIScoreModel(_ModelGrader):
    type: Literal["score_model"] = "score_model"
    range: list[float] | None = None
    sampling_params: OpenAISampling | None = None

    def native(self, judges: Judges, field: str) -> Document:
        sampling = self.sampling_params or OpenAISampling()
        given = sampling.model_dump(include=set(_SAMPLING))
        given |= {"range": self.range, "max_tokens": sampling.max_completions_tokens}
        # Reasoning models refuse any temperature but their own.
        unset = {"temperature": None} if sampling.reasoning_effort else {}
        return self._judge(judges, field) | unset | {key: value for key, value in given.items() if value is not None}


class OpenAILabelModel(_ModelGrader):
    type: Literal["label_model"] = "label_model"
    labels: list[str]
    passing_labels: Annotated[list[str], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if not set(self.passing_labels) <= set(self.labels):
            refuse("should all be among labels", key="passing_labels")
        return self

    def native(self, judges: Judges, field: str) -> Document:
        passing = set(self.passing_labels)
        return self._judge(judges, field) | {"labels": {label: int(label in passing) for label in self.labels}}


class OpenAIPython(_Grader):
    """Always refused."""

    _why: ClassVar[str] = (
        '"python" is not supported, as the service runs no code of yours; use another grader, or serve the code '
        "yourself and name it as an http grader in a native spec"
    )

    type: Literal["python"] = "python"

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, _: Any) -> NoReturn:
        refuse(cls._why, key="type")

    def native(self, judges: Judges, field: str) -> Document:
        raise SpecError.at(f"{field}.type", self._why)


_Single = OpenAIStringCheck | OpenAITextSimilarity | OpenAIScoreModel | OpenAILabelModel | OpenAIPython
_OneGrader = Annotated[_Single, ByType()]
_ByKey = Annotated[dict[str, _OneGrader], Field(min_length=1, max_length=20)]


def _one_or_map(value: Any) -> str:
    is_one = isinstance(value.get("type"), str) if isinstance(value, dict) else True
    return "<one>" if is_one else "<map>"


class OpenAIMulti(_Grader):
    type: Literal["multi"] = "multi"
    graders: Annotated[
        Annotated[_OneGrader, Tag("<one>")] | Annotated[_ByKey, Tag("<map>")], Discriminator(_one_or_map)
    ]
    """A map from the formula's keys to graders, or one grader, which the formula calls by its name."""
    graders_by_key: _ByKey | None = None
    """The SDK's types have room for one grader. So an answer has a map here, and its first grader as `graders`."""
    calculate_output: str

    @model_validator(mode="after")
    def _check_copies(self) -> Self:
        if self.graders_by_key and self.graders != next(iter(self.graders_by_key.values())):
            refuse("should begin with the grader in graders; or remove it, and give that the map", key="graders_by_key")
        return self

    @property
    def parts(self) -> dict[str, _Single]:
        given = self.graders_by_key or self.graders
        return given if isinstance(given, dict) else {_formula_key(given): given}

    def field_of(self, key: str) -> str:
        if self.graders_by_key:
            return f"graders_by_key.{key}"
        return f"graders.{key}" if isinstance(self.graders, dict) else "graders"

    def native(self, judges: Judges, field: str) -> Document:
        parts = {key: each.native(judges, f"{field}.{self.field_of(key)}") for key, each in self.parts.items()}
        return {"type": "multi", "graders": parts, "formula": self.calculate_output}

    def shown(self) -> Document:
        parts = {key: each.shown() for key, each in self.parts.items()}
        by_key = {"graders_by_key": parts} if self.graders_by_key or isinstance(self.graders, dict) else {}
        return super().shown() | {"graders": next(iter(parts.values()))} | by_key


OpenAIGrader = Annotated[_Single | OpenAIMulti, ByType()]


def _formula_key(grader: _Grader) -> str:
    return re.sub(r"^(?=\d)|\W", "_", grader.name or grader.type, flags=re.ASCII)[:63]


def as_reward(grader: OpenAIGrader, judges: Judges) -> Document:
    """Its name is the nearest that a spec allows."""
    name = re.sub(r"[^\w.-]+", "_", grader.name or "", flags=re.ASCII).strip("_.-")[:63]
    is_usable = name not in ("", "auto", "score", *get_args(Metric))
    return grader.native(judges, _REWARD) | {"name": name if is_usable else grader.type}


def as_shown(grader: OpenAIGrader) -> Document:
    """The SDK reads a `label_model` only inside a `multi`."""
    if isinstance(grader, OpenAILabelModel):
        grader = OpenAIMulti(name=grader.name, graders=grader, calculate_output=_formula_key(grader))
    return grader.shown()


@contextmanager
def naming_keys(grader: OpenAIGrader, place: str) -> Iterator[None]:
    """A problem with the spec's reward is told of the grader's key that it comes from."""
    try:
        yield
    except SpecError as error:
        for problem in error.problems:
            if f"{problem.field}.".startswith(f"{_REWARD}."):
                path = problem.field.split(".")[3:]
                part: list[str] = []
                if isinstance(grader, OpenAIMulti) and path[:1] == ["graders"] and path[1:2]:
                    part, path = ([grader.field_of(path[1])], path[2:]) if path[1] in grader.parts else ([], path)
                keys = [_KEYS.get(path[0], path[0]), *path[1:]] if path else []
                problem.field = ".".join([place, *part, *keys])
        raise SpecError(*error.problems) from None
