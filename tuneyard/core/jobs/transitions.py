"""Every change that a job can undergo. Each checks its guard, edits the record, and returns the event to record.

They touch nothing else; `JobStore` makes each one atomic.
"""

from collections.abc import Mapping
from datetime import UTC, datetime

from ..errors import ErrorCode, Failure
from ..runs import Advanced, Failed, JobWarning, Outcome, Phase, Rendezvous
from ..spec import Resources, Stage
from . import endings
from .leases import Lease, Member, StopReason, Ticket
from .records import AttemptStart, CancelCode, CancelReason, EventType, JobChange, JobRecord, Status


class JobStateError(Exception):
    """The job is not in a state that allows the change."""


class StaleLeaseError(JobStateError):
    """The lease has passed to someone else. Its holder must stop, and can publish nothing."""


def offer(job: JobRecord, now: float, *, ticket: Ticket, slots: Mapping[str, list[int]], seconds: float) -> JobChange:
    """`slots` has a worker per node. They were chosen for `ticket`, which must still be the job's."""
    if job.status is not Status.QUEUED or job.lease is not None or job.ticket() != ticket:
        raise JobStateError(f"{job.id} is not waiting to {ticket.stage}.")
    job.leases_given += 1
    members = [Member(worker=worker, slots=own, expires_at=now + seconds) for worker, own in slots.items()]
    job.lease = Lease(token=job.leases_given, stage=ticket.stage, members=members)
    work = ticket.stage if ticket.stage is Stage.PREPARE else job.spec.kind
    return JobChange(EventType.PLACED, f"Offered to {', '.join(slots)}, to {work}.")


def claim(job: JobRecord, now: float, *, token: int, worker: str, claim: str, seconds: float) -> JobChange | None:
    """The stage starts with its last claim. Only the same `claim` can be repeated, as after a lost answer."""
    lease, member = _part(job, token, worker)
    if member.claim not in (None, claim):
        raise StaleLeaseError(f"{job.id} is no longer on offer.")
    had_started = lease.has_started
    member.claim, member.expires_at = claim, now + seconds
    if had_started or not lease.has_started:
        return None
    job.workers, lease.clocked_at = lease.workers, now
    job.worker = job.workers[0]
    if lease.stage is Stage.PREPARE:
        job.phase = Phase.PREPARING
        return JobChange(EventType.PREPARING, f"Preparing the data on {worker}.")
    job.status, job.phase = Status.RUNNING, Phase.LOADING
    job.attempt += 1
    job.started_at = job.started_at or datetime.fromtimestamp(now, UTC)
    start = AttemptStart(step=job.checkpoint_step or 0, resources=job.spec_to_run.resources)
    return JobChange(EventType.STARTED, f"Attempt {job.attempt} started on {', '.join(job.workers)}.", start=start)


def decline(job: JobRecord, now: float, *, token: int, worker: str, why: str) -> JobChange:
    """Instead of a claim."""
    _, member = _part(job, token, worker)
    if member.claim is not None:
        raise StaleLeaseError(f"{job.id} is no longer on offer.")
    return _withdraw(job, f"{worker} cannot take it. {why}")


def renew(
    job: JobRecord,
    now: float,
    *,
    token: int,
    worker: str,
    seconds: float,
    has_advanced: bool = False,
    is_draining: bool = False,
) -> JobChange | None:
    """Keep a part in the lease."""
    lease, member = _held(job, token, worker)
    member.expires_at = now + seconds
    lease.advances += has_advanced
    if not lease.has_started:
        return None
    if lease.stage is not Stage.PREPARE:
        _clock(job, lease, now)
        limit = job.spec.resources.time_limit_minutes
        if limit is not None and job.running_seconds >= 60 * limit and lease.stop is not StopReason.TIME_LIMIT:
            return _ask_to_stop(job, lease, StopReason.TIME_LIMIT, "The time limit is reached.")
    if is_draining and lease.stop is None:
        return _ask_to_stop(job, lease, StopReason.DRAIN, f"The worker {worker} is shutting down.")
    return None


