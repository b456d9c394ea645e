"""One rank of a run. `RankGroup` starts it with a scratch folder that holds the request."""

import os
import signal
import sys
import threading
from pathlib import Path

from tuneyard.core import runs


def _die_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    threading.Thread(target=_die_with_launcher, args=(int(os.environ[runs.LIFELINE_FD]),), daemon=True).start()
    scratch = Path(sys.argv[1])
    request = runs.RunRequest.model_validate_json((scratch / "request.json").read_bytes())

    from tuneyard.trainer.process import run_rank

    status = run_rank(request, scratch, int(os.environ[runs.EVENTS_FD]))
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit would tear the process group down, which blocks when a peer is gone.
    os._exit(status)


if __name__ == "__main__":
    main()
