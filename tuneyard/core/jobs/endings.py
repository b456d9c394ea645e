"""What becomes of a job once all the ranks of a stage are gone."""

from datetime import UTC, datetime

from ..errors import ErrorCode, Failure
from ..runs import MODEL, Failed, Finished, Phase
from ..spec import Stage
from .leases import Lease, StopReason
from .records import EventType, JobChange, JobRecord, Status

_MAX_BACKOFF_SECONDS = 300
_MAX_ASKED_SECONDS = 3600
_MAX_FULL_DISK_SECONDS = 6 * 3600
# Beyond these it is the job that kills or breaks its workers, and it must not go through them all.
_MOST_WORKERS_LOST = 10
_MOST_WORKERS_BROKEN = 3

_MODEL_IS_READY = "The model is exported and has passed its reload check."
_BECAUSE = {
    StopReason.DRAIN: "its worker is drained or shutting down",
    StopReason.PREEMPTION: "a job of higher priority needs its place",
    None: "its ranks were sent SIGTERM",
}
_SERVER_BECAUSE = _BECAUSE | {
    StopReason.PREEMPTION: "another job needs its slot",
    StopReason.TIME_LIMIT: "it has reached its time limit",
}


def conclude(job: JobRecord, now: float, lease: Lease) -> JobChange:
    outcome, (culprit, failed) = lease.members[0].outcome, _cause(lease)
    if job.spec.is_server and not (failed and failed.has_remedy(job.avoid)):
        return _close_server(job, now, lease, failed)
    if isinstance(outcome, Finished) and lease.stage is not Stage.PREPARE:
        job.summary, job.drops_precomputed, job.cancel_reason = outcome.summary, True, None
        result = job.spec.result
        return _end(job, now, Status.SUCCEEDED, _MODEL_IS_READY if result == MODEL else f"The result is in {result}.")
    if job.cancel_requested:
        return cancelled(job, now)
    if isinstance(outcome, Finished):
        job.prepared, job.too_small = True, outcome.too_small
        forget_troubles(job)
    job.outage, job.is_refused = None, failed is not None and failed.is_refused
    is_remedied = failed is not None and _remedy(job, failed)
    if failed is not None and not is_remedied and not failed.failure.code.retryable:
        return fail(job, now, failed.failure)
    if lease.stop is StopReason.TIME_LIMIT:
        message = (
            f"The job has run for its {job.spec.resources.time_limit_minutes:g} minutes. "
            "Resume it to go on from its last checkpoint, with a higher resources.time_limit_minutes if need be."
        )
        return fail(job, now, Failure(code=ErrorCode.TIME_LIMIT_REACHED, message=message))
    if job.pause_requested:
        return paused(job)

    requeue(job)
    ended = "Preparation" if lease.stage is Stage.PREPARE else f"Attempt {job.attempt}"
    if isinstance(outcome, Finished):
        return JobChange(EventType.PREPARED, "The data is ready.")
    # Ranks that are stopping die in many ways, and none of them is the job's fault.
    if failed is None or (lease.stop is not None and not is_remedied):
        reason = lease.stop or StopReason.DRAIN
        return JobChange(EventType.REQUEUED, f"{ended} stopped because {_BECAUSE[lease.stop]}.", reason)
    failure = failed.failure
    if not is_remedied and (last := _count(job, now, failure, culprit)):
        return fail(job, now, last)
    return JobChange(EventType.REQUEUED, f"{ended} ended with {failure.code}: {failure.message}", failure.code)


def _close_server(job: JobRecord, now: float, lease: Lease, failed: Failed | None) -> JobChange:
    """It has nothing to go on from. Its callers are told why it ended, and the next chat starts another."""
    if job.cancel_requested:
        return cancelled(job, now)
    if failed is not None and lease.stop is None:
        return fail(job, now, failed.failure)
    if isinstance(lease.members[0].outcome, Finished):
        return _end(job, now, Status.SUCCEEDED, "It ended, as it had no more chats.")
    return _end(job, now, Status.SUCCEEDED, f"It ended because {_SERVER_BECAUSE[lease.stop]}.", lease.stop)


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

    def vagueness(worker: str) -> tuple[bool, ...]:
        code = failures[worker].failure.code
        is_crash, is_lost = code is ErrorCode.TRAINER_CRASHED, code is ErrorCode.WORKER_LOST
        return not code.is_outage, code.retryable, not is_lost, is_crash, worker != lease.first_to_fail

    worker = min(failures, key=vagueness, default="")
    return worker, failures.get(worker)


