"""A job of the kind `evaluate`."""

from pathlib import Path

from tuneyard.core.runs import Finished, RunRequest
from tuneyard.core.spec import Stage

from ...runtime.libraries import import_training, importing
from ...runtime.reporting import Reporter


def run(request: RunRequest, scratch: Path, reporter: Reporter) -> Finished:
    # Imported late, as for training.
    if request.stage is Stage.PREPARE:
        with importing():
            from .prepare import prepare_evaluation

        prepare_evaluation(request, reporter, writes=True)
        return Finished()
    import_training()
    from .scoring import score

    return Finished(summary=score(request, scratch, reporter))
