"""Running the real trainer on real ranks, forked from a server that has already imported the libraries."""

import json
import os
import signal
import sys
import tempfile
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from tests.support.forking import FORKS
from tests.support.rows import merged, read_jsonl
from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode
from tuneyard.core.settings import CacheSettings
from tuneyard.core.spec.parsing import parse_spec

_SECONDS = 400


@dataclass
class Run:
    output: Path
    outcome: runs.Outcome | None
    warnings: list[runs.JobWarning] = field(default_factory=list)
    progress: list[runs.Progress] = field(default_factory=list)

    @property
    def log(self):
        return (self.output / runs.LOG).read_text()

    @property
    def failure(self):
        assert isinstance(self.outcome, runs.Failed), self.log
        return self.outcome.failure

    @property
    def summary(self):
        return self.outcome.summary

    def rows(self, kind="train"):
        return [row for row in read_jsonl(self.output / runs.METRICS) if row["kind"] == kind]

    def column(self, name, kind="train"):
        return [row[name] for row in self.rows(kind)]

    def json(self, name):
        return json.loads((self.output / name).read_text())

    def model(self, **options):
        from tests.support.models import load_published

        return load_published(self.output / runs.MODEL, **options)


def tiny_spec(model, data, **changes):
    """A high rate, so that errors show, and an eps that keeps Adam from magnifying rounding in zero gradients."""
    base = {
        "model": str(model),
        "data": {"train": str(data), "shuffle": False},
        "training": {"epochs": 1, "batch_size": 5, "learning_rate": 3e-3}
        | {"eps": 1e-4, "weight_decay": 0.1, "warmup_ratio": 0.3},
    }
    return merged(base, changes)


def train(document, output, *, before=None, must_finish=True, plots=False, avoid=()):
    """Train, and then export. `before` is a picklable function that each process calls first, to plant a fault.

    Drawing takes as long as all the rest of a tiny run, so it is left out unless the test looks at the `plots`.
    """
    request = request_for(document, output).model_copy(update={"avoid": list(avoid)})
    run = run_stage(request, before=before, plots=plots)
    if isinstance(run.outcome, runs.Finished):
        exported = run_stage(request.to_export(run.warnings), before=before, plots=plots)
        run = Run(output, exported.outcome, run.warnings + exported.warnings, run.progress)
    assert not must_finish or isinstance(run.outcome, runs.Finished), run.log
    return run


def request_for(document, output, stage=runs.Stage.RUN):
    spec = parse_spec(document)
    names = [*spec.model_names, *spec.data_files]
    return runs.RunRequest(
        stage=stage,
        spec=spec,
        output=output,
        locations={name: Path(name) for name in names if name.startswith("/")},
        cache=CacheSettings(folder=output.parent / "cache", cores=1),
    )


def run_stage(request, *, before=None, plots=False):
    request.output.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            FORKS.Process(target=_rank, args=(request, Path(scratch), rank, before, plots))
            for rank in range(request.ranks)
        ]
        _run_all(ranks)
        events = [runs.RUN_EVENT.validate_python(event) for event in read_jsonl(Path(scratch, "events"))]
    outcomes = [event for event in events if isinstance(event, runs.Outcome)]
    causes = [
        each for each in outcomes if isinstance(each, runs.Failed) and each.failure.code != ErrorCode.TRAINER_CRASHED
    ]
    warnings = [event.warning for event in events if isinstance(event, runs.Warned)]
    progress = [event.progress for event in events if isinstance(event, runs.Advanced)]
    return Run(request.output, next(iter(causes or outcomes), None), warnings, progress)


def _run_all(ranks):
    try:
        for process in ranks:
            process.start()
        while (alive := [each for each in ranks if each.exitcode is None]) and not any(each.exitcode for each in ranks):
            assert wait([process.sentinel for process in alive], _SECONDS), "the ranks hang"
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _rank(request, scratch, rank, before, plots):
    from tuneyard.trainer.metrics import plots as drawing
    from tuneyard.trainer.process.rank import run_rank

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(request.ranks), GLOO_SOCKET_IFNAME="lo")
    log, events = (
        os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for path in (request.output / runs.LOG, scratch / "events")
    )
    os.dup2(log, 1)
    os.dup2(log, 2)
    if not plots:
        drawing.plots_of = lambda rows: {}
    if before is not None:
        before()
    status = run_rank(request, scratch, events)
    sys.stderr.flush()
    os._exit(status)


def signal_when(phase, step, number=signal.SIGTERM, rank=0):
    """For `before`, through `functools.partial`: one rank signals itself on reaching a phase at a step."""
    from tuneyard.trainer.runtime.reporting import Reporter

    advance = Reporter.advance

    def advance_and_signal(self, reached, **changes):
        advance(self, reached, **changes)
        if (reached, self._progress.step, int(os.environ["RANK"])) == (phase, step, rank):
            os.kill(os.getpid(), number)

    Reporter.advance = advance_and_signal
