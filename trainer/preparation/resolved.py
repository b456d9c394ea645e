"""`resolved_spec.json`: the spec with nothing left to choose, and the inputs that it was pinned to."""

import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, model_validator

from tuneyard import __version__
from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.files import write_atomically
from tuneyard.core.jobs.migrations import FIRST_MAX_LENGTH, from_format_1
from tuneyard.core.spec import GrpoLoss, PreferenceLoss, Spec

from ..modeling.source import ModelSource

Options = TypeVar("Options", bound=BaseModel)

_PLAIN_LEARNING_RATE = 2e-5
_LIBRARIES = (
    *("torch", "transformers", "deepspeed", "datasets", "peft", "tokenizers", "safetensors"),
    *("flash-attn", "compressed-tensors", "bitsandbytes", "torchao"),
)

# Keys that don't change the weights. The model and data are compared by content, wherever they lie.
_FREE_KEYS = (
    *("name", "metadata", "priority", "max_attempts", "resources", "profile"),
    *("model.name", "model.revision", "data.train", "data.eval"),
    *("data.encoding", "data.columns.ignore", "data.max_dropped_fraction"),
    *("loss.teacher.name", "loss.teacher.revision", "compression.calibration.data"),
    *("checkpoint.every_steps", "checkpoint.every_minutes", "checkpoint.keep"),
    *("evaluation.prompts", "evaluation.sampling"),
)
_CHOSEN_LATE = ("training.precision", "evaluation.max_answer_tokens")


class ResolvedSpec(BaseModel):
    format_version: Literal[2] = 2
    first_format: Literal[1, 2] = 2  # That the run was begun in, whose defaults it keeps.
    spec: Spec
    model: ModelSource
    teacher: ModelSource | None = None
    template_name: str | None = None  # The file or the model that `data.chat_template` was read from.
    data_hash: str  # Of the examples.
    content_hash: str | None = None  # Of the files that they were made from. Format 1 has none.
    encodings: dict[str, str] = {}  # By file, what the first release detected.
    examples_changed: bool = False  # Since the run began, though its files have not.
    data_revisions: dict[str, str]
    total_steps: int
    versions: dict[str, str]
    longest_example: int | None = None  # Of the training data, once the resources are chosen.

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        return from_format_1(stored, first_format=1)

    @classmethod
    def read(cls, output: Path) -> "ResolvedSpec | None":
        path = output / runs.RESOLVED_SPEC
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValueError as error:
            message = f"{runs.RESOLVED_SPEC} is from a newer release, or damaged. Upgrade Tuneyard, or start a new run."
            raise RunError(ErrorCode.CHECKPOINT_UNUSABLE, message) from error

    def differences(self, earlier: "ResolvedSpec") -> list[str]:
        """What would make this run's result differ from the earlier one's, apart from the data."""
        before, after = _deciding_values(earlier.spec), _deciding_values(self.spec)
        # A run may have been prepared but never on the hardware that trains it, or begun before there were graders.
        before |= {key: after[key] for key in _CHOSEN_LATE if before[key] == "auto"}
        changes = [
            f"{key} was {before.get(key)!r} and is now {after.get(key)!r}"
            for key in sorted(before.keys() | after.keys())
            if before.get(key) != after.get(key)
        ]
        if self.model.identity != earlier.model.identity:
            changes.append("the model's files have changed")
        if (self.teacher and self.teacher.identity) != (earlier.teacher and earlier.teacher.identity):
            changes.append("the teacher has changed")
        return changes


def _deciding_values(spec: Spec) -> dict[str, Any]:
    def flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for name, item in value.items():
                yield from flatten(item, f"{key}.{name}" if key else name)
        elif not any(key == free or key.startswith(f"{free}.") for free in _FREE_KEYS):
            yield key, value

    batching = "pack" if spec.batching == "pad" else spec.batching
    document: dict[str, Any] = spec.model_dump() | {"model": spec.model_options.model_dump(), "batching": batching}
    if spec.teacher_options is not None:
        document["loss"]["teacher"] = spec.teacher_options.model_dump()
    return dict(flatten(document, ""))


def resolve_defaults(spec: Spec, *, contexts: dict[str, int | None], precision: str) -> Spec:
    """Fill in what `auto` and the models' contexts, given by their keys in the spec, decide about the result."""
    max_length = spec.data.max_length
    for key, context in contexts.items():
        if context is None or max_length is None or max_length <= context:
            continue
        if spec.data.max_length != FIRST_MAX_LENGTH:
            raise RunError(
                ErrorCode.INVALID_SPEC,
                f"data.max_length is {max_length}, but the {key.removeprefix('loss.')}'s context is {context} tokens. "
                f"Lower or remove it, or extend the context with {key}.context.",
            )
        max_length = context
    learning_rate = spec.training.learning_rate
    if learning_rate == "auto":
        learning_rate = _usual_learning_rate(spec) / (5 if spec.training.optimizer == "lion" else 1)
    return spec.model_copy(
        update={
            "data": spec.data.model_copy(update={"max_length": max_length}),
            "training": spec.training.model_copy(update={"learning_rate": learning_rate, "precision": precision}),
            "evaluation": spec.evaluation.model_copy(update={"metric": spec.metric}),
        }
    )


def _usual_learning_rate(spec: Spec) -> float:
    if isinstance(spec.loss, PreferenceLoss | GrpoLoss):
        return round(spec.loss.own_learning_rate * (10 if spec.adapter else 1), 12)
    methods = (spec.adapter, spec.compression, spec.loss)
    published = filter(None, (getattr(method, "published_learning_rate", None) for method in methods))
    return next(published, _PLAIN_LEARNING_RATE)


def with_choices(options: Options, choices: Mapping[str, Any]) -> Options:
    """Each choice takes the place of an `auto`."""
    return options.model_copy(update={key: value for key, value in choices.items() if getattr(options, key) == "auto"})


def library_versions() -> dict[str, str]:
    versions = {"tuneyard": __version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        if installed := next(iter(metadata.distributions(name=library)), None):
            versions[library] = installed.version
    return versions


def write_resolved(resolved: ResolvedSpec, output: Path) -> None:
    write_atomically(output / runs.RESOLVED_SPEC, resolved.model_dump_json(indent=2))