def publish(
    job: JobRecord,
    now: float,
    *,
    token: int,
    worker: str,
    output: str | None = None,
    rendezvous: Rendezvous | None = None,
    advanced: Advanced | None = None,
    checkpoint_step: int | None = None,
) -> JobChange | None:
    """The leader's news: the attempt's folder, where its ranks meet, and how far they are."""
    lease = _led(job, token, worker)
    job.output, lease.rendezvous = output or job.output, rendezvous or lease.rendezvous
    if advanced is not None:
        # A training attempt looks its data up again; to the user that is part of loading, and resets nothing.
        if lease.stage is Stage.RUN and advanced.phase is Phase.PREPARING:
            job.phase = Phase.LOADING
        elif lease.stage is not Stage.RUN and job.attempt and job.spec.takes_slots:
            # The steps and the loss stay as training left them.
            job.progress = job.progress.model_copy(update={"phase_fraction": advanced.progress.phase_fraction})
        elif advanced.phase is Phase.LOADING and job.checkpoint_step and not advanced.progress.step:
            job.phase = Phase.LOADING  # The ranks have yet to read the checkpoint.
        else:
            job.phase, job.progress = advanced.phase, advanced.progress
        _note_precomputation(job, advanced)
    if checkpoint_step is None or checkpoint_step == job.checkpoint_step:
        return None
    # After a fall back from a damaged checkpoint, the newest one can be older than the one before.
    if checkpoint_step > (job.checkpoint_step or 0):
        endings.forget_troubles(job)
    job.checkpoint_step = checkpoint_step
    return JobChange(EventType.CHECKPOINTED, f"Saved a checkpoint at step {checkpoint_step}.")


def warn(job: JobRecord, now: float, *, token: int, worker: str, warning: JobWarning) -> JobChange | None:
    """From any node."""
    _held(job, token, worker)
    if not warning.is_news(job.warnings):
        return None
    job.warnings.append(warning)
    return JobChange(EventType.WARNED, warning.message, warning.code)


def begin_export(job: JobRecord, now: float, *, token: int, worker: str) -> None:
    """The leader's ranks have finished, so it gives up its slots."""
    lease = _led(job, token, worker)
    _clock(job, lease, now)
    lease.stage, lease.members[0].slots, job.phase = Stage.EXPORT, [], Phase.EXPORTING
    if lease.stop is StopReason.PREEMPTION:  # The slots were all that it was after.
        lease.stop = StopReason.PAUSE if job.pause_requested else None


def release(job: JobRecord, now: float, *, token: int, worker: str, outcome: Outcome) -> JobChange | None:
    """Give up a part in the lease, once its ranks are gone. The stage ends with its last part."""
    lease, member = _held(job, token, worker)
    if not lease.has_started:
        return _withdraw(job, f"{worker} gave the offer back.")
    if lease.stage is not Stage.PREPARE:
        _clock(job, lease, now)
    return _leave(job, now, lease, member, outcome)


def expire(job: JobRecord, now: float, *, token: int, worker: str) -> JobChange | None:
    lease, member = _part(job, token, worker)
    if member.expires_at > now:
        raise JobStateError(f"{worker}'s lease on {job.id} has not expired.")
    if not lease.has_started:
        return _withdraw(job, f"{worker} did not take up the offer.")
    message = f"The worker {worker} stopped answering. Check its machine and its connection to Redis."
    return _leave(job, now, lease, member, Failed(failure=Failure(code=ErrorCode.WORKER_LOST, message=message)))


def reject(job: JobRecord, now: float, *, failure: Failure) -> JobChange:
    """The API finds that a worker was right to refuse the spec."""
    if not job.is_waiting or not job.is_refused:
        raise JobStateError(f"{job.id} has gone on meanwhile.")
    return endings.fail(job, now, failure)


