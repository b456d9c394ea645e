"""Jobs, files and workers, as the API shows them and as the store keeps them."""

import re
import secrets
from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, Field

from tuneyard.core.errors import Failure
from tuneyard.core.hardware import Gpu
from tuneyard.core.runs import Phase, Progress, Stage, Summary
from tuneyard.core.spec import Spec


def new_id(kind: Literal["job", "file"]) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


def is_id(kind: Literal["job", "file"], text: str) -> bool:
    """Only text that passes this goes into a key or a path."""
    return re.fullmatch(f"{kind}-[0-9a-f]{{16}}", text) is not None


def parse_job_reference(name: str) -> tuple[str, str | None] | None:
    """The id and the step in `job:<id>[@<step>]`, or None for any other model name."""
    if not name.startswith("job:"):
        return None
    job_id, has_step, step = name.removeprefix("job:").partition("@")
    return job_id, step if has_step else None


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def has_ended(self) -> bool:
        return self in (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)


class Job(BaseModel):
    id: str
    name: str | None
    status: Status = Status.QUEUED
    phase: Phase = Phase.WAITING
    attempt: int = Field(default=0, description="Counts from 1; 0 until training first starts.")
    progress: Progress = Progress()
    error: Failure | None = None
    cancel_requested: bool = False
    worker: str | None = Field(default=None, description="The worker that has the job now.")
    checkpoint_step: int | None = Field(default=None, description="The step of the newest checkpoint.")
    summary: Summary | None = None
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    spec: Spec


class EventType(StrEnum):
    SUBMITTED = "submitted"
    PLACED = "placed"
    PREPARING = "preparing"
    PREPARED = "prepared"
    STARTED = "started"
    CHECKPOINTED = "checkpointed"
    REQUEUED = "requeued"
    CANCEL_REQUESTED = "cancel_requested"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class JobEvent(BaseModel):
    """A change in a job's life, with the job's state just after it."""

    type: EventType
    message: str
    time: datetime
    status: Status
    attempt: int


class Lease(BaseModel):
    """A worker's right to run a stage. Until it is claimed, it is an offer that holds the slots."""

    token: int
    stage: Stage
    worker: str
    slots: list[int]
    claimed: bool = False
    expires_at: float


class Ticket(BaseModel):
    """All that placement needs to know of an unfinished job."""

    job_id: str
    sequence: int
    priority: int
    stage: Stage
    slots: int
    not_before: float
    after: str | None
    lease: Lease | None


class JobRecord(Job):
    format_version: Literal[1] = 1
    sequence: int
    prepared: bool = False
    lease: Lease | None = None
    leases_given: int = 0
    crashes_in_a_row: int = 0
    not_before: float = 0
    # The attempt's folder that stands for the job. Only the holder of the lease can move it.
    output: str | None = None

    def public(self) -> Job:
        return Job.model_construct(**{name: getattr(self, name) for name in Job.model_fields})

    def ticket(self) -> Ticket:
        parent = parse_job_reference(self.spec.model_options.name)
        return Ticket(
            job_id=self.id,
            sequence=self.sequence,
            priority=self.spec.priority,
            stage=Stage.TRAIN if self.prepared else Stage.PREPARE,
            slots=self.spec.resources.gpus_per_node if self.prepared else 0,
            not_before=self.not_before,
            after=parent[0] if parent else None,
            lease=self.lease,
        )


class StoredFile(BaseModel):
    id: str
    filename: str
    bytes: int
    sha256: str
    created_at: datetime


class Artifact(BaseModel):
    path: str
    bytes: int


class WorkerRecord(BaseModel):
    name: str
    host: str
    pid: int
    version: str
    gpus: list[Gpu]
    slots: int = Field(description="One per GPU, or the CPU slots of a machine without any. A rank takes one.")
    seen_at: datetime
