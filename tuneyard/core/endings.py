"""What becomes of a job once all the ranks of a stage are gone."""

from datetime import UTC, datetime

from tuneyard.core.errors import ErrorCode, Failure
from tuneyard.core.jobs import EventType, Happened, JobRecord, Status
from tuneyard.core.leases import Lease, StopReason
from tuneyard.core.runs import Failed, Finished, Phase, Stage

_MAX_BACKOFF_SECONDS = 300

_BECAUSE = {
    StopReason.DRAIN: "its worker is drained or shutting down",
    StopReason.PREEMPTION: "a job of higher priority needs its place",
    None: "its ranks were sent SIGTERM",
}


def conclude(job: JobRecord, now: float, lease: Lease) -> Happened:
    outcome, (culprit, failed) = lease.members[0].outcome, _cause(lease)
    if isinstance(outcome, Finished) and lease.stage is not Stage.PREPARE:
        job.summary = outcome.summary
        return _end(job, now, Status.SUCCEEDED, "The model is exported and has passed its reload check.")
    if job.cancel_requested:
        return cancelled(job, now)
    if isinstance(outcome, Finished):
        job.prepared, job.crashes_in_a_row, job.suspects, job.too_small = True, 0, [], outcome.too_small
    is_remedied = failed is not None and _remedy(job, failed)
    if failed is not None and not is_remedied and not failed.failure.code.retryable:
        return _fail(job, now, failed.failure)
    if lease.stop is StopReason.TIME_LIMIT:
        message = (
            f"The job has run for its {job.spec.resources.time_limit_minutes:g} minutes. "
            "Resume it to go on from its last checkpoint, with a higher resources.time_limit_minutes if need be."
        )
        return _fail(job, now, Failure(code=ErrorCode.TIME_LIMIT_REACHED, message=message))
    if job.pause_requested:
        return paused(job)

    requeue(job)
    ended = "Preparation" if lease.stage is Stage.PREPARE else f"Attempt {job.attempt}"
    if isinstance(outcome, Finished):
        return Happened(EventType.PREPARED, "The data is ready.")
    # Ranks that are stopping die in many ways, and none of them is the job's fault.
    if failed is None or (lease.stop is not None and not is_remedied):
        reason = lease.stop or StopReason.DRAIN
        return Happened(EventType.REQUEUED, f"{ended} stopped because {_BECAUSE[lease.stop]}.", reason)
    failure = failed.failure
    if not is_remedied:
        _count_crash(job, now, failure.code, culprit)
        if job.crashes_in_a_row >= job.spec.max_attempts:
            return _fail(job, now, failure)
    return Happened(EventType.REQUEUED, f"{ended} ended with {failure.code}: {failure.message}", failure.code)


def _remedy(job: JobRecord, failed: Failed) -> bool:
    """Change how the next attempt runs, if the failure names a way that is yet untried."""
    if not failed.has_remedy(job.avoid):
        return False
    job.reduced_resources = failed.smaller or job.reduced_resources
    if failed.avoid is not None:
        job.avoid.append(failed.avoid)
    if failed.too_small is not None:
        job.too_small, job.reduced_resources = [*job.too_small, failed.too_small], None
    return True


def _cause(lease: Lease) -> tuple[str, Failed | None]:
    """The failure that explains the others, and its worker. A node that loses its peer reports a mere crash."""
    failures = {member.worker: member.outcome for member in lease.members if isinstance(member.outcome, Failed)}

    def vagueness(worker: str) -> tuple[bool, bool, bool]:
        code = failures[worker].failure.code
        return code is ErrorCode.TRAINER_CRASHED, code.retryable, worker != lease.first_to_fail

    worker = min(failures, key=vagueness, default="")
    return worker, failures.get(worker)


def _count_crash(job: JobRecord, now: float, code: ErrorCode, worker: str) -> None:
    job.crashes_in_a_row += 1
    # A lost worker says nothing about the job: its lease was wait enough, and it lengthens no later wait.
    if code is not ErrorCode.WORKER_LOST:
        job.suspects.append(worker)
        own_crashes = min(len(job.suspects), job.crashes_in_a_row)
        job.not_before = now + min(4 ** (own_crashes - 1) - 1, _MAX_BACKOFF_SECONDS)


def requeue(job: JobRecord) -> None:
    job.status, job.phase, job.lease, job.worker, job.workers = Status.QUEUED, Phase.WAITING, None, None, []
    job.progress = job.progress.model_copy(update={"phase_fraction": None})


def paused(job: JobRecord) -> Happened:
    requeue(job)
    job.status = Status.PAUSED
    where = "" if job.checkpoint_step is None else f", with a checkpoint at step {job.checkpoint_step}"
    return Happened(EventType.PAUSED, f"Paused{where}.", StopReason.PAUSE)


def cancelled(job: JobRecord, now: float) -> Happened:
    return _end(job, now, Status.CANCELLED, "Cancelled.", StopReason.CANCEL)


def _fail(job: JobRecord, now: float, failure: Failure) -> Happened:
    job.error = failure
    return _end(job, now, Status.FAILED, failure.message, failure.code)


def _end(job: JobRecord, now: float, status: Status, message: str, reason: str | None = None) -> Happened:
    requeue(job)
    job.status, job.phase, job.ended_at = status, Phase.DONE, datetime.fromtimestamp(now, UTC)
    job.pause_requested = False
    return Happened(EventType(status.value), message, reason)