def preempt(job: JobRecord, now: float, *, token: int, in_favour_of: str | None) -> JobChange:
    """`in_favour_of` is None for a job of another project, which this one's users may not know of."""
    lease = job.lease
    if lease is None or lease.token != token or lease.stop is not None or lease.stage is Stage.EXPORT:
        raise JobStateError(f"{job.id} is not training, or is already stopping.")
    claim = "needs its slot" if job.spec.is_server else "has a higher priority"
    message = f"{in_favour_of or 'A job of another project'} {claim}."
    return _ask_to_stop(job, lease, StopReason.PREEMPTION, message) if lease.has_started else _withdraw(job, message)


def evict(job: JobRecord, now: float, *, token: int, worker: str) -> JobChange:
    """Move the job off a drained worker."""
    lease, _ = _part(job, token, worker)
    if lease.stop is not None:
        raise JobStateError(f"{job.id} is already stopping.")
    message = f"The worker {worker} is drained."
    return _ask_to_stop(job, lease, StopReason.DRAIN, message) if lease.has_started else _withdraw(job, message)


def cancel(job: JobRecord, now: float, *, reason: CancelReason | None = None) -> JobChange | None:
    if job.status.has_ended and job.status is not Status.CANCELLED:
        raise JobStateError(f"{job.id} has already {job.status}.")
    if job.cancel_requested:
        return None
    job.cancel_requested, job.cancel_reason = True, reason
    if job.lease is None or not job.lease.has_started:
        return endings.cancelled(job, now)
    job.lease.stop = StopReason.CANCEL
    return JobChange(EventType.CANCEL_REQUESTED, "Asked the worker to stop.", StopReason.CANCEL)


def stop_early(
    job: JobRecord, now: float, *, other: JobRecord | None, seen: Mapping[str, float | None], why: str
) -> JobChange | None:
    """`other` leads the sweep. `seen` has each one's `held_out` as of the decision, which a new evaluation voids."""
    is_training = job.status is Status.RUNNING and job.progress.step != job.progress.total_steps
    if other is None or not other.can_succeed or not is_training or job.is_spared:
        raise JobStateError(f"{job.id} or its sweep's leader has gone on meanwhile.")
    if any(each.progress.held_out != seen[each.id] for each in (job, other)):
        raise JobStateError(f"{job.id} or its sweep's leader has a newer evaluation.")
    return cancel(job, now, reason=CancelReason(code=CancelCode.STOPPED_EARLY, message=why))


def pause(job: JobRecord, now: float) -> JobChange | None:
    _refuse_server(job)
    if job.status.has_ended or job.cancel_requested:
        state = job.status if job.status.has_ended else "being cancelled"
        raise JobStateError(f"{job.id} is {state}. Only a queued or running job can be paused.")
    if job.pause_requested:
        return None
    job.pause_requested = True
    if job.lease is None or not job.lease.has_started:
        return endings.paused(job)
    job.lease.stop = job.lease.stop or StopReason.PAUSE
    return JobChange(EventType.PAUSE_REQUESTED, "Asked the worker to save a checkpoint and stop.", StopReason.PAUSE)


def resume(
    job: JobRecord,
    now: float,
    *,
    resources: Resources | None = None,
    priority: int | None = None,
    on_gpus: bool = False,
) -> JobChange:
    """Where its memory is in question, a job is prepared again before it takes a GPU."""
    _refuse_server(job)
    if job.status not in (Status.PAUSED, Status.FAILED, Status.CANCELLED):
        is_stopping = job.stop_reason in (StopReason.PAUSE, StopReason.CANCEL)
        advice = "Wait until it has stopped." if is_stopping else "Only a paused, failed or cancelled job can resume."
        raise JobStateError(f"{job.id} is {job.status}. {advice}")
    if job.status.has_ended:  # Its time limit starts afresh.
        job.earlier_running_seconds += job.running_seconds
        job.running_seconds = 0
    if resources is not None or (job.error and job.error.code is ErrorCode.OUT_OF_MEMORY):
        job.prepared, job.too_small = job.prepared and not (on_gpus or job.too_small), []
    if resources is not None:
        job.spec, job.reduced_resources = job.spec.model_copy(update={"resources": resources}), None
    job.cancel_requested = job.pause_requested = False
    job.is_spared |= job.cancel_reason is not None and job.cancel_reason.code is CancelCode.STOPPED_EARLY
    job.error = job.ended_at = job.cancel_reason = None
    suspects, job.not_before, job.avoid = job.suspects, 0, []
    endings.forget_troubles(job)
    job.suspects = suspects
    endings.requeue(job)
    message = "Resumed." if resources is None else "Resumed, with other resources."
    if priority not in (None, job.spec.priority):
        job.spec = job.spec.model_copy(update={"priority": priority})
        message += f" Its priority is now {priority}, the highest that its project may ask for."
    return JobChange(EventType.RESUMED, message)


