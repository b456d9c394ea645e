"""`client.fine_tuning.jobs.list_events`: a job's events and its metrics, in one list by time."""

import heapq
import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, BinaryIO, Literal

from fastapi import APIRouter
from pydantic import BaseModel

from tuneyard.core import runs
from tuneyard.core.jobs.records import EventType, JobEvent, JobRecord

from ..backend.context import Backend, UsesBackend
from ..http import reading
from ..http.errors import documented
from ..routes.outputs import open_or_empty
from .job_view import UsesTrainingJob
from .metrics import OpenAIMetrics
from .paging import After, Limit, OpenAIList, unknown_after

router = APIRouter()

Kind = Literal["message", "metrics"]
Level = Literal["info", "warn", "error"]

_ID = re.compile(r"ftevent-[0-9]{17}-(message|metrics)")
_LEVELS: dict[EventType, Level] = {EventType.FAILED: "error", EventType.REQUEUED: "warn", EventType.WARNED: "warn"}


class OpenAIEvent(BaseModel):
    id: str
    object: Literal["fine_tuning.job.event"] = "fine_tuning.job.event"
    type: Kind
    level: Level = "info"
    message: str
    data: dict[str, Any]
    created_at: int


@router.get("/fine_tuning/jobs/{job_id}/events", responses=documented(404))
def openai_list_events(
    job: UsesTrainingJob, backend: UsesBackend, after: After = None, limit: Limit = 20
) -> OpenAIList[OpenAIEvent]:
    """Newest first."""
    if after is not None and not _ID.fullmatch(after):
        raise unknown_after("an event")
    with open_or_empty(backend, job, runs.METRICS) as file:
        both = _messages(job, after, backend), _measurements(job, after, file)
        return OpenAIList[OpenAIEvent].of(heapq.merge(*both, key=attrgetter("id"), reverse=True), limit)


def _event_id(time: float, kind: Kind) -> str:
    """Ids sort by time, so any of them marks a place among the events and among the metrics."""
    return f"ftevent-{round(time * 1e6):017d}-{kind}"


def _messages(job: JobRecord, after: str | None, backend: Backend) -> Iterator[OpenAIEvent]:
    for _, event in reversed(backend.store.events(job.id)):
        event_id = _event_id(event.time.timestamp(), "message")
        if after is None or event_id < after:
            yield _message(event_id, event)


def _message(event_id: str, event: JobEvent) -> OpenAIEvent:
    return OpenAIEvent(
        id=event_id,
        type="message",
        level=_LEVELS.get(event.type, "info"),
        message=event.message,
        data=event.model_dump(mode="json", include={"type", "status", "reason", "attempt"}),
        created_at=int(event.time.timestamp()),
    )


def _measurements(job: JobRecord, after: str | None, file: BinaryIO) -> Iterator[OpenAIEvent]:
    total = job.progress.total_steps
    for row in reading.metrics_before(
        file, lambda row: after is not None and _event_id(row["time"], "metrics") >= after
    ):
        metrics = OpenAIMetrics.of(row, job.spec)
        yield OpenAIEvent(
            id=_event_id(row["time"], "metrics"),
            type="metrics",
            message=f"Step {row['step']}/{total}: {metrics.describe()}",
            data=metrics.model_dump() | {"total_steps": total},
            created_at=int(row["time"]),
        )
