"""Jobs and files, as the API shows them and as the store keeps them."""

import re
import secrets
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, model_validator

from ..errors import Failure
from ..hardware import Machine
from ..runs import FastPath, JobWarning, Phase, Progress, Summary
from ..spec import AnySpec, HubDataset, Resources
from ..spec.s3_urls import SCHEME
from .leases import SERVER_PRIORITY, Lease, StopReason, Ticket
from .migrations import from_format_1
from .projects import DEFAULT_PROJECT

# For this long, a server that is never idle keeps its slot from other servers.
_SERVER_TURN_SECONDS = 300


def new_id(kind: Literal["job", "file", "key", "sweep"]) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


def is_id(kind: Literal["job", "file", "sweep"], text: str) -> bool:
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


class WaitingCode(StrEnum):
    """Why a job is still queued."""

    PARENT_JOB = "parent_job"
    BACK_OFF = "back_off"
    OUTAGE = "outage"
    NO_WORKER = "no_worker"
    TOO_LARGE = "too_large"
    QUOTA = "quota"
    BUSY = "busy"
    PREEMPTING = "preempting"


class Waiting(BaseModel):
    code: WaitingCode
    message: str


class CancelCode(StrEnum):
    """Why a sweep cancelled one of its members."""

    SWEEP_CANCELLED = "sweep_cancelled"
    STOPPED_EARLY = "stopped_early"


class CancelReason(BaseModel):
    code: CancelCode
    message: str


class JobView(BaseModel):
    id: str
    name: str | None
    tags: list[str] = []
    notes: str = ""
    project: str = DEFAULT_PROJECT
    sweep: str | None = Field(default=None, description="The id of the sweep that made it.")
    rerun_of: str | None = Field(default=None, description="The id of the job that it repeats.")
    submitted_aliases: dict[str, str] = Field(
        default={}, description="By the spec's key, the alias that was submitted where it now has `job:<id>`."
    )
    status: Status = Status.QUEUED
    phase: Phase = Phase.WAITING
    attempt: int = Field(default=0, description="Counts from 1; 0 until the first attempt starts.")
    progress: Progress = Progress()
    error: Failure | None = None
    warnings: list[JobWarning] = Field(default=[], description="What it went on in spite of, over all its attempts.")
    waiting: Waiting | None = Field(default=None, description="Why a queued job has no worker.")
    cancel_requested: bool = False
    cancel_reason: CancelReason | None = Field(default=None, description="If its sweep cancelled it.")
    pause_requested: bool = False
    worker: str | None = Field(default=None, description="The worker that has the job now; of several, node 0.")
    workers: list[str] = Field(default=[], description="The worker of each node.")
    running_seconds: float = Field(default=0, description="What counts toward `resources.time_limit_minutes`.")
    earlier_running_seconds: float = Field(default=0, description="Run before it last ended and was resumed.")
    gpu_seconds: float = Field(default=0, description="Slots held times seconds, over all its attempts.")
    reduced_resources: Resources | None = Field(default=None, description="In use since it ran out of memory.")
    checkpoint_step: int | None = Field(default=None, description="The step of the newest checkpoint.")
    summary: Summary | None = None
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    spec: AnySpec


class EventType(StrEnum):
    SUBMITTED = "submitted"
    PLACED = "placed"
    PREPARING = "preparing"
    PREPARED = "prepared"
    STARTED = "started"
    CHECKPOINTED = "checkpointed"
    WARNED = "warned"
    REQUEUED = "requeued"
    RESTORED = "restored"
    EDITED = "edited"
    CHECKPOINTS_EXPIRED = "checkpoints_expired"
    STOP_REQUESTED = "stop_requested"
    PAUSE_REQUESTED = "pause_requested"
    PAUSED = "paused"
    RESUMED = "resumed"
    CANCEL_REQUESTED = "cancel_requested"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class AttemptStart(BaseModel):
    step: int = Field(description="That of the newest checkpoint, or 0.")
    resources: Resources


class JobEvent(BaseModel):
    """A change in a job's life, with the job's state just after it."""

    type: EventType
    message: str
    reason: str | None = Field(default=None, description="An error's or a warning's code, or a reason to stop.")
    time: datetime
    status: Status
    attempt: int
    start: AttemptStart | None = Field(default=None, description="On a `started` event, what the attempt began with.")


class JobChange(NamedTuple):
    """A transition's part of its event."""

    type: EventType
    message: str
    reason: str | None = None
    start: AttemptStart | None = None