def forget_checkpoints(job: JobRecord, now: float, *, revision: int) -> JobChange:
    if job.revision != revision:
        raise JobStateError(f"{job.id} has changed meanwhile.")
    job.checkpoint_step = None
    return JobChange(EventType.CHECKPOINTS_EXPIRED, "Its checkpoints were deleted, having been kept for their time.")


def give_up_waiting(job: JobRecord, now: float) -> JobChange | None:
    """For a server that has long had no slot."""
    return cancel(job, now) if job.is_waiting else None


def _refuse_server(job: JobRecord) -> None:
    if job.spec.is_server:
        raise JobStateError(f"{job.id} serves chats, so it can only be cancelled. The next chat starts another.")


def _part(job: JobRecord, token: int, worker: str) -> tuple[Lease, Member]:
    if job.lease is not None and job.lease.token == token:
        for member in job.lease.present:
            if member.worker == worker:
                return job.lease, member
    raise StaleLeaseError(f"{worker} has no lease on {job.id} any more.")


def _held(job: JobRecord, token: int, worker: str) -> tuple[Lease, Member]:
    lease, member = _part(job, token, worker)
    if member.claim is None:
        raise StaleLeaseError(f"{worker} has not claimed {job.id}.")
    return lease, member


def _led(job: JobRecord, token: int, worker: str) -> Lease:
    lease, member = _held(job, token, worker)
    if not lease.has_started or member is not lease.members[0]:
        raise JobStateError(f"{worker} does not lead an attempt of {job.id}.")
    return lease


def _note_precomputation(job: JobRecord, advanced: Advanced) -> None:
    """It is kept piece by piece, and can outlast many spot machines before the first checkpoint."""
    phase, fraction = advanced.phase, advanced.progress.phase_fraction or 0
    if phase in (Phase.CALIBRATING, Phase.GENERATING) and fraction > job.furthest.get(phase, 0):
        job.furthest[phase], job.workers_lost = fraction, 0


def _clock(job: JobRecord, lease: Lease, now: float) -> None:
    """Count the time since a worker was last heard from. The wait for a lost worker's lease to expire is left out."""
    seconds = max(0, now - lease.clocked_at)
    job.running_seconds += seconds
    job.gpu_seconds += seconds * lease.slots_held
    lease.clocked_at = now


def _ask_to_stop(job: JobRecord, lease: Lease, reason: StopReason, why: str) -> JobChange:
    lease.stop = reason
    doing = "Stopping" if job.spec.is_server else "Saving a checkpoint and stopping"
    return JobChange(EventType.STOP_REQUESTED, f"{why} {doing}.", reason)


def _withdraw(job: JobRecord, why: str) -> JobChange:
    """A stage starts on all its workers or on none."""
    endings.requeue(job)
    return JobChange(EventType.REQUEUED, why, "offer_withdrawn")


def _leave(job: JobRecord, now: float, lease: Lease, member: Member, outcome: Outcome) -> JobChange | None:
    member.outcome = outcome
    if isinstance(outcome, Failed):
        lease.first_to_fail = lease.first_to_fail or member.worker
    return None if lease.present else endings.conclude(job, now, lease)
