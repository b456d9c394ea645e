"""Every change that a job can undergo. Each checks its guard, edits the record, and returns the event to record.

They touch nothing else; `JobStore` makes each one atomic.
"""

from datetime import UTC, datetime

from tuneyard.core.errors import ErrorCode, Failure
from tuneyard.core.jobs import EventType, JobRecord, Lease, Status
from tuneyard.core.runs import Advanced, Failed, Finished, Outcome, Phase, Stage, Stopped

Happened = tuple[EventType, str] | None

_MAX_BACKOFF_SECONDS = 300


class ConflictError(Exception):
    """The job is not in a state that allows the change."""


class StaleLeaseError(ConflictError):
    """The lease has passed to someone else. Its holder must stop, and can publish nothing."""


def offer(job: JobRecord, now: float, *, stage: Stage, worker: str, slots: list[int], seconds: float) -> Happened:
    if job.status is not Status.QUEUED or job.lease is not None or job.ticket().stage is not stage:
        raise ConflictError(f"{job.id} is not waiting to {stage}.")
    job.leases_given += 1
    job.lease = Lease(token=job.leases_given, stage=stage, worker=worker, slots=slots, expires_at=now + seconds)
    return EventType.PLACED, f"Offered to {worker}, to {stage}."


def claim(job: JobRecord, now: float, *, token: int, worker: str, seconds: float) -> Happened:
    lease = job.lease
    if lease is None or lease.claimed or (lease.token, lease.worker) != (token, worker):
        raise StaleLeaseError(f"{job.id} is no longer on offer.")
    lease.claimed, lease.expires_at = True, now + seconds
    job.worker = worker
    if lease.stage is Stage.PREPARE:
        job.phase = Phase.PREPARING
        return EventType.PREPARING, f"Preparing the data on {worker}."
    job.status, job.phase = Status.RUNNING, Phase.LOADING
    job.attempt += 1
    job.started_at = job.started_at or datetime.fromtimestamp(now, UTC)
    return EventType.STARTED, f"Attempt {job.attempt} started on {worker}."


def renew(
    job: JobRecord,
    now: float,
    *,
    token: int,
    seconds: float,
    output: str | None = None,
    advanced: Advanced | None = None,
    checkpoint_step: int | None = None,
) -> Happened:
    """Keep the lease, and publish the attempt's folder and news."""
    lease = _held(job, token)
    lease.expires_at = now + seconds
    job.output = output or job.output
    if advanced is not None:
        # A training attempt looks its data up again; to the user that is part of loading, and resets nothing.
        if lease.stage is Stage.TRAIN and advanced.phase is Phase.PREPARING:
            job.phase = Phase.LOADING
        else:
            job.phase, job.progress = advanced.phase, advanced.progress
    if checkpoint_step is None or checkpoint_step <= (job.checkpoint_step or 0):
        return None
    job.checkpoint_step, job.crashes_in_a_row = checkpoint_step, 0
    return EventType.CHECKPOINTED, f"Saved a checkpoint at step {checkpoint_step}."


def release(job: JobRecord, now: float, *, token: int, outcome: Outcome) -> Happened:
    """End a stage, once all its ranks are gone."""
    stage = _held(job, token).stage
    if isinstance(outcome, Finished) and stage is Stage.TRAIN:
        job.summary = outcome.summary
        return _end(job, now, Status.SUCCEEDED, "The model is exported and has passed its reload check.")
    if job.cancel_requested:
        return _end(job, now, Status.CANCELLED, "Cancelled.")
    ended = f"Attempt {job.attempt}" if stage is Stage.TRAIN else "Preparation"
    match outcome:
        case Finished():
            job.prepared, job.crashes_in_a_row = True, 0
            _requeue(job)
            return EventType.PREPARED, "The data is ready."
        case Stopped():
            _requeue(job)
            return EventType.REQUEUED, f"{ended} stopped because its worker is shutting down."
        case Failed(failure=failure):
            job.crashes_in_a_row += 1
            if not failure.code.retryable or job.crashes_in_a_row >= job.spec.max_attempts:
                job.error = failure
                return _end(job, now, Status.FAILED, failure.message)
            _requeue(job)
            job.not_before = now + min(4 ** (job.crashes_in_a_row - 1) - 1, _MAX_BACKOFF_SECONDS)
            return EventType.REQUEUED, f"{ended} ended with {failure.code}: {failure.message}"


def expire(job: JobRecord, now: float) -> Happened:
    lease = job.lease
    if lease is None or lease.expires_at > now:
        raise ConflictError(f"{job.id} has no expired lease.")
    if not lease.claimed:
        _requeue(job)
        return EventType.REQUEUED, f"{lease.worker} did not take up the offer."
    message = f"The worker {lease.worker} stopped answering. Check its machine and its connection to Redis."
    failure = Failure(code=ErrorCode.WORKER_LOST, message=message)
    return release(job, now, token=lease.token, outcome=Failed(failure=failure))


def cancel(job: JobRecord, now: float) -> Happened:
    if job.status.has_ended and job.status is not Status.CANCELLED:
        raise ConflictError(f"{job.id} has already {job.status}.")
    if job.cancel_requested:
        return None
    job.cancel_requested = True
    if job.lease is not None and job.lease.claimed:
        return EventType.CANCEL_REQUESTED, "Asked the worker to stop."
    return _end(job, now, Status.CANCELLED, "Cancelled.")


def _held(job: JobRecord, token: int) -> Lease:
    if job.lease is None or not job.lease.claimed or job.lease.token != token:
        raise StaleLeaseError(f"The lease on {job.id} has been lost.")
    return job.lease


def _requeue(job: JobRecord) -> None:
    job.status, job.phase, job.lease, job.worker = Status.QUEUED, Phase.WAITING, None, None
    job.progress = job.progress.model_copy(update={"phase_fraction": None})


def _end(job: JobRecord, now: float, status: Status, message: str) -> Happened:
    _requeue(job)
    job.status, job.phase, job.ended_at = status, Phase.DONE, datetime.fromtimestamp(now, UTC)
    return EventType(status.value), message
