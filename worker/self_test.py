"""Trying the GPUs before any job does."""

import os
import subprocess
import sys
from collections.abc import Sequence

from tuneyard.core.hardware import Gpu
from tuneyard.core.settings import Settings
from tuneyard.core.workers import SetAside, SetAsideCode
from tuneyard.worker.environment import rank_environment

_SECONDS = 100


def find_gpu_fault(gpus: Sequence[Gpu], settings: Settings) -> SetAside | None:
    """In a process of its own, since a broken driver can hang or crash whoever calls it."""
    if not gpus:
        return None
    command = [
        sys.executable,
        "-P",
        "-m",
        "tuneyard.trainer.self_test",
        *(f"cuda:{index}" for index in range(len(gpus))),
    ]
    environment = rank_environment(os.environ, settings.pass_env)
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in gpus)
    try:
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_SECONDS} s"
    else:
        if done.returncode == 0:
            return None
        cause = done.stderr.strip().rpartition("\n")[2][:300] or f"exit status {done.returncode}"
    message = (
        f"Its GPUs failed their self-test ({cause}). Repair the driver or torch, or leave the GPU out of "
        "CUDA_VISIBLE_DEVICES, then restart the worker."
    )
    return SetAside(code=SetAsideCode.SELF_TEST_FAILED, message=message)