class JobRecord(JobView):
    format_version: Literal[2] = 2
    sequence: int
    # Counts the changes that are saved to storage, so that the newer of two copies can be told.
    revision: int = 1
    events_recorded: int = 0
    idempotency_hash: str | None = None
    prepared: bool = False
    lease: Lease | None = None
    leases_given: int = 0
    crashes_in_a_row: int = 0
    # The worker of each crash since the job last got further.
    suspects: list[str] = []
    # Since it last got further. The cluster's faults count toward no `max_attempts`.
    workers_lost: int = 0
    workers_broken: list[str] = []
    outages: int = 0
    # The last of those outages, and the workers that met them.
    outage: Failure | None = None
    outage_workers: list[str] = []
    rate_limited_until: float = 0
    # By the last worker, for a reason that may be that machine's alone.
    is_refused: bool = False
    # How far each phase of the precomputation has ever got.
    furthest: dict[Phase, float] = {}
    # The machines on which no plan fits its resources, and the fast paths that have failed.
    too_small: list[Machine] = []
    avoid: list[FastPath] = []
    not_before: float = 0
    requeued_at: float | None = None
    # The attempt's folder that stands for the job. Only the holder of the lease can move it.
    output: str | None = None
    # Set at its success. The API then deletes that folder.
    drops_precomputed: bool = False
    # Its user has resumed it since its sweep stopped it early.
    is_spared: bool = False

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, record: Any) -> Any:
        return from_format_1(record)

    def public(self, waiting: Waiting | None = None) -> JobView:
        shown = {name: getattr(self, name) for name in JobView.model_fields}
        shown["waiting"] = waiting if self.is_waiting else None
        return JobView.model_construct(**shown)

    @property
    def is_waiting(self) -> bool:
        return self.status is Status.QUEUED and self.lease is None

    @property
    def can_succeed(self) -> bool:
        """Or has, without a user's resuming it."""
        return self.status is Status.SUCCEEDED or not (self.status.has_ended or self.cancel_requested)

    @property
    def queued_at(self) -> float:
        """When it last joined the queue."""
        return self.requeued_at or self.created_at.timestamp()

    @property
    def stop_reason(self) -> StopReason | None:
        return self.lease.stop if self.lease else None

    @property
    def spec_to_run(self) -> AnySpec:
        return self.spec.model_copy(update={"resources": self.reduced_resources or self.spec.resources})

    @property
    def parents(self) -> list[tuple[str, str | None]]:
        """The id and the step of each job that this one takes a model or a chat template from."""
        return [parent for name in self.spec.model_names if (parent := parse_job_reference(name))]

    @property
    def jobs_by_alias(self) -> dict[str, str]:
        """What its aliases pointed at when it was submitted."""
        parents = {key: parse_job_reference(name) for key, name in self.spec.model_references.items()}
        return {alias: parent[0] for key, alias in self.submitted_aliases.items() if (parent := parents.get(key))}

    @property
    def has_had_turn(self) -> bool:
        """Of a server. It is in the phase `waiting` while it has no chat."""
        is_overdue = self.phase is Phase.GENERATING and self.running_seconds >= _SERVER_TURN_SECONDS
        return self.status is Status.RUNNING and (self.phase is Phase.WAITING or is_overdue)

    @property
    def uses_hub(self) -> bool:
        sources = (source for named in self.spec.data_sources.values() for source in named)
        models = (options.name for options in self.spec.models.values())
        return any(isinstance(each, HubDataset) for each in sources) or not all(
            name.startswith(("/", "job:", SCHEME)) for name in models
        )

    def ticket(self) -> Ticket:
        resources, is_server = self.spec.resources, self.spec.is_server
        stage = self.spec.first_attempt_stage if self.prepared else self.spec.stages[0]
        return Ticket(
            job_id=self.id,
            sequence=self.sequence,
            priority=SERVER_PRIORITY if is_server else self.spec.priority,
            stage=stage,
            pool=resources.pool,
            nodes=resources.nodes if stage.holds_slots else 1,
            slots=resources.gpus_per_node if stage.holds_slots else 0,
            paused=self.status is Status.PAUSED,
            not_before=self.not_before,
            parents=() if is_server else tuple(job_id for job_id, _ in self.parents),
            suspects=(*self.suspects, *(name for name in self.outage_workers if name not in self.suspects)),
            lease=self.lease,
            project=self.project,
            queued_at=self.queued_at,
            device=resources.device,
            too_small=tuple(self.too_small),
            outage=self.outage,
            has_trained=self.attempt > 0,
            uses_hub=self.uses_hub,
            rate_limited_until=self.rate_limited_until,
            is_refused=self.is_refused,
            sweep=self.sweep,
            is_server=is_server,
            has_had_turn=is_server and self.has_had_turn,
            tool=self.spec.tool,
        )


class StoredFile(BaseModel):
    id: str
    project: str = DEFAULT_PROJECT
    filename: str
    bytes: int
    sha256: str
    created_at: datetime


class Artifact(BaseModel):
    path: str
    bytes: int
