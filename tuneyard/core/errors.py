"""The ways in which a run can fail."""

import errno
import os
from enum import StrEnum
from typing import NamedTuple, Self

from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema


class ErrorCode(StrEnum):
    """Why a job failed."""

    INVALID_SPEC = "invalid_spec"
    MODEL_NOT_FOUND = "model_not_found"
    MODEL_ACCESS_DENIED = "model_access_denied"
    MODEL_UNSUPPORTED = "model_unsupported"
    DATA_NOT_FOUND = "data_not_found"
    DATA_INVALID = "data_invalid"
    NO_TARGETS = "no_targets"
    NON_FINITE_LOSS = "non_finite_loss"
    NO_SIGNAL = "no_signal"
    OUT_OF_MEMORY = "out_of_memory"
    DISK_FULL = "disk_full"
    RESUME_MISMATCH = "resume_mismatch"
    INPUTS_CHANGED = "inputs_changed"
    CHECKPOINT_UNUSABLE = "checkpoint_unusable"
    EXPORT_CHECK_FAILED = "export_check_failed"
    UPLOAD_REFUSED = "upload_refused"
    TIME_LIMIT_REACHED = "time_limit_reached"
    HUB_UNREACHABLE = "hub_unreachable"
    STORAGE_UNREACHABLE = "storage_unreachable"
    GRADER_UNREACHABLE = "grader_unreachable"
    GRADER_FAILED = "grader_failed"
    KERNEL_FAILED = "kernel_failed"
    TRAINER_CRASHED = "trainer_crashed"
    STALLED = "stalled"
    WORKER_LOST = "worker_lost"
    WORKER_FAULT = "worker_fault"

    @property
    def is_outage(self) -> bool:
        """Whether the job is to wait or move until someone has mended something else."""
        return self in (
            ErrorCode.DISK_FULL,
            ErrorCode.HUB_UNREACHABLE,
            ErrorCode.STORAGE_UNREACHABLE,
            ErrorCode.GRADER_UNREACHABLE,
            ErrorCode.WORKER_FAULT,
        )

    @property
    def retryable(self) -> bool:
        """Whether another attempt could end differently."""
        return self.is_outage or self in (ErrorCode.TRAINER_CRASHED, ErrorCode.STALLED, ErrorCode.WORKER_LOST)


class Failure(BaseModel):
    """What went wrong. The traceback is in the job's log."""

    code: ErrorCode
    message: str = Field(description="The cause, and what to do about it.")
    retry_after_seconds: float | None = Field(
        default=None, exclude_if=lambda value: value is None, description="The wait that another service asked for."
    )
    is_rate_limit: SkipJsonSchema[bool] = Field(default=False, exclude_if=lambda value: not value)


class Work(StrEnum):
    """What a rank can be doing when memory runs out. Each has its own remedies."""

    PREPARATION = "preparing the data"
    LOADING = "loading the model"
    GENERATION = "generating the teacher's data"
    CALIBRATION = "calibrating"
    FORWARD_BACKWARD = "running a micro-batch"
    OPTIMIZER_STEP = "taking the optimizer step"
    EVALUATION = "evaluating"
    SAMPLING = "answering evaluation.prompts"
    ANSWERING = "generating answers to grade"
    CHECKPOINT = "saving a checkpoint"
    EXPORT = "exporting"


class Shortage(NamedTuple):
    """A rank's report of running out of memory, which the launcher replaces with a remedy or with advice."""

    of_gpu: bool  # Or else of host memory.
    work: Work | None = None  # None if it is whatever the run's phase says.

    @property
    def failure(self) -> Failure:
        memory, when = "GPU" if self.of_gpu else "host", f" while {self.work}" if self.work else ""
        return Failure(code=ErrorCode.OUT_OF_MEMORY, message=f"The run ran out of {memory} memory{when}.")

    @classmethod
    def reported_in(cls, failure: Failure) -> Self | None:
        shortages = (cls(of_gpu, work) for of_gpu in (False, True) for work in (None, *Work))
        return next((each for each in shortages if each.failure == failure), None)


DISK_FAULTS = (errno.EIO, errno.EROFS, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN)
DISK_FULL = Failure(
    code=ErrorCode.DISK_FULL,
    message="The disk is full. Free some space, and the run can go on: its checkpoints are kept.",
)


def is_disk_full(error: BaseException) -> bool:
    # safetensors reports a full disk in its own exception, with only the text to go by.
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def is_disk_fault(error: BaseException) -> bool:
    """As from a disk that fails, or has been made read-only, or from a mount whose server is gone."""
    return isinstance(error, OSError) and error.errno in DISK_FAULTS


class RunError(Exception):
    """A failure whose message is meant for the user: it names the cause and the fix."""

    def __init__(
        self, code: ErrorCode, message: str, retry_after_seconds: float | None = None, is_rate_limit: bool = False
    ) -> None:
        # All go into args so that the error survives pickling out of a data worker.
        super().__init__(code, message, retry_after_seconds, is_rate_limit)
        self.code = code
        self.message = message
        self.retry_after_seconds = retry_after_seconds
        self.is_rate_limit = is_rate_limit

    def __str__(self) -> str:
        return self.message

    def reworded(self, message: str) -> "RunError":
        return RunError(self.code, message, self.retry_after_seconds, self.is_rate_limit)

    @property
    def failure(self) -> Failure:
        return Failure(
            code=self.code,
            message=self.message,
            retry_after_seconds=self.retry_after_seconds,
            is_rate_limit=self.is_rate_limit,
        )


def diverged(what: str) -> RunError:
    return RunError(
        ErrorCode.NON_FINITE_LOSS,
        f"{what}: training has diverged. Lower training.learning_rate, or raise training.warmup_ratio. "
        "Earlier checkpoints are kept.",
    )
