"""Sweeps whose members' workers are played by the test."""

import json

from tests.support.jobs import as_holder, release, run
from tests.support.stored import start_with_outputs
from tuneyard.core import runs
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.sweep_request import SweepRequest
from tuneyard.grading.intervals import mean_interval

SPEC = {"model": "a/b", "data": {"train": {"dataset": "a/b"}, "eval_fraction": 0.1}}
DPO = SPEC | {"loss": {"type": "dpo"}}
TIDY = {"type": "regex", "name": "tidy", "pattern": "a", "weight": 0.5}
GRPO = SPEC | {"loss": {"type": "grpo", "rewards": [{"type": "math", "name": "hit"}, TIDY]}}


def body(members=3, **changes):
    return {"spec": SPEC, "vary": {"training.seed": list(range(members))}} | changes


def submit(store, members=3, key=None, check_queue=lambda _: None, **changes):
    request = SweepRequest.parse(body(members, **changes))
    return store.submit_sweep(request, request.members(), key, "default", check_queue)


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def data_report(targets, preferences=None):
    return {runs.DATA_REPORT: json.dumps({"eval": {"supervised_tokens": targets, "preferences": preferences}})}


def begin(store, storage, scratch, job_id, files):
    run(store, job_id, runs.Finished())
    start_with_outputs(store, storage, job_id, files, scratch)


def advance(store, job_id, **progress):
    advanced = runs.Advanced(phase=runs.Phase.TRAINING, progress=runs.Progress(**progress))
    as_holder(store, job_id, transitions.publish, advanced=advanced)


def finish(
    store, storage, scratch, job_id, loss, *, grades=None, targets=100, first_line=1, preferences=None, **figures
):
    """`loss` is the export's, and the last step's is its opposite in rank.

    `grades` are those of the grader `hit`, or several graders' by name. A grade of None is a failure.
    """
    files, scores = data_report(targets, preferences), {}
    if grades is not None:
        grades = grades if isinstance(grades, dict) else {"hit": grades}
        files[runs.PREDICTIONS] = as_lines(
            {"source": "a", "line": line, "scores": dict(zip(grades, row, strict=True))}
            for line, row in enumerate(zip(*grades.values(), strict=True), first_line)
        )
        for name, own in grades.items():
            given = [each for each in own if each is not None]
            mean = sum(given) / len(given) if given else None
            scores[name] = runs.GraderScore(model=mean, count=len(given), failed=0, interval=mean_interval(given))
    begin(store, storage, scratch, job_id, files)
    opposite = None if loss is None else 10 - loss
    advance(store, job_id, step=10, total_steps=10, eval_loss=opposite)
    others = dict.fromkeys(("eval_objective", "eval_perplexity", "eval_accuracy", "eval_entropy"), 1)
    summary = runs.Summary.of_evaluation(runs.Scores(step=5, eval_loss=loss, **others | figures), 1)
    summary.scores, summary.final_eval = scores, runs.Scores(step=10, eval_loss=opposite, **others)
    return release(store, job_id, runs.Finished(summary=summary))
