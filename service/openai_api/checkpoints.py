"""`client.fine_tuning.jobs.checkpoints`."""

import re
from typing import Any, BinaryIO, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from tuneyard.core import runs
from tuneyard.core.jobs.records import JobRecord

from ..backend.context import UsesBackend
from ..http import reading
from ..http.errors import documented
from ..routes.outputs import open_or_empty
from .job_view import UsesTrainingJob
from .metrics import OpenAIMetrics
from .paging import After, Limit, OpenAIList, unknown_after

router = APIRouter()


class OpenAICheckpoint(BaseModel):
    id: str
    object: Literal["fine_tuning.job.checkpoint"] = "fine_tuning.job.checkpoint"
    fine_tuning_job_id: str
    fine_tuned_model_checkpoint: str = Field(
        description="`job:<id>@<step>`, which another job can have as its `model`."
    )
    step_number: int
    metrics: OpenAIMetrics
    created_at: int


@router.get("/fine_tuning/jobs/{job_id}/checkpoints", responses=documented(404))
def openai_list_checkpoints(
    job: UsesTrainingJob, backend: UsesBackend, after: After = None, limit: Limit = 10
) -> OpenAIList[OpenAICheckpoint]:
    """Those that are kept, newest first."""
    steps = backend.storage.outputs.checkpoint_steps(job)[::-1]
    if after is not None:
        if (last := re.fullmatch(f"ftckpt-{job.id}-([0-9]{{1,10}})", after)) is None:
            raise unknown_after("one of this job's checkpoints")
        steps = [step for step in steps if step < int(last[1])]
    with open_or_empty(backend, job, runs.METRICS) as file:
        return OpenAIList[OpenAICheckpoint].of((_checkpoint(job, step, file) for step in steps), limit)


def _checkpoint(job: JobRecord, step: int, metrics: BinaryIO) -> OpenAICheckpoint:
    merged: dict[str, Any] = {"step": step, "time": job.created_at.timestamp()}
    for row in reading.metrics_from(metrics, step):
        if row["step"] > step:
            break
        merged |= row
    return OpenAICheckpoint(
        id=f"ftckpt-{job.id}-{step}",
        fine_tuning_job_id=job.id,
        fine_tuned_model_checkpoint=f"job:{job.id}@{step}",
        step_number=step,
        metrics=OpenAIMetrics.of(merged, job.spec),
        created_at=int(merged["time"]),
    )
