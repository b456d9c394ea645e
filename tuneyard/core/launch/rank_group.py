"""Starting the trainer's ranks and seeing them to their end, for a worker and for `tuneyard train` alike."""

import contextlib
import fcntl
import logging
import os
import re
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from .. import runs
from ..errors import ErrorCode, Failure, Shortage
from ..hardware import oom_kills
from ..runs import Advanced, Failed, Finished, Outcome, Phase, Planned, RunRequest, Stopped, Update
from ..settings import usable_cores
from .metering import Activity, Meter, over_memory, status_path
from .out_of_memory import with_remedy
from .warm_start import ForkedRank, ForkServer, NoWarmStartError
from .watchdog import Watchdog

log = logging.getLogger(__name__)

# The last words of Rust, of C++ and of the C library, which end a process that is refused memory.
_REFUSED_MEMORY = re.compile(rb"memory allocation of \d+ bytes failed|std::bad_alloc|cannot allocate memory for thread")


def trainer_environment(
    environment: Mapping[str, str], compiled: Path, gpu_ids: Sequence[str], ranks: int = 1
) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // ranks)),
        # OpenMP's idle threads spin for milliseconds by default, which cripples runs that share their cores.
        "GOMP_SPINCOUNT": "5000",
        # numpy does no linear algebra here, and would start its threads on import.
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "TORCHINDUCTOR_CACHE_DIR": str(compiled),
        "TRITON_CACHE_DIR": str(compiled / "triton"),
        # On a CPU each large tensor would get fresh pages from the kernel, and give them back a moment later.
        **({} if gpu_ids else {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}),
        **environment,
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
    }


