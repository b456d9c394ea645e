"""The ways in which a run can fail."""

from enum import StrEnum

from pydantic import BaseModel, Field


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
    OUT_OF_MEMORY = "out_of_memory"
    DISK_FULL = "disk_full"
    RESUME_MISMATCH = "resume_mismatch"
    CHECKPOINT_UNUSABLE = "checkpoint_unusable"
    EXPORT_CHECK_FAILED = "export_check_failed"
    HUB_UNREACHABLE = "hub_unreachable"
    TRAINER_CRASHED = "trainer_crashed"
    WORKER_LOST = "worker_lost"

    @property
    def retryable(self) -> bool:
        """Whether another attempt could end differently."""
        return self in (ErrorCode.HUB_UNREACHABLE, ErrorCode.TRAINER_CRASHED, ErrorCode.WORKER_LOST)


class Failure(BaseModel):
    """What went wrong. The traceback is in the job's log."""

    code: ErrorCode
    message: str = Field(description="The cause, and what to do about it.")


class RunError(Exception):
    """A failure whose message is meant for the user: it names the cause and the fix."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        # Both go into args so that the error survives pickling out of a data worker.
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def failure(self) -> Failure:
        return Failure(code=self.code, message=self.message)
