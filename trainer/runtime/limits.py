"""The rank's side of the limits on preparation: it says what it is doing, for `core/launch/metering.py` to judge."""

import ctypes
import mmap
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from tuneyard.core.errors import RunError
from tuneyard.core.launch.metering import Activity, RankStatus, held_bytes, over_memory
from tuneyard.core.settings import PreparationLimits
from tuneyard.reading import progress

from .failures import shortage_behind

# The kernel's limit counts writable memory that was never touched too: threads' stacks, and Arrow's 1 GiB arena.
_UNTOUCHED_BYTES = 2 << 30


class Limiter:
    """It does nothing until `begin`, nor outside `doing`."""

    def __init__(self) -> None:
        self._limits: PreparationLimits | None = None
        self._status = RankStatus()
        self._rendering: set[int] = set()

    def begin(self, limits: PreparationLimits, status: Path) -> None:
        status.write_bytes(bytes(ctypes.sizeof(RankStatus)))
        with status.open("r+b") as file:
            self._status = RankStatus.from_buffer(mmap.mmap(file.fileno(), 0))
        self._limits = limits
        self._inherited = resource.getrlimit(resource.RLIMIT_DATA)
        self._held_when_lifted = self._reserved_when_lifted = self._exempt_reserved = 0

    def note_step(self) -> None:
        """From any thread, whenever a piece of work is done."""
        self._status.steps += 1

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """For the main thread. Blocks can be nested."""
        before = Activity(self._status.activity)
        self._switch(activity)
        try:
            yield
        except Exception as error:
            self._blame(activity, error)
            raise
        finally:
            self._switch(before)

    @contextmanager
    def rendering(self) -> Iterator[None]:
        """Around a run of the chat template, in any thread."""
        self._rendering.add(thread := threading.get_ident())
        self._status.is_rendering = True
        try:
            yield
        except MemoryError as error:
            self._blame(Activity.TEMPLATE, error)
            raise
        finally:
            self._rendering.discard(thread)
            self._status.is_rendering = bool(self._rendering)

    def _blame(self, activity: Activity, error: Exception) -> None:
        if self._limits is None or not self._status.activity or not activity:
            return
        # An operator's own lower limit is no fault of the job's.
        if _ran_out_of_memory(error) and resource.getrlimit(resource.RLIMIT_DATA) != self._inherited:
            failure = over_memory(activity, self._limits)
            raise _OverLimitError(failure.code, failure.message) from error

    def _switch(self, activity: Activity) -> None:
        if self._limits is None:
            return
        if activity and not self._status.activity:
            self._impose(self._limits)
        elif self._status.activity and not activity:
            resource.setrlimit(resource.RLIMIT_DATA, self._inherited)
            self._held_when_lifted, self._reserved_when_lifted = _memory()
        self.note_step()
        self._status.activity = activity

    def _impose(self, limits: PreparationLimits) -> None:
        """What the process has taken while no limit held, for imports, CUDA or a download, does not count."""
        held, reserved = _memory()
        self._status.exempt_bytes += max(0, held - self._held_when_lifted)
        self._exempt_reserved += max(0, reserved - self._reserved_when_lifted)
        # For what is quicker than the launcher. Unlike RLIMIT_AS it leaves out mapped files and CUDA's reservations.
        most, (soft, hard) = self._exempt_reserved + (limits.memory_mib << 20) + _UNTOUCHED_BYTES, self._inherited
        if soft == resource.RLIM_INFINITY or most < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (most, hard))


class _OverLimitError(RunError):
    """The innermost activity has been named already."""


def _memory() -> tuple[int, int]:
    process = psutil.Process()
    return held_bytes(process), process.memory_info().data


def _ran_out_of_memory(error: BaseException | None) -> bool:
    """Much code reports any exception of a library as a fault of what it was given."""
    while isinstance(error, Exception) and not isinstance(error, _OverLimitError):
        if shortage_behind(error) is not None:
            return True
        error = error.__cause__
    return False


limiter = Limiter()
progress.listeners.add(limiter.note_step)
