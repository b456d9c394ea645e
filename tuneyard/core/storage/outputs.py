"""What jobs have written. Each attempt has outputs of its own, and the job's record says whose stand for the job."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

from .. import runs
from ..jobs.records import Artifact, JobRecord
from .blobs import OpenFile
from .places import Place

# The files that a new attempt takes over, beside the checkpoints and the precomputation.
CARRIED_FILES = (
    *(runs.RESOLVED_SPEC, runs.DATA_REPORT, runs.TEACHER_DATA, runs.HELD_OUT_TEACHER_DATA),
    *(runs.METRICS, runs.SAMPLES, runs.ROLLOUTS, runs.ALL_LOGS),
)


def is_carried(path: str) -> bool:
    patterns = (f"{runs.CHECKPOINTS}/step-*", f"{runs.PRECOMPUTED}/*", *CARRIED_FILES)
    return any(fnmatchcase(path, pattern) for pattern in patterns)


def is_dropped(job: JobRecord, artifact: Artifact) -> bool:
    return job.drops_precomputed and artifact.path.startswith(f"{runs.PRECOMPUTED}/")


class Outputs(ABC):
    @abstractmethod
    def attempts(self, job: JobRecord) -> list[str]:
        """The names of those that have outputs."""

    @abstractmethod
    def artifacts(self, job: JobRecord) -> list[Artifact]: ...

    def shown(self, job: JobRecord) -> list[Artifact]:
        """Without what is about to be deleted, which a download would list and then miss."""
        return [each for each in self.artifacts(job) if not is_dropped(job, each)]

    @abstractmethod
    def open(self, job: JobRecord, path: str) -> OpenFile | None:
        """`path` is a user's, and never leads out of the job."""

    @abstractmethod
    def checkpoint_steps(self, job: JobRecord) -> list[int]:
        """Oldest first."""

    @abstractmethod
    def place(self, job: JobRecord, folder: str) -> Place:
        """Where a model or a checkpoint of the job lies."""

    @abstractmethod
    def begin(self, job: JobRecord, name: str) -> None:
        """Give a new attempt what the job has so far. A stale attempt can go on writing only to its own."""

    @abstractmethod
    def plan_sweep(self, job: JobRecord, name: str) -> Callable[[], None]:
        """List what the attempt `name` has no use for, and return what deletes it.

        Call that only after proving that `name` still stands for the job, and so that no later attempt had begun.
        """

    @abstractmethod
    def discard(self, job: JobRecord, name: str) -> None:
        """Delete what the attempt `name` left, once another stands for the job."""

    @abstractmethod
    def remove(self, job: JobRecord, folders: Collection[str], is_still_ended: Callable[[], bool]) -> None:
        """An attempt that begins meanwhile gets each checkpoint whole or not at all."""
