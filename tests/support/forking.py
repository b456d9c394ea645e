"""Running a `tuneyard` command in a fork of a process that has imported the libraries, which saves seconds each time.

The command, and each part of Tuneyard that it starts, is still a process of its own, with its own variables and
descriptors. Only what happens on import goes untested, so tests of that start their commands cold.
"""

import gc
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preload"])


class ForkedCommand:
    """As much of `Popen` as the tests need. `arguments` are those of `python -m`."""

    def __init__(self, arguments, environment, log, folder):
        self._process = FORKS.Process(target=_start, args=(arguments, environment, log, folder))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds):
        self._process.join(seconds)
        assert self.poll() is not None, f"still running after {seconds} s"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _ForkingPopen(subprocess.Popen):
    def __init__(self, command, *, env=None, preexec_fn=None, pass_fds=(), **options):
        def become_module():
            if preexec_fn:
                preexec_fn()
            _become(command[3:], dict(os.environ if env is None else env), pass_fds)

        is_ours = list(command[:3]) == [sys.executable, "-P", "-m"] and (
            command[3] == "tuneyard" or command[3].startswith("tuneyard.trainer")
        )
        # It never returns, so nothing is executed afresh.
        before_exec = become_module if is_ours else preexec_fn
        super().__init__(command, env=env, preexec_fn=before_exec, pass_fds=pass_fds, **options)


def _start(arguments, environment, log, folder):
    with log.open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.chdir(folder)
    subprocess.Popen = _ForkingPopen
    _become(arguments, environment, ())


def _become(arguments, environment, inherited):
    """In place of executing `python -m`."""
    status = 1
    try:
        _forget_parent(environment, inherited)
        sys.argv, sys.orig_argv = list(arguments), [sys.executable, "-m", *arguments]
        sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
        sys.modules.pop("sitecustomize", None)
        with suppress(ModuleNotFoundError):
            import_module("sitecustomize")
        runpy.run_module(arguments[0], run_name="__main__")
        status = 0
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        else:
            status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _forget_parent(environment, inherited):
    gc.freeze()
    gc.enable()
    # Covered and not closed, since objects of the parent's still hold these numbers.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {0, 1, 2, nothing, *inherited}:
        os.dup2(nothing, descriptor, inheritable=False)
    for number in signal.Signals:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    logging.root.handlers.clear()
    for stream in (sys.__stdout__, sys.__stderr__):
        stream.reconfigure(line_buffering=True)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
