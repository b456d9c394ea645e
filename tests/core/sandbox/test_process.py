import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.servers import wait_until
from tuneyard.core.sandbox.process import LimitError, Sandbox, SandboxError


def test_one_process_serves_until_a_limit_ends_it_and_has_no_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    with Sandbox() as sandbox:
        first = sandbox.call(os.getpid, seconds=5)
        assert sandbox.call(os.getenv, "HF_TOKEN", seconds=5) is None
        assert sandbox.call(len, "é" * 3_000_000, seconds=5) == 3_000_000
        with pytest.raises(SandboxError, match="needs no_such_library; install"):
            sandbox.call(os.getpid, seconds=5, needs="no_such_library")
        sandbox.call(time.sleep, 0.3, seconds=0.1)  # Waiting is not computing.
        assert sandbox.call(os.getpid, seconds=5) == first
        with pytest.raises(LimitError, match="1 GiB"):
            sandbox.call(bytearray, 2 << 30, seconds=5)
        second = sandbox.call(os.getpid, seconds=5)
    assert (psutil.pid_exists(first), psutil.pid_exists(second)) == (False, False)


def test_a_call_that_is_given_up_does_not_answer_the_next():
    def stop():
        raise KeyboardInterrupt

    with Sandbox() as sandbox:
        sandbox.between = stop
        with pytest.raises(KeyboardInterrupt):
            sandbox.call(time.sleep, 600, seconds=5)
        sandbox.between = lambda: None
        assert sandbox.call(abs, -1, seconds=5) == 1


_PARENT = """
import os, time
from tuneyard.core.sandbox.process import Sandbox

sandbox = Sandbox()
pid = sandbox.call(os.getpid, seconds=5)
sandbox.between = lambda: print(pid, flush=True)
sandbox.call(time.sleep, 100, seconds=5)
"""


def test_it_dies_with_its_parent_in_the_middle_of_a_call():
    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with subprocess.Popen([sys.executable, "-c", _PARENT], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_until(has_ended, 30)
