"""What passes between the trainer and whoever starts it: a request in, events and files out."""

import os
from collections.abc import Collection, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from .endpoints import Endpoint
from .errors import Failure, Work
from .hardware import Machine, host_memory_mib
from .llama_cpp import default_folder
from .provenance import Origin
from .redaction import Redactor
from .settings import DEFAULT_STALL_SECONDS, CacheSettings, PreparationLimits
from .spec import AnySpec, BaseSpec, ModelOptions, Resources, Stage

MODEL = "model"
ADAPTER = "adapter"
ADAPTER_BASE_PREFIX = "base-"  # Of a folder inside that one.
TENSORBOARD = "tensorboard"
CHECKPOINTS = "checkpoints"
PLOTS = "plots"
PROFILE = "profile"
# Slow work from before the first step. Each file appears whole and never changes.
PRECOMPUTED = "groundwork"
GRADED = "graded"  # Inside that folder.
LOG = "train.log"
ALL_LOGS = "train*.log"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
ROLLOUTS = "rollouts.jsonl"
PREDICTIONS = "predictions.jsonl"
GRADING_REPORT = "grading_report.json"
DATA_REPORT = "data_report.json"
RESOLVED_SPEC = "resolved_spec.json"
COMPRESSION_REPORT = "compression_report.json"
TEACHER_DATA = "teacher_data.jsonl"
HELD_OUT_TEACHER_DATA = "teacher_data.eval.jsonl"
SUMMARY = "summary.json"
MANIFEST = "manifest.json"
PROVENANCE = "provenance.json"  # Inside the model's and the adapter's folders.
# What a run needs only to resume.
RESUMING_FOLDERS = (CHECKPOINTS, PRECOMPUTED)

# Before a grader's name, among an evaluation's `Scores`.
SCORE_PREFIX = "eval_score_"

# The descriptors that a rank inherits from its launcher.
EVENTS_FD = "TUNEYARD_EVENTS_FD"
LIFELINE_FD = "TUNEYARD_LIFELINE_FD"
PULSE_FD = "TUNEYARD_PULSE_FD"
LISTENER_FD = "TUNEYARD_LISTENER_FD"
# For a run of several nodes, its `Rendezvous` as JSON.
RENDEZVOUS = "TUNEYARD_RENDEZVOUS"

_MOST_WARNINGS_OF_A_CODE = 5
_LONGEST_WARNING = 1000

_Kind = TypeVar("_Kind", bound=BaseSpec)


def checkpoint_folder(output: Path, step: int) -> Path:
    return output / CHECKPOINTS / f"step-{step:06d}"


def checkpoint_steps(output: Path) -> list[int]:
    """The steps of a run's checkpoints, oldest first."""
    try:
        names = [path.name for path in (output / CHECKPOINTS).iterdir()]  # A glob would hide a disk's errors.
    except (FileNotFoundError, NotADirectoryError):
        return []
    suffixes = (name.removeprefix("step-") for name in names if name.startswith("step-"))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


def has_results(output: Path) -> bool:
    return bool(checkpoint_steps(output)) or (output / MODEL).exists()


class Phase(StrEnum):
    """What a job is doing, within its status."""

    WAITING = "waiting"
    PREPARING = "preparing"
    LOADING = "loading"
    CALIBRATING = "calibrating"
    GENERATING = "generating"
    TRAINING = "training"
    EVALUATING = "evaluating"
    EXPORTING = "exporting"
    DONE = "done"


class FastPath(StrEnum):
    """What a run can do without, should it fail."""

    COMPILE = "compile"
    TRITON_ATTENTION = "triton_attention"
    FLASH_ATTN = "flash_attn"
    TORCH_ATTENTION = "torch_attention"
    FP8 = "fp8"
    BITSANDBYTES = "bitsandbytes"
    CUDA_GRAPHS = "cuda_graphs"


class WarningCode(StrEnum):
    NOT_COMPILED = "not_compiled"
    KERNEL_FALLBACK = "kernel_fallback"
    SLOW_NETWORK = "slow_network"
    ROWS_DROPPED = "rows_dropped"
    ROWS_CUT = "rows_cut"
    DATA = "data"
    CHAT_TEMPLATE = "chat_template"
    MODEL = "model"
    COMPRESSION_LOSS = "compression_loss"
    SETTINGS_CHANGED = "settings_changed"
    EXAMPLES_CHANGED = "examples_changed"
    VERSIONS_CHANGED = "versions_changed"
    WORK_REPEATED = "work_repeated"
    HELD_OUT_LOSS_ROSE = "held_out_loss_rose"
    SCORE_FELL = "score_fell"
    GRADING = "grading"
    NO_SIGNAL = "no_signal"
    EXPORT = "export"


