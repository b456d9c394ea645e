"""Sweeps, as the API shows them and as the store keeps them."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue

from ..runs import Progress
from ..spec.types import Section
from .records import CancelCode, JobView, Status

MOST_MEMBERS = 100


class StopEarly(Section):
    """The median rule: a member stops once most others did better at the same fraction of their steps."""

    after: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The fraction of its steps that every member may take."""
    min_peers: Annotated[int, Field(ge=1, lt=MOST_MEMBERS)] = 2
    """How many other members must have got as far."""


class Member(BaseModel):
    id: str = Field(description="Its job's.")
    values: dict[str, JsonValue] = Field(description="By the varied key.")


class SweepBase(BaseModel):
    id: str
    name: str | None
    project: str
    varied: list[str] = Field(description="The keys of `vary`.")
    stop_early: StopEarly | None
    created_at: datetime


class SweepRecord(SweepBase):
    """It never changes. All else about a sweep follows from its members."""

    format_version: Literal[1] = 1
    sequence: int
    members: list[Member]
    idempotency_hash: str | None
    request_hash: str

    @property
    def job_ids(self) -> list[str]:
        return [member.id for member in self.members]


class SweepSummary(SweepBase):
    status: Status
    counts: dict[str, int] = Field(description="Of its members by status, which may also be `deleted`.")

    @classmethod
    def of(cls, sweep: SweepRecord, jobs: Iterable[JobView]) -> "SweepSummary":
        kept = list(jobs)
        counts = Counter[str](job.status.value for job in kept) + Counter(deleted=len(sweep.members) - len(kept))
        shared = {name: getattr(sweep, name) for name in SweepBase.model_fields}
        return cls(**shared, status=_status(kept), counts=counts)


def _status(jobs: list[JobView]) -> Status:
    found = {job.status for job in jobs}
    if Status.RUNNING in found or Status.QUEUED in found:
        return Status.RUNNING if any(job.attempt for job in jobs) else Status.QUEUED
    if Status.PAUSED in found:
        return Status.PAUSED
    if any(job.cancel_reason and job.cancel_reason.code is CancelCode.SWEEP_CANCELLED for job in jobs):
        return Status.CANCELLED
    return next((each for each in (Status.SUCCEEDED, Status.FAILED) if each in found), Status.CANCELLED)


class MemberView(Member):
    name: str | None = None
    status: Status | Literal["deleted"] = "deleted"
    progress: Progress = Progress()
    message: str | None = Field(default=None, description="Why it failed, or why the sweep stopped it.")


class Metric(BaseModel):
    name: str = Field(description="A grader's, or a loss such as `eval_loss`.")
    is_score: bool = Field(description="Whether higher is better: a score, or `eval_preference_accuracy`.")


class Ranked(Member):
    """A member that has succeeded, with the figure of its exported model. An interval is at 95% confidence."""

    rank: int
    value: float
    count: int | None = Field(description="For a score or an accuracy, the examples in that mean.")
    interval: tuple[float, float] | None
    gap_interval: tuple[float, float] | None = Field(default=None, description="Of how far it is behind the best.")
    is_paired: bool = Field(default=False, description="Whether that was taken example by example.")
    within_noise: bool | None = Field(default=None, description="Whether that interval holds 0.")


class Ranking(BaseModel):
    metric: Metric | None = None
    ranking: list[Ranked] = Field(default=[], description="Best first. Empty if the members cannot be compared.")
    best: str | None = Field(default=None, description="A job's id. It can change until the sweep has ended.")
    within_noise: bool | None = Field(default=None, description="Whether the lead may be chance. Null if unknown.")
    verdict: str = Field(description="All this in words.")


class SweepView(Ranking, SweepSummary):
    jobs: list[MemberView]
