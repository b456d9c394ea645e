"""The service's answers. Whatever a later release may add values to is open here, so that an old client reads it."""

# mypy: disable-error-code="assignment"

from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tuneyard.core import runs
from tuneyard.core.jobs import records, sweeps, workers

from ._errors import ClientError

Result = TypeVar("Result", bound=BaseModel)


class Reason(BaseModel):
    code: str
    message: str


class Summary(runs.Summary):
    warnings: list[Reason] = Field(default=[])


class Job(records.JobView):
    phase: str
    error: Reason | None = None
    warnings: list[Reason] = Field(default=[])
    waiting: Reason | None = None
    cancel_reason: Reason | None = None
    reduced_resources: dict[str, Any] | None = None
    summary: Summary | None = None
    spec: dict[str, Any]


class AttemptStart(records.AttemptStart):
    resources: dict[str, Any]


class Event(records.JobEvent):
    type: str
    start: AttemptStart | None = None


class Worker(workers.WorkerView):
    set_aside: Reason | None = None
    drain: str | None = None


class SweepSummary(sweeps.SweepSummary):
    stop_early: dict[str, Any] | None


class Sweep(SweepSummary, sweeps.SweepView):
    stop_early: dict[str, Any] | None


class Answer(BaseModel):
    text: str
    is_cut_off: bool = Field(description="By `max_tokens`, or by the end of the model's context.")
    prompt_tokens: int
    completion_tokens: int


def parse(kind: type[Result], document: object) -> Result:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        field = ".".join(map(str, (kind.__name__, *error.errors()[0]["loc"])))
        raise ClientError(f"The answer has no usable {field}. Check TUNEYARD_URL, or upgrade this client.") from error
