"""The spec of a training job, and the checks that span its sections."""

from typing import Literal, Self, get_args

from pydantic import model_validator

from .base import BaseSpec, Stage
from .compression import Calibration, Compression, Quantize
from .data import BLOCK_LENGTH, Data, HubDataset, listed
from .graders import AUTO_GRADERS, Grader
from .methods import REWARD, CrossEntropyLoss, GrpoLoss, Lora, Loss, PreferenceLoss
from .model import ModelOptions
from .training import Checkpointing, Evaluation, Metric, Profile, Training
from .types import refuse

_FITTING_LOSSES = {"pairs": '"dpo", "simpo" or "orpo"', "labels": '"kto"'}
_FEEDBACK_OF_COLUMNS = {"chosen": "pairs", "rejected": "pairs", "label": "labels"}
_UNREAD_COLUMNS = {"pairs": ("response", "reasoning", "text"), "labels": ("text",)}


class Spec(BaseSpec):
    """A fine-tuning job. Only `model` and `data.train` are required."""

    stages = (Stage.PREPARE, Stage.RUN, Stage.EXPORT)
    result = "model"

    kind: Literal["train"] = "train"
    """What the job does."""
    data: Data
    """What to train on."""
    loss: Loss = CrossEntropyLoss()
    """What training lowers."""
    batching: Literal["pack", "pad", "sort"] = "pack"
    """`pack` and `pad` give the same result. `sort` makes each step of examples of similar length."""
    adapter: Lora | None = None
    """Train a small adapter, and leave the model's own weights frozen."""
    compression: Compression | None = None
    """Make the model smaller."""
    training: Training = Training()
    """The length of the run, and the optimizer."""
    checkpoint: Checkpointing = Checkpointing()
    """When the run is saved, and which step is exported."""
    evaluation: Evaluation = Evaluation()
    """Scores and sample answers during the run."""
    profile: Profile | None = None
    """Save a profiler's trace of a few steps."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        needs_eval = {
            "checkpoint.export": self.checkpoint.export == "best",
            "evaluation.early_stopping": self.evaluation.early_stopping is not None,
            "evaluation.graders": bool(self.evaluation.named_graders),
            "evaluation.metric": self.is_judged_by_grader,
            "evaluation.stride": self.evaluation.stride is not None,
            "evaluation.every_steps": self.evaluation.every_steps is not None and not self.evaluation.prompts,
        }
        for key, needed in needs_eval.items():
            if needed and not self.data.has_eval:
                refuse("needs evaluation data; set data.eval or data.eval_fraction", key=key)
        scored = self.data.settings_of(self.data.eval) if self.evaluation.stride else []
        if any(each.weight != 1 or each.max_examples for each in scored):
            refuse("scores data.eval as one text; remove its sources' weight and max_examples", key="evaluation.stride")
        if (self.evaluation.stride or 0) > (self.data.max_length or BLOCK_LENGTH):
            refuse("would skip text; use a stride of at most data.max_length", key="evaluation.stride")
        if self.batching == "pad" and self.resources.sequence_parallel not in ("auto", 1):
            refuse('"pad" cannot be split by resources.sequence_parallel; use "pack" or "sort"', key="batching")
        if self.batching == "sort" and not self.data.shuffle:
            refuse('"sort" reorders examples, but data.shuffle is false; change one of them', key="batching")
        return self

    @model_validator(mode="after")
    def _check_methods(self) -> Self:
        if self.loss.learns_from_original and self.compression is None:
            refuse(
                "is null and there is no compression, so the model would be its own teacher and learn nothing; "
                "name a teacher, or set compression",
                key="loss.teacher",
            )
        if self.evaluation.metric == "eval_tempered_loss" and self.loss.metric != "eval_tempered_loss":
            refuse('is measured only with the loss "gem"; remove it', key="evaluation.metric")
        if isinstance(self.compression, Quantize) and self.adapter is not None and self.adapter.dropout:
            refuse(
                "cannot be combined with quantization, which rounds the adapter and its layer as one weight; use 0",
                key="adapter.dropout",
            )
        if self.data.from_teacher is not None and self.data.eval_fraction and self.evaluation.stride:
            refuse("needs running text, not the teacher's samples; give that as data.eval", key="evaluation.stride")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        sources = {"data.train": self.data.train, "data.eval": self.data.eval}
        own = [(key, each.columns) for key, given in sources.items() for each in self.data.settings_of(given)]
        for key, columns in [("data.columns", self.data.columns), *own]:
            for part in columns.model_dump(exclude_none=True) if columns else ():
                where, what = (f"{key}.{part}", "is") if key == "data.columns" else (key, f"maps {part}, which is")
                if (needed := _FEEDBACK_OF_COLUMNS.get(part)) not in (None, self.loss.feedback):
                    refuse(f"{what} for the loss {_FITTING_LOSSES[needed]}; set loss.type, or remove it", key=where)
                if part in _UNREAD_COLUMNS.get(self.loss.feedback or "", ()):
                    refuse(f'{what} not read with the loss "{self.loss.type}"; remove it', key=where)
        return self

    @model_validator(mode="after")
    def _check_preferences(self) -> Self:
        if not isinstance(self.loss, PreferenceLoss):
            if self.evaluation.metric == "eval_preference_accuracy":
                refuse('is measured only with a preference loss, such as "dpo"; remove it', key="evaluation.metric")
            return self
        conflicts = {
            "data.train_on": (self.data.train_on == "all", "scores only the answers"),
            "data.text_mode": (self.data.text_mode == "blocks", "takes each row by itself"),
            "data.from_teacher": (self.data.from_teacher is not None, "needs answers that have been judged"),
            "evaluation.stride": (self.evaluation.stride is not None, "takes each row by itself"),
            "adapter.dropout": (bool(self.adapter and self.adapter.dropout), "would take its noise for a preference"),
            "training.precision": (
                self.training.precision == "fp8" and self.loss.uses_reference,
                "compares with values that are computed once, while fp8 rounds each micro-batch in its own way",
            ),
        }
        self._refuse_conflicts(conflicts)
        if self.loss.feedback == "labels" and self.training.batch_size == 1:
            reason = "takes its baseline from one row's prompt with another's answer"
            refuse(f'should be at least 2 with the loss "kto", which {reason}', key="training.batch_size")
        return self

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if not isinstance(self.loss, GrpoLoss):
            return self
        conflicts = {
            "data.train_on": (self.data.train_on == "all", "trains only on the answers that it samples"),
            "data.text_mode": (self.data.text_mode == "blocks", "takes each row as a prompt"),
            "data.from_teacher": (self.data.from_teacher is not None, "samples its own answers"),
            "evaluation.stride": (self.evaluation.stride is not None, "takes each row as a prompt"),
            "adapter.dropout": (bool(self.adapter and self.adapter.dropout), "must train the model that has sampled"),
            "compression": (self.compression is not None, "has no answers to measure it on, as a second job would"),
        }
        self._refuse_conflicts(conflicts)
        rewards = {each.label: each.model_copy(update={"weight": 1}) for each in self.loss.rewards}
        for key, grader in self.evaluation.named_graders.items():
            if rewards.get(grader.label) not in (None, grader.model_copy(update={"weight": 1})):
                refuse("is also the name of another grader in loss.rewards; choose another", key=f"{key}.name")
        return self

    def _refuse_conflicts(self, conflicts: dict[str, tuple[bool, str]]) -> None:
        for key, (conflicts_with_it, reason) in conflicts.items():
            if conflicts_with_it:
                refuse(f'cannot be combined with the loss "{self.loss.type}", which {reason}; remove it', key=key)

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        graders, losses = self.evaluation.graders, get_args(Metric)
        is_summed = isinstance(self.loss, GrpoLoss) and list(self.loss.weights.values()) != [1]
        for key, grader in self.named_graders.items():
            if grader.label in ("auto", "score", *losses) or (is_summed and grader.label == REWARD):
                refuse("is a word that evaluation.metric has a meaning for; choose another", key=f"{key}.name")
        scores = AUTO_GRADERS if graders == "auto" else [each.label for each in graders]
        if isinstance(self.loss, GrpoLoss):  # Its held-out prompts have no loss.
            scores = list(dict.fromkeys([self.loss.score, *(each.label for each in self.named_graders.values())]))
            losses = () if self.data.has_eval else ("eval_loss",)
        known = ("auto", *losses, *(["score", *scores] if scores else []))
        if self.evaluation.metric not in known:
            refuse(f"should be one of {', '.join(known)}", key="evaluation.metric")
        return self

    @model_validator(mode="after")
    def _check_rounding(self) -> Self:
        """Quantization, a 4-bit base and fp8 each round a weight, and a second rounding would undo the first."""
        is_four_bit = self.adapter is not None and self.adapter.base_bits is not None
        if isinstance(self.compression, Quantize) and is_four_bit:
            refuse(
                "cannot be combined with quantization, which must round the original weights; remove one of them",
                key="adapter.base_bits",
            )
        if self.training.precision == "fp8" and (is_four_bit or isinstance(self.compression, Quantize)):
            other = "adapter.base_bits" if is_four_bit else "quantization"
            refuse(
                f'"fp8" would round again the weights that {other} has rounded, and so train another model than is '
                'exported; use "bf16"',
                key="training.precision",
            )
        return self

    @property
    def metric(self) -> str:
        """The held-out figure that the run is judged by."""
        if self.evaluation.metric in ("auto", "score") and isinstance(self.loss, GrpoLoss) and self.data.has_eval:
            return self.loss.score
        return self.loss.metric if self.evaluation.metric == "auto" else self.evaluation.metric

    @property
    def split_seed(self) -> int:
        return self.training.seed if self.data.split_seed is None else self.data.split_seed

    @property
    def is_judged_by_grader(self) -> bool:
        return self.metric not in get_args(Metric)

    @property
    def named_graders(self) -> dict[str, Grader]:
        rewards = self.loss.rewards if isinstance(self.loss, GrpoLoss) else []
        return {f"loss.rewards.{number}": each for number, each in enumerate(rewards)} | self.evaluation.named_graders

    @property
    def teacher_options(self) -> ModelOptions | None:
        """A teacher other than the job's own model."""
        return self.loss.teacher_options

    @property
    def models(self) -> dict[str, ModelOptions]:
        teacher = self.teacher_options
        return super().models | ({"loss.teacher": teacher} if teacher else {})

    @property
    def calibration(self) -> Calibration | None:
        """None unless the job calibrates."""
        return self.compression.needed_calibration if self.compression else None

    @property
    def data_sources(self) -> dict[str, list[str | HubDataset]]:
        sources = {
            "data.train": self.data.train_sources,
            "data.eval": self.data.eval_sources,
            "compression.calibration.data": listed(self.calibration.data if self.calibration else None),
        }
        return {key: named for key, named in sources.items() if named}

    @property
    def template_name(self) -> str | None:
        return self.data.template_name

    @property
    def keys_needing_shared_folder(self) -> list[str]:
        return [] if self.data.from_teacher is None else ["data.from_teacher"]