class RankGroup:
    """One process per rank, in one process group. The ranks die with whoever holds this object."""

    def __init__(
        self,
        request: RunRequest,
        environment: Mapping[str, str],
        gpu_ids: Sequence[str] = (),
        listener: socket.socket | None = None,
        fork_server: ForkServer | None = None,
    ) -> None:
        """`listener` is where rank 0 hears of its peers, or of chats. With no `fork_server`, ranks start cold."""
        self._request = request
        self._listener = listener
        self._fork_server = fork_server
        self._environment = trainer_environment(environment, request.cache.compiled, gpu_ids, request.ranks) | {
            "WORLD_SIZE": str(request.world_size),
            runs.RENDEZVOUS: request.rendezvous.model_dump_json() if request.rendezvous else "",
        }
        self._cleanup = contextlib.ExitStack()
        self._selector = self._cleanup.enter_context(selectors.DefaultSelector())
        self._ranks: list[subprocess.Popen[bytes] | ForkedRank] = []
        self._reported: list[Outcome] = []
        self._first_death: tuple[int, int] | None = None
        self._kill_at: float | None = None
        self._killed = False
        self._phase = Phase.PREPARING
        self._planned: Planned | None = None
        self._oom_kills = oom_kills()
        self._has_stalled = False
        self._meters: list[Meter] = []
        self._excess: Failure | None = None
        self.watchdog = Watchdog(request.stall_seconds)
        self.advances = 0

    def __enter__(self) -> Self:
        with self._cleanup as cleanup:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tuneyard-run-")))
            (scratch / "request.json").write_text(self._request.model_dump_json(), encoding="utf-8")
            # Nothing is ever written to the lifeline: the ranks watch for its end, which kill -9 brings too.
            lifeline, held_end = os.pipe()
            self._pulses, pulse_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            for descriptor in (lifeline, held_end, self._pulses, pulse_end):
                cleanup.callback(os.close, descriptor)
            self._forked = cleanup.enter_context(contextlib.ExitStack())
            cleanup.callback(self._kill)
            for rank in range(self._request.ranks):
                self._start(rank, scratch, {runs.LIFELINE_FD: lifeline, runs.PULSE_FD: pulse_end})
            # A frozen or hung rank cannot watch, so the kernel too is told to kill the group when the pipe ends.
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -self._ranks[0].pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start(self, rank: int, scratch: Path, inherited: dict[str, int]) -> None:
        events, rank_end = os.pipe()
        self._cleanup.callback(os.close, events)
        self._selector.register(events, selectors.EVENT_READ, bytearray())
        inherited[runs.EVENTS_FD] = rank_end
        if rank == 0 and self._listener is not None:
            inherited[runs.LISTENER_FD] = self._listener.fileno()
        environment = self._environment | {"RANK": str(self._first_rank + rank), "LOCAL_RANK": str(rank)}
        with os.fdopen(rank_end, "wb"), (self._request.output / self._request.log).open("ab") as output:
            self._ranks.append(self._spawn(scratch, environment, inherited, output.fileno()))
        if self._request.limits is not None:
            self._meters.append(Meter(self._ranks[-1].pid, status_path(scratch, rank), self._request.limits))

    def _spawn(
        self, scratch: Path, environment: dict[str, str], inherited: dict[str, int], output: int
    ) -> subprocess.Popen[bytes] | ForkedRank:
        group = self._ranks[0].pid if self._ranks else 0
        if self._fork_server is not None:
            try:
                forked = self._fork_server.fork(scratch, environment, inherited, output, group)
                return self._forked.enter_context(contextlib.closing(forked))
            except NoWarmStartError as error:
                log.warning("The ranks start cold, which takes some seconds more: %s.", error)
                self._fork_server = None
        return subprocess.Popen(
            # -P keeps the working folder, which may hold a user's files, off the import path.
            [sys.executable, "-P", "-m", "tuneyard.trainer", str(scratch)],
            env=environment | {name: str(descriptor) for name, descriptor in inherited.items()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=list(inherited.values()),
            process_group=group,
        )

    @property
    def _first_rank(self) -> int:
        return self._request.node * self._request.ranks

    @property
    def running(self) -> bool:
        return not self._killed

    def poll(self, timeout: float) -> list[Update]:
        """Wait briefly for the ranks' news. One rank's death ends them all, as the others would wait for ever."""
        updates = self._read(timeout)
        self._excess = self._excess or next(filter(None, (meter.excess() for meter in self._meters)), None)
        self._watch(has_news=bool(updates))
        codes = [process.poll() for process in self._ranks]
        deaths = [(code, rank) for rank, code in enumerate(codes) if code]
        if deaths:
            self._first_death = min(deaths)  # A signal, which is negative, is the cause; the others lost their peer.
            self._excess = self._excess or self._refused_memory(*self._first_death)
        is_overdue = self._kill_at is not None and time.monotonic() >= self._kill_at
        if deaths or None not in codes or is_overdue or self._excess:
            self._kill()
            while self._selector.select(0):
                updates += self._read(0)
        return updates

    def _refused_memory(self, code: int, rank: int) -> Failure | None:
        """Whether a rank died of the kernel's limit on preparation, in code that cannot raise an exception."""
        if (limits := self._request.limits) is None or code not in (-signal.SIGABRT, 127):
            return None
        activity = Activity(self._meters[rank].status().activity)
        with contextlib.suppress(OSError), (self._request.output / self._request.log).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - (1 << 16)))  # A backtrace may follow them.
            if activity and _REFUSED_MEMORY.search(file.read()):
                return over_memory(activity, limits)
        return None

    def _watch(self, *, has_news: bool) -> None:
        with contextlib.suppress(BlockingIOError):
            has_news |= bool(os.read(self._pulses, 1 << 16))
        if has_news:
            self.advances += 1
        # An endless template is the job's fault. As a stall it would be tried again.
        if has_news or any(meter.is_in_step for meter in self._meters):
            self.watchdog.reset()
        if self.watchdog.has_run_out() and self._kill_at is None:
            # Each rank answers by writing where it is to the log.
            self._signal(signal.SIGUSR1)
            self._has_stalled, self._kill_at = True, time.monotonic() + 1

    def _read(self, timeout: float) -> list[Update]:
        updates = []
        for key, _ in self._selector.select(timeout):
            received = os.read(key.fd, 1 << 16)
            if not received:
                self._selector.unregister(key.fd)
            *lines, key.data[:] = (key.data + received).split(b"\n")
            for event in map(runs.RUN_EVENT.validate_json, lines):
                if isinstance(event, Advanced):
                    self._phase = event.phase
                if isinstance(event, Planned):
                    self._planned = event
                elif isinstance(event, Update):
                    updates.append(event)
                else:
                    self._reported.append(event)
        return updates

    def stop(self, grace_seconds: float) -> None:
        """Ask for a checkpoint at the next step, and kill the ranks if they are still there after the grace."""
        deadline = time.monotonic() + grace_seconds
        if self._kill_at is None:
            for process in self._ranks:
                process.terminate()
        self._kill_at = min(deadline, self._kill_at or deadline)

    def freeze(self, frozen: bool) -> None:
        self.watchdog.reset()
        self._signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self._ranks and not self._killed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._ranks[0].pid, number)

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._killed = True
        for process in self._ranks:
            process.wait()

    def outcome(self) -> Outcome:
        """How the run ended. Ask once, when `running` is false."""
        if self._excess is not None:
            with contextlib.suppress(OSError), (self._request.output / self._request.log).open("a") as output:
                print(self._excess.message, file=output)
            return Failed(failure=self._excess)
        return with_remedy(self._outcome(), self._request, self._phase, self._planned)

    def _outcome(self) -> Outcome:
        failures = [event for event in self._reported if isinstance(event, Failed)]
        for event in failures:
            if event.failure.code is not ErrorCode.TRAINER_CRASHED:
                return event
        for reported in self._reported:
            if isinstance(reported, Stopped) or (isinstance(reported, Finished) and self._first_death is None):
                return reported
        if self._has_stalled:
            return self._failed(
                ErrorCode.STALLED,
                f"No rank advanced for {self._request.stall_seconds:g} s. {runs.LOG} shows where each one was. "
                "If the run was only slow, raise TUNEYARD_STALL_SECONDS.",
            )
        if self._kill_at is not None:
            return Stopped()
        if self._request.node and self._first_death is None:
            return Finished()  # Only rank 0 reports an end; these have done their part.
        code, rank = self._first_death or (0, 0)
        if failures and code > 0:
            return self._failed(ErrorCode.TRAINER_CRASHED, failures[0].failure.message)
        if code == -signal.SIGKILL and oom_kills() > self._oom_kills:
            return Failed(failure=Shortage(of_gpu=False).failure)
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        advice = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
        message = f"Rank {self._first_rank + rank} {cause}.{advice} See {runs.LOG}."
        return self._failed(ErrorCode.TRAINER_CRASHED, message)

    def _failed(self, code: ErrorCode, message: str) -> Failed:
        return Failed(failure=Failure(code=code, message=message.replace(runs.LOG, self._request.log)))