class JobWarning(BaseModel):
    """Something that a user should know of a job that goes on."""

    code: WarningCode
    message: str

    def to_show(self) -> "JobWarning":
        """It may quote an exception, of any length and with any of this process's secrets."""
        return JobWarning(code=self.code, message=Redactor(os.environ).clean(self.message)[:_LONGEST_WARNING])

    def is_news(self, known: Sequence["JobWarning"]) -> bool:
        """Each rank may word one trouble in its own way, and that must not crowd out another."""
        return self not in known and sum(each.code is self.code for each in known) < _MOST_WARNINGS_OF_A_CODE


class Rendezvous(BaseModel):
    """Where the ranks of several nodes meet: a socket that node 0 listens on."""

    address: str
    port: int


class StartingModel(BaseModel):
    """What a served job was trained from."""

    options: ModelOptions
    content_hash: str | None = None  # Of a folder, as it was then.
    problem: str | None = None  # Why the worker could not get it.


class RunRequest(BaseModel):
    stage: Stage
    spec: AnySpec
    output: Path
    # The local path behind each file id, job or relative path in the spec. A model that is not here is a hub id.
    locations: dict[str, Path]
    cache: CacheSettings
    origin: Origin = Origin()
    # Those that the spec's graders name.
    endpoints: dict[str, Endpoint] = {}
    # For an upload alone: the token of the job's project, or a user's own.
    hub_token: str | None = Field(default=None, repr=False)
    llama_cpp: Path = Field(default_factory=default_folder)
    device: Literal["cpu", "cuda"] = "cpu"
    # To prepare, each kind of machine that might train the job; to train, this one. Empty if none is known.
    machines: list[Machine] = []
    # Those that failed in an earlier attempt.
    avoid: list[FastPath] = []
    # A queued job keeps the inputs it was prepared with. A local run may start over while it has nothing to lose.
    may_start_over: bool = True
    stall_seconds: float = DEFAULT_STALL_SECONDS
    # None on a user's own machine.
    limits: PreparationLimits | None = None
    node: int = 0
    rendezvous: Rendezvous | None = None
    # Otherwise each node's `output` is its own copy of what the run began with, and only node 0's is kept.
    shares_output: bool = True
    # The job's so far, for the export's summary.
    warnings: list[JobWarning] = []
    # For a `serve` job.
    base: StartingModel | None = None

    def spec_as(self, kind: type[_Kind]) -> _Kind:
        """For the code that runs that kind of job."""
        assert isinstance(self.spec, kind)
        return self.spec

    def to_export(self, warnings: Sequence[JobWarning] = ()) -> "RunRequest":
        """What follows the ranks, on node 0: one process, with no GPU."""
        alone: dict[str, object] = {"device": "cpu", "machines": [], "rendezvous": None}
        return self.model_copy(update=alone | {"stage": Stage.EXPORT, "warnings": list(warnings)})

    @property
    def log(self) -> str:
        """Appends from several machines to one file can overwrite each other, so each node has its own."""
        return f"train.node-{self.node}.log" if self.node else LOG

    @property
    def world_size(self) -> int:
        return self.spec.resources.ranks if self.rendezvous else self.ranks

    @property
    def host_bytes_per_rank(self) -> int:
        return (min((each.host_memory_mib for each in self.machines), default=host_memory_mib()) << 20) // self.ranks

    @property
    def writers(self) -> int:
        """How many ranks, from the first, can write to the output that is kept."""
        return self.world_size if self.shares_output else self.ranks

    @property
    def ranks(self) -> int:
        """On this node."""
        return self.spec.resources.gpus_per_node if self.stage.holds_slots else 1


class Progress(BaseModel):
    step: int = Field(default=0, description="Optimizer steps taken.")
    total_steps: int | None = Field(default=None, description="Known once the data is prepared.")
    batch_size: int | None = Field(default=None, description="The spec's, or what `auto` chose from the data.")
    epochs: float | None = Field(default=None, description="Likewise.")
    loss: float | None = None
    eval_loss: float | None = None
    reward: float | None = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="With GRPO, the mean of the last step's answers.",
    )
    eval_reward: float | None = Field(
        default=None, exclude_if=lambda value: value is None, description="With GRPO, that of the held-out prompts."
    )
    eval_objective: float | None = Field(
        default=None, exclude_if=lambda value: value is None, description="On preferences, the held-out `loss`."
    )
    eval_preference_accuracy: float | None = Field(default=None, exclude_if=lambda value: value is None)
    tokens_per_second: float | None = None
    seconds_left: float | None = Field(default=None, description="Until the last step, at the recent pace.")
    phase_fraction: float | None = Field(default=None, description="How far a phase other than training has got, 0-1.")

    @property
    def held_out(self) -> float | None:
        """The latest evaluation's loss, or with GRPO its reward."""
        return self.eval_reward if self.eval_loss is None else self.eval_loss


