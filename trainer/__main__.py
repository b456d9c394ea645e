"""One rank of a run. `RankGroup` starts it with a scratch folder that holds the request."""

import faulthandler
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tuneyard.core import runs
from tuneyard.core.watchdog import Pulse


def _die_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    threading.Thread(target=_die_with_launcher, args=(int(os.environ[runs.LIFELINE_FD]),), daemon=True).start()
    pulse = Pulse(threading.main_thread())
    threading.Thread(target=pulse.send_to, args=(int(os.environ[runs.PULSE_FD]),), daemon=True).start()
    faulthandler.register(signal.SIGUSR1)
    scratch = Path(sys.argv[1])
    request = runs.RunRequest.model_validate_json((scratch / "request.json").read_bytes())

    from tuneyard.trainer.process import run_rank

    status = run_rank(request, scratch, int(os.environ[runs.EVENTS_FD]))
    with suppress(OSError):  # The log's disk may be full.
        sys.stdout.flush()
        sys.stderr.flush()
    # A normal exit would tear the process group down, which blocks when a peer is gone.
    os._exit(status)


if __name__ == "__main__":
    main()
