"""A job of the kind `serve`."""

import os
from pathlib import Path

from tuneyard.core import runs
from tuneyard.core.runs import Finished, RunRequest

from ...runtime.libraries import import_training
from ...runtime.reporting import Reporter
from .line import Line


def run(request: RunRequest, scratch: Path, reporter: Reporter) -> Finished:
    line = Line(int(os.environ[runs.LISTENER_FD]))
    import_training()
    from .serving import Server

    Server(request, line, reporter).run()
    return Finished()
