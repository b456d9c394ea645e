"""A rank's process: its logging, and turning however it ends into one event."""

import ctypes
import faulthandler
import logging
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tuneyard.core import runs
from tuneyard.core.launch.metering import status_path
from tuneyard.core.launch.watchdog import Pulse
from tuneyard.core.redaction import RedactedStream
from tuneyard.core.runs import Outcome, RunRequest, Stopped

from ..jobs import run_job
from ..runtime.failures import describe_failure
from ..runtime.fallbacks import fast_paths
from ..runtime.limits import limiter
from ..runtime.reporting import Reporter
from ..runtime.stopping import StopRequested

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1


def be_rank(scratch: Path) -> NoReturn:
    """The whole life of a rank, whether it was forked or started cold."""
    name_process(f"rank-{os.environ['RANK']}")
    threading.Thread(target=_die_with_launcher, args=(int(os.environ[runs.LIFELINE_FD]),), daemon=True).start()
    pulse = Pulse(threading.main_thread())
    threading.Thread(target=pulse.send_to, args=(int(os.environ[runs.PULSE_FD]),), daemon=True).start()
    faulthandler.register(signal.SIGUSR1, file=2)
    request = RunRequest.model_validate_json((scratch / "request.json").read_bytes())
    status = run_rank(request, scratch, int(os.environ[runs.EVENTS_FD]))
    with suppress(OSError):  # The log's disk may be full.
        sys.stdout.flush()
        sys.stderr.flush()
    # A normal exit would tear the process group down, which blocks when a peer is gone.
    os._exit(status)


def name_process(name: str) -> None:
    """For `top`, as a forked process has its parent's command line."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _die_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def run_rank(request: RunRequest, scratch: Path, events_fd: int) -> int:
    """Do this rank's part of the request, and return the process's exit status."""
    rank = int(os.environ["RANK"])
    redact_output(request.hub_token)
    configure_libraries(request.device)
    configure_logging(rank)
    reporter = Reporter(events_fd, is_main=rank == 0, warnings=request.warnings)
    fast_paths.begin(request.avoid, reporter.warn)
    outcome: Outcome
    try:
        if request.limits is not None:
            limiter.begin(request.limits, status_path(scratch, int(os.environ["LOCAL_RANK"])))
        outcome = run_job(request, scratch, reporter)
    except StopRequested:
        outcome = Stopped()
    except Exception as error:
        failure = describe_failure(error)
        log.exception("The run failed (%s): %s", failure.code, failure.message)
        reporter.send(fast_paths.with_fallback(failure, error))
        return 1
    if rank == 0:
        reporter.send(outcome)
    return 0


def redact_output(token: str | None = None) -> None:
    """Before any library makes its log handlers. Both streams go to the job's log."""
    secrets = {**os.environ, "UPLOAD_TOKEN": token or ""}
    sys.stdout, sys.stderr = RedactedStream(sys.stdout, secrets), RedactedStream(sys.stderr, secrets)


def configure_libraries(device: str) -> None:
    os.environ["DS_ACCELERATOR"] = device
    # Or asking whether there is a GPU, as many imports do, would start CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # The hub's client would make a request of its own for this, and count it against a rate limit.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Preparation has threads of its own. The tokenizers library would use every core, whatever the operator has set.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Progress bars would fill the log with carriage returns.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def configure_logging(rank: int) -> None:
    handler = logging.StreamHandler()
    prefix = f"[rank {rank}] " if rank else ""
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("tuneyard")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.ERROR if rank else logging.INFO)
    # Notices from one library to another, about which a user can do nothing.
    warnings.simplefilter("ignore", FutureWarning)
