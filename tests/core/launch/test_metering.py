"""What counts against the limits on preparation, in small processes that act as a rank."""

import subprocess
import sys
import time

import pytest

from tuneyard.core.errors import ErrorCode
from tuneyard.core.launch.metering import Meter
from tuneyard.core.settings import Settings

pytestmark = pytest.mark.slow

LIMITS = Settings(preparation_memory_gib=0.05).preparation_limits.model_copy(
    update={"seconds": 1.2, "step_seconds": 0.5}
)
RANK = """
import mmap, os, sys, time
from pathlib import Path
from tuneyard.core.launch.metering import Activity
from tuneyard.core.settings import PreparationLimits
from tuneyard.trainer.runtime.limits import limiter

def compute(seconds, each=lambda: None):
    end = time.process_time() + seconds
    while time.process_time() < end:
        each()

libraries = b"x" * 100_000_000
limiter.begin(PreparationLimits.model_validate_json(sys.argv[2]), Path(sys.argv[1]))
with limiter.doing(Activity.DATA):
    exec(sys.argv[3])
    time.sleep(0.1)
bytes(3 << 30)  # The kernel's limit has ended too.
"""


def failure_of(work, folder):
    command = [sys.executable, "-c", RANK, folder / "status", LIMITS.model_dump_json(), work]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE) as rank:
        meter = Meter(rank.pid, folder / "status", LIMITS)
        while rank.poll() is None:
            if failure := meter.excess():
                rank.kill()
                return failure
            time.sleep(0.02)
    assert rank.returncode == 0
    return None


HONEST = """
with limiter.doing(Activity.FILES), open("examples", "w+b") as file:
    file.truncate(100_000_000)
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    assert not any(mapped[::4096])
reserved = mmap.mmap(-1, 1 << 40, mmap.MAP_PRIVATE, prot=0)
with limiter.doing(Activity.UNLIMITED):
    download = b"x" * 100_000_000
with limiter.doing(Activity.FILES):
    compute(1.3)
if not (child := os.fork()):
    time.sleep(1.2)
    os._exit(0)
os.waitpid(child, 0)
compute(0.6, limiter.note_step)
"""


def test_libraries_mapped_files_downloads_hashing_and_waiting_do_not_count(tmp_path):
    assert failure_of(HONEST, tmp_path) is None


@pytest.mark.parametrize(
    ("work", "code", "setting"),
    [
        ("rows = b'x' * 100_000_000; time.sleep(30)", ErrorCode.DATA_INVALID, "MEMORY_GIB"),
        ("rows = os.fork() or b'x' * 100_000_000; os.read(0, 1)", ErrorCode.DATA_INVALID, "MEMORY_GIB"),
        ("compute(30, limiter.note_step)", ErrorCode.DATA_INVALID, "SECONDS"),
        ("with limiter.rendering(): compute(30)", ErrorCode.INVALID_SPEC, "STEP_SECONDS"),
    ],
)
def test_each_limit_is_named(tmp_path, work, code, setting):
    failure = failure_of(work, tmp_path)
    assert failure.code is code
    assert failure.message.endswith(f"TUNEYARD_PREPARATION_{setting}.")