class Scores(BaseModel):
    """One evaluation. A loss may add scores of its own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float] = Field(init=False)

    step: int
    # These are null where the held-out data is prompts alone.
    eval_loss: float | None = None
    eval_objective: float | None = None
    eval_perplexity: float | None = None
    eval_accuracy: float | None = None
    eval_entropy: float | None = None
    eval_strided_perplexity: float | None = Field(default=None, exclude_if=lambda value: value is None)
    eval_tempered_loss: float | None = Field(default=None, exclude_if=lambda value: value is None)
    eval_margin: float | None = Field(default=None, exclude_if=lambda value: value is None)
    eval_preference_accuracy: float | None = Field(default=None, exclude_if=lambda value: value is None)
    eval_loss_error: float | None = Field(
        default=None, exclude_if=lambda value: value is None, description="The standard error of `eval_loss`."
    )

    @property
    def graded(self) -> dict[str, float]:
        """Each grader's mean, if this evaluation was graded."""
        extras = self.__pydantic_extra__.items()
        return {name.removeprefix(SCORE_PREFIX): mean for name, mean in extras if name.startswith(SCORE_PREFIX)}


class GraderScore(BaseModel):
    """One grader's mean over the graded held-out examples. An interval is at 95% confidence."""

    model: float | None = Field(description="The export's, or the evaluated model's. Null if every grade failed.")
    count: int = Field(description="The examples in that mean.")
    failed: int = Field(description="Those on which the grader failed. They are in no mean.")
    interval: tuple[float, float] | None
    base: float | None = Field(default=None, description="That of the model that the job started from.")
    base_count: int = 0
    base_failed: int = 0
    base_interval: tuple[float, float] | None = None
    gain_interval: tuple[float, float] | None = Field(
        default=None, description="Of `model` less `base`, taken example by example."
    )

    def describe(self, *, base: bool = False) -> str:
        mean, interval = (self.base, self.base_interval) if base else (self.model, self.interval)
        if mean is None:
            return "none"
        return f"{mean:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


class Summary(BaseModel):
    """A finished run, as in `summary.json`."""

    format_version: Literal[1] = 1
    steps: int
    planned_steps: int
    stopped_early: bool
    exported_step: int
    first_loss: float | None
    final_loss: float | None
    initial_eval: Scores | None
    final_eval: Scores | None
    exported_eval: Scores | None
    scores: dict[str, GraderScore] = Field(default={}, description="By the grader's name, in the spec's order.")
    examples: int = Field(description="Trained on, counted once per epoch; so are the tokens.")
    tokens: int
    supervised_tokens: int
    train_seconds: float = Field(description="In optimizer steps alone.")
    run_seconds: float = Field(description="With loading, evaluation, checkpoints and the export.")
    warnings: list[JobWarning] = []

    @classmethod
    def of_evaluation(cls, scores: Scores | None, run_seconds: float) -> Self:
        """For a job that trains nothing."""
        counts = ("steps", "planned_steps", "exported_step", "examples", "tokens", "supervised_tokens", "train_seconds")
        evaluations = dict.fromkeys(("initial_eval", "final_eval", "exported_eval"), scores)
        nothing = dict.fromkeys(counts, 0) | {"stopped_early": False, "first_loss": None, "final_loss": None}
        return cls.model_validate(nothing | evaluations | {"run_seconds": run_seconds})


class Advanced(BaseModel):
    kind: Literal["advanced"] = "advanced"
    phase: Phase
    progress: Progress


class Checkpointed(BaseModel):
    kind: Literal["checkpointed"] = "checkpointed"
    step: int


class Warned(BaseModel):
    kind: Literal["warned"] = "warned"
    warning: JobWarning


class Planned(BaseModel):
    """What to start again with if memory runs out, by the work in hand. Only the launcher reads it."""

    kind: Literal["planned"] = "planned"
    used: Resources
    smaller: dict[Work, Resources]


class Finished(BaseModel):
    kind: Literal["finished"] = "finished"
    summary: Summary | None = None
    # From preparation: those of the request's machines on which no plan fits.
    too_small: list[Machine] = []


class Stopped(BaseModel):
    """The run was asked to stop, and can be resumed."""

    kind: Literal["stopped"] = "stopped"


class Failed(BaseModel):
    kind: Literal["failed"] = "failed"
    failure: Failure
    # After running out of memory, the resources to start again with.
    smaller: Resources | None = None
    # After a kernel's failure, the fast path to start again without.
    avoid: FastPath | None = None
    # Set by a worker on which the run cannot be made to fit, if the pool has a larger kind.
    too_small: Machine | None = None
    # Set by a worker that may not read what the spec names, or does not find it.
    is_refused: bool = False

    def has_remedy(self, avoided: Collection[FastPath]) -> bool:
        """Whether the run is to start again at once, in a way that it has not tried."""
        return bool(self.smaller or self.too_small or (self.avoid and self.avoid not in avoided))


Update = Advanced | Checkpointed | Warned
Outcome = Finished | Stopped | Failed
RUN_EVENT: TypeAdapter[Update | Planned | Outcome] = TypeAdapter(
    Annotated[Update | Planned | Outcome, Field(discriminator="kind")]
)