def _count(job: JobRecord, now: float, failure: Failure, worker: str) -> Failure | None:
    """Returns what to fail the job with, if this was one too many."""
    if failure.code.is_outage:
        return _count_outage(job, now, failure, worker)
    if failure.code is ErrorCode.WORKER_LOST:  # Its lease was wait enough.
        job.workers_lost += 1
        if job.workers_lost < max(_MOST_WORKERS_LOST, job.spec.max_attempts):
            return None
        message = f"{job.workers_lost} workers in a row were lost with this job, which may be what ends them."
        return Failure(code=failure.code, message=f"{message} {failure.message}")
    job.crashes_in_a_row += 1
    job.suspects.append(worker)
    job.not_before = now + min(4 ** (job.crashes_in_a_row - 1) - 1, _MAX_BACKOFF_SECONDS)
    return failure if job.crashes_in_a_row >= job.spec.max_attempts else None


def _count_outage(job: JobRecord, now: float, failure: Failure, worker: str) -> Failure | None:
    job.outage, asked = failure, failure.retry_after_seconds
    if asked == 0 and failure.code is not ErrorCode.HUB_UNREACHABLE:  # The worker has set itself aside.
        if failure.code is ErrorCode.WORKER_FAULT and worker not in job.workers_broken:
            job.workers_broken.append(worker)
        if len(job.workers_broken) < _MOST_WORKERS_BROKEN:
            return None
        message = f"{_MOST_WORKERS_BROKEN} workers in a row were well until they took this job."
        return Failure(code=failure.code, message=f"{message} {failure.message}")
    job.outages += 1
    job.outage_workers = list(dict.fromkeys([*job.outage_workers, worker]))
    # A disk that has some room shows again that it has too little only after a stretch of training, which is paid for.
    first, most = (30, _MAX_FULL_DISK_SECONDS) if failure.code is ErrorCode.DISK_FULL else (2, _MAX_BACKOFF_SECONDS)
    asked_until = now + min(asked or 0, _MAX_ASKED_SECONDS)
    job.not_before = max(now + min(first * 2 ** min(job.outages - 1, 16), most), asked_until)
    if failure.is_rate_limit:
        job.rate_limited_until = asked_until
    return None


def forget_troubles(job: JobRecord) -> None:
    """The job has got further, or its user has taken it up again."""
    job.crashes_in_a_row = job.workers_lost = job.outages = 0
    job.suspects, job.outage_workers, job.workers_broken, job.outage = [], [], [], None
    job.is_refused = False


def requeue(job: JobRecord) -> None:
    job.status, job.phase, job.lease, job.worker, job.workers = Status.QUEUED, Phase.WAITING, None, None, []
    job.progress = job.progress.model_copy(update={"phase_fraction": None})


def paused(job: JobRecord) -> JobChange:
    requeue(job)
    job.status = Status.PAUSED
    where = "" if job.checkpoint_step is None else f", with a checkpoint at step {job.checkpoint_step}"
    return JobChange(EventType.PAUSED, f"Paused{where}.", StopReason.PAUSE)


def cancelled(job: JobRecord, now: float) -> JobChange:
    message = job.cancel_reason.message if job.cancel_reason else "Cancelled."
    return _end(job, now, Status.CANCELLED, message, StopReason.CANCEL)


def fail(job: JobRecord, now: float, failure: Failure) -> JobChange:
    job.error = failure
    return _end(job, now, Status.FAILED, failure.message, failure.code)


def _end(job: JobRecord, now: float, status: Status, message: str, reason: str | None = None) -> JobChange:
    requeue(job)
    job.status, job.phase, job.ended_at = status, Phase.DONE, datetime.fromtimestamp(now, UTC)
    job.pause_requested = False
    return JobChange(EventType(status.value), message, reason)
