"""Any job as OpenAI's SDK sees it, however it was submitted."""

import json
import time
from typing import Annotated, Any, Literal, Self

from fastapi import Depends
from pydantic import BaseModel, Field

from tuneyard.core.errors import ErrorCode
from tuneyard.core.jobs.records import JobRecord, Status
from tuneyard.core.runs import Phase
from tuneyard.core.spec import GrpoLoss, HubDataset, PreferenceLoss, Spec
from tuneyard.core.store.job_store import UnknownJobError

from ..backend.context import UsesJob
from .job_request import GRADER_PARAMETER, rounded
from .methods import SENT_GRADER, UNIT_GROUP, UNIT_RATES, MethodName, method_of, sent_grader

_OF_THE_MODEL = (ErrorCode.MODEL_NOT_FOUND, ErrorCode.MODEL_ACCESS_DENIED, ErrorCode.MODEL_UNSUPPORTED)
_OF_THE_GRADER = (ErrorCode.GRADER_FAILED, ErrorCode.NO_SIGNAL)
_OF_THE_DATA = (ErrorCode.DATA_NOT_FOUND, ErrorCode.DATA_INVALID, ErrorCode.NO_TARGETS)


def _training_spec(job: JobRecord) -> Spec:
    """OpenAI's API knows no other kind of job."""
    if not isinstance(job.spec, Spec):
        raise UnknownJobError(job.id)
    return job.spec


def _training_job(job: UsesJob) -> JobRecord:
    _training_spec(job)
    return job


UsesTrainingJob = Annotated[JobRecord, Depends(_training_job)]


class OpenAIJobError(BaseModel):
    code: ErrorCode
    message: str
    param: str | None


class OpenAIUsedHyperparameters(BaseModel):
    """`auto` gives way to the chosen number once the data is prepared."""

    n_epochs: Literal["auto"] | int | None = Field(description="Null if the spec has `max_steps`, or part of an epoch.")
    batch_size: Literal["auto"] | int
    learning_rate_multiplier: Literal["auto"] | float

    @classmethod
    def of(cls, job: JobRecord) -> Self:
        spec = _training_spec(job)
        training, unit = spec.training, UNIT_RATES[method_of(spec)]
        epochs, rate = job.progress.epochs or training.epochs, training.learning_rate
        is_whole = training.max_steps is None and (epochs == "auto" or epochs % 1 == 0)
        return cls(
            n_epochs=None if not is_whole else epochs if epochs == "auto" else int(epochs),
            batch_size=job.progress.batch_size or training.batch_size,
            learning_rate_multiplier="auto" if rate == "auto" else rounded(min(rate, 1e300) / unit),
        )


_Options = Annotated[dict[str, Any] | None, Field(exclude_if=lambda value: value is None)]


class OpenAIUsedMethod(BaseModel):
    """It has the key that its `type` names, unless its rewards are a native spec's, which have no form here."""

    type: MethodName
    supervised: _Options = None
    dpo: _Options = None
    reinforcement: _Options = None

    @classmethod
    def of(cls, spec: Spec, shared: OpenAIUsedHyperparameters) -> Self:
        used, loss = shared.model_dump(), spec.loss
        if isinstance(loss, PreferenceLoss):
            return cls(type="dpo", dpo={"hyperparameters": used | {"beta": loss.beta}})
        if not isinstance(loss, GrpoLoss):
            return cls(type="supervised", supervised={"hyperparameters": used})
        effort = spec.data.template_options.get("reasoning_effort")
        used |= {
            "compute_multiplier": loss.group_size / UNIT_GROUP,
            "eval_interval": spec.evaluation.every_steps or "auto",
            "eval_samples": spec.evaluation.max_graded if spec.data.has_eval else "auto",
            "reasoning_effort": effort if effort in ("low", "medium", "high") else "default",
        }
        grader = sent_grader(spec)
        return cls(type="reinforcement", reinforcement={"grader": grader, "hyperparameters": used} if grader else None)


class OpenAIJob(BaseModel):
    id: str
    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    organization_id: str = Field(description="The job's project.")
    status: Literal["validating_files", "queued", "running", "succeeded", "failed", "cancelled"]
    error: OpenAIJobError | None
    model: str
    fine_tuned_model: str | None = Field(description="`job:<id>`, which another job can have as its `model`.")
    user_provided_suffix: str | None
    training_file: str
    validation_file: str | None
    result_files: list[str] = []
    method: OpenAIUsedMethod
    loss: str = Field(description="The spec's `loss.type`, of which the method is the nearest of OpenAI's.")
    hyperparameters: OpenAIUsedHyperparameters
    seed: int
    metadata: dict[str, str] | None
    trained_tokens: int | None
    created_at: int
    finished_at: int | None
    estimated_finish: int | None = Field(description="Of the last step, while it trains. The export follows.")

    @classmethod
    def of(cls, job: JobRecord) -> Self:
        spec, hyperparameters = _training_spec(job), OpenAIUsedHyperparameters.of(job)
        return cls(
            id=job.id,
            organization_id=job.project,
            status=_status(job),
            error=OpenAIJobError(**dict(job.error), param=_culprit(job)) if job.error else None,
            model=spec.model_options.name,
            fine_tuned_model=f"job:{job.id}" if job.status is Status.SUCCEEDED else None,
            user_provided_suffix=job.name,
            training_file=_names(spec.data.train_sources),
            validation_file=_names(spec.data.eval_sources) or None,
            method=OpenAIUsedMethod.of(spec, hyperparameters),
            loss=spec.loss.type,
            hyperparameters=hyperparameters,
            seed=spec.training.seed,
            metadata=text_metadata(spec) or None,
            trained_tokens=job.summary.tokens if job.summary else None,
            created_at=int(job.created_at.timestamp()),
            finished_at=int(job.ended_at.timestamp()) if job.ended_at else None,
            estimated_finish=_estimated_finish(job),
        )


def text_metadata(spec: Spec) -> dict[str, str]:
    own = {key: value for key, value in spec.metadata.items() if key != SENT_GRADER or isinstance(value, str)}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in own.items()}


def _status(job: JobRecord) -> str:
    if job.status is Status.PAUSED:  # The SDK knows no such status. The job's newest event tells.
        return Status.QUEUED.value
    return "validating_files" if job.status is Status.QUEUED and not job.prepared else job.status.value


def _estimated_finish(job: JobRecord) -> int | None:
    left = job.progress.seconds_left
    return int(time.time() + left) if left is not None and job.phase in (Phase.TRAINING, Phase.EVALUATING) else None


def _names(sources: list[str | HubDataset]) -> str:
    return ", ".join(source if isinstance(source, str) else source.dataset for source in sources)


def _culprit(job: JobRecord) -> str | None:
    if job.error and job.error.code in _OF_THE_GRADER and sent_grader(_training_spec(job)):
        return GRADER_PARAMETER
    if job.error is None or job.error.code not in _OF_THE_DATA:
        return "model" if job.error and job.error.code in _OF_THE_MODEL else None
    data, message = _training_spec(job).data, job.error.message

    def is_named(key: str, sources: list[str | HubDataset]) -> bool:
        return bool(sources) and (key in message or _names(sources) in message)

    is_validation = is_named("data.eval", data.eval_sources) and not is_named("data.train", data.train_sources)
    return "validation_file" if is_validation else "training_file"
