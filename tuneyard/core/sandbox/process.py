"""The caller's side of the sandbox. It starts a new interpreter, so the caller may hold CUDA and threads."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Self, TypeVar, cast

_MEMORY_GIB = 1
_POLL_SECONDS = 0.2
# The limit is on compute time, so that a busy machine fails nothing. This one is for a process that does not run.
_PATIENCE_SECONDS = 300

_Result = TypeVar("_Result")


class SandboxError(Exception):
    """Its message can follow the name of the work."""


class LimitError(SandboxError):
    pass


class Sandbox:
    """The process starts at the first call, and again after one that ended it. For one thread at a time."""

    def __init__(self) -> None:
        self.between: Callable[[], None] = lambda: None  # Called while waiting.
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._running = None
        self._cleanup.close()

    def call(self, function: Callable[..., _Result], *arguments: Any, seconds: float, needs: str = "") -> _Result:
        """The arguments and the result travel as JSON. The module `needs` is imported before the time starts."""
        if self._running is not None and self._running[0].poll() is not None:
            self.close()
        process, channel = self._running = self._running or self._start()
        request = [function.__module__, function.__name__, needs, seconds, arguments]
        try:
            reply = self._exchange(channel, json.dumps(request).encode() + b"\n")
        except BaseException:
            self.close()  # Or its reply would answer the next call.
            raise
        if reply is None:
            status = process.wait()
            self.close()
            if status == -signal.SIGPROF:
                raise LimitError(f"took longer than the limit of {seconds:g} s")
            raise LimitError(f"ended its process with status {status}, as it would past {_MEMORY_GIB} GiB of memory")
        kind, value = json.loads(reply)
        if kind == "memory":
            self.close()
            raise LimitError(f"needed more than the limit of {_MEMORY_GIB} GiB of memory")
        if kind == "error":
            raise SandboxError(value)
        return cast(_Result, value)

    def _exchange(self, channel: socket.socket, request: bytes) -> bytearray | None:
        """None if the process has ended."""
        unsent, reply, deadline = memoryview(request), bytearray(), time.monotonic() + _PATIENCE_SECONDS
        while not reply.endswith(b"\n"):
            try:
                if unsent:
                    unsent = unsent[channel.send(unsent, socket.MSG_NOSIGNAL) :]
                elif received := channel.recv(1 << 16):
                    reply += received
                else:
                    return None
                continue
            except ConnectionError:
                return None
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise LimitError(f"gave no result in {_PATIENCE_SECONDS} s") from None
            self.between()
        return reply

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        environment = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}
        environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        channel, far_end = socket.socketpair()
        self._cleanup.enter_context(channel).settimeout(_POLL_SECONDS)
        lifeline, held_end = os.pipe()
        self._cleanup.callback(os.close, held_end)
        with far_end, os.fdopen(lifeline, "rb"):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__), str(_MEMORY_GIB << 30)],
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lifeline],
                env=environment,
                start_new_session=True,  # A signal that asks the ranks to stop must not fail a sample.
            )
            self._cleanup.callback(process.wait)
            self._cleanup.callback(process.kill)
            # The kernel kills it when this process's end of the pipe closes, whatever it is doing.
            with suppress(ProcessLookupError):
                fcntl.fcntl(lifeline, fcntl.F_SETOWN, process.pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return process, channel
