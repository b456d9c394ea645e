"""What is kept in Redis, and under which names."""

import hashlib

from .types import Commands

SEQUENCE = "tuneyard:sequence"
TICKETS = "tuneyard:tickets"
WAITING = "tuneyard:waiting"
PLACEMENTS = "tuneyard:placements"
WAKE = "tuneyard:wake"
TURNS = "tuneyard:turns"
ENDED_SERVERS = "tuneyard:ended-servers"
# Never set. Deleting it is a write that costs nothing.
NOTHING = "tuneyard:nothing"

WORKERS = "tuneyard:workers"
MISSED_OFFERS = "tuneyard:missed-offers"
CRASHING = "tuneyard:crashing"
FAULTS = "tuneyard:faults"
DRAINS = "tuneyard:drains"
# By the time until which each counts as one.
GPU_POOLS = "tuneyard:gpu-pools"

# Changes and deletions that storage is yet to learn of, by their time.
UNSAVED = "tuneyard:unsaved"
UNREMOVED = "tuneyard:unremoved"
# The sweeps whose members are yet to be cancelled, likewise.
CANCELLING = "tuneyard:cancelling"
# Changes of aliases that storage is yet to learn of.
UNSAVED_ALIASES = "tuneyard:unsaved-aliases"
# The run of the Redis server that was last compared with storage, and when. No other run's data is trusted.
CHECKED_RUN = "tuneyard:checked-run"
CHECKED_AT = "tuneyard:checked-at"
CHECKING = "tuneyard:checking"
# The identity of the storage that this database serves, and the one for a storage that has none yet.
STORAGE = "tuneyard:storage"
NEW_STORAGE = "tuneyard:new-storage"

# Changes whenever storage has new API keys or limits.
ACCESS_VERSION = "tuneyard:access-version"
NOTIFICATIONS = "tuneyard:notices"

USAGE_BY_JOB = "tuneyard:usage:jobs"
USAGE_BY_PROJECT = "tuneyard:usage:projects"
USAGE_UNSAVED = "tuneyard:usage:unsaved"
USAGE_RESTORED_RUN = "tuneyard:usage:restored-run"

STORED_BYTES = "tuneyard:stored:projects"
UNMEASURED = "tuneyard:stored:unmeasured-jobs"
MEASURING = "tuneyard:stored:jobs-being-measured"
FILES_MEASURED_RUN = "tuneyard:stored:files-measured-run"

ATTEMPT_COUNTS = "tuneyard:tally:attempts"
JOB_COUNTS = "tuneyard:tally:jobs"
WAIT_COUNTS = "tuneyard:tally:waits"


def job(job_id: str) -> str:
    return f"tuneyard:job:{job_id}"


def spec(job_id: str) -> str:
    return f"{job(job_id)}:spec"


def unsaved_notifications(job_id: str) -> str:
    return f"{job(job_id)}:notices"


def notification_receipts(notification_id: str) -> str:
    return f"tuneyard:notice:{notification_id}"


def users(input_name: str) -> str:
    return f"tuneyard:input:{input_name}:users"


def heirs(input_name: str) -> str:
    return f"tuneyard:input:{input_name}:heirs"


def children(job_or_file_id: str) -> str:
    return f"tuneyard:input:{job_or_file_id}:children"


def aliases(project: str) -> str:
    return f"tuneyard:project:{project}:aliases"


def aliases_of(job_id: str) -> str:
    return f"{job(job_id)}:aliases"


def deleting(input_name: str) -> str:
    return f"tuneyard:input:{input_name}:deleting"


def sizes(project: str) -> str:
    return f"tuneyard:project:{project}:sizes"


def events(job_id: str) -> str:
    return f"{job(job_id)}:events"


def last_saved_event(job_id: str) -> str:
    return f"{job(job_id)}:saved"


def index(status: str | None, model: str | None = None, project: str | None = None) -> str:
    owner = "tuneyard" if project is None else f"tuneyard:project:{project}"
    return f"{owner}:jobs:{status or 'all'}" + ("" if model is None else f":{digest(model)}")


def model_indices(project: str | None) -> str:
    """A pattern for the index of each model's jobs."""
    return f"{index(None, project=project)}:*"


def idempotency(key_hash: str) -> str:
    return f"tuneyard:idempotency:{key_hash}"


def sweep(sweep_id: str) -> str:
    return f"tuneyard:sweep:{sweep_id}"


def sweeps(project: str | None) -> str:
    return "tuneyard:sweeps" if project is None else f"tuneyard:project:{project}:sweeps"


def sweep_idempotency(key_hash: str) -> str:
    return f"tuneyard:sweep-idempotency:{key_hash}"


def server(project: str, model: str) -> str:
    return f"tuneyard:project:{project}:server:{digest(model)}"


def chats(job_id: str, token: int) -> str:
    """A channel, as is the next. Unlike a list or a stream, it leaves nothing in Redis's memory or its files."""
    return f"{job(job_id)}:chats:{token}"


def replies(chat_id: str) -> str:
    return f"tuneyard:chat:{chat_id}"


def link(token: str) -> str:
    return f"tuneyard:link:{digest(token)}"


def queue(worker: str) -> str:
    return f"tuneyard.worker.{worker}"


def crashed_jobs(worker: str) -> str:
    return f"tuneyard:crashed-on:{worker}"


def digest(text: str) -> str:
    """Users' text goes into a key only as this."""
    return hashlib.sha256(text.encode()).hexdigest()


def now(client: Commands) -> float:
    """Redis's clock, which every process shares."""
    seconds, microseconds = client.time()
    return float(seconds + microseconds / 1e6)


def wake(client: Commands) -> None:
    """Have a scheduler look at the queue."""
    client.lpush(WAKE, 1)
    client.ltrim(WAKE, 0, 0)
