"""Clearing away `serve` jobs that are of no more use. Any number of replicas can do so at once."""

from contextlib import suppress

from tuneyard.core.inputs.served import served_job_id
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.records import JobRecord
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.spec import ServeSpec
from tuneyard.core.store.job_store import JobStore, UnknownJobError

# Long enough to read the log of one that has failed.
KEPT_SECONDS = 24 * 3600


def has_waited_long(server: JobRecord, now: float) -> bool:
    assert isinstance(server.spec, ServeSpec)
    return now - server.queued_at >= server.spec.idle_seconds


def tend_servers(store: JobStore, kept_seconds: float = KEPT_SECONDS) -> None:
    now = store.now()
    for ticket in (each for each in store.tickets() if each.is_server):
        with suppress(JobStateError, UnknownJobError):
            server = store.get(ticket.job_id)
            if _is_deleted(served_job_id(server), store):
                store.apply(server.id, transitions.cancel)
            elif server.is_waiting and has_waited_long(server, now):
                store.apply(server.id, transitions.give_up_waiting)
    for job_id in store.servers_ended_before(now - kept_seconds):
        with suppress(JobStateError, UnknownJobError):
            store.delete(job_id)


def _is_deleted(job_id: str, store: JobStore) -> bool:
    try:
        store.get(job_id)
    except UnknownJobError:
        return True
    return False
