"""Graders from the text of a spec, and their grades."""

from tests.support.jobs import spec
from tuneyard.grading.panel import Panel
from tuneyard.grading.samples import Question, Sample


def graded_by(*graders):
    """The keys that give a spec these graders."""
    return {"data": {"train": {"dataset": "a/b"}, "eval": {"dataset": "a/c"}}, "evaluation": {"graders": list(graders)}}


def panel(*graders, endpoints=None):
    return Panel(spec(**graded_by(*graders)).evaluation.graders, endpoints or {})


def sample(answer, expected=None, calls=(), **item):
    return Sample(Question([{"role": "user", "content": "Well?"}], expected, list(calls), item), answer)


def grades(grader, samples, endpoints=None):
    with panel(grader, endpoints=endpoints) as graders:
        return [grade for each in graders.grade(samples) for grade in each.values()]


def scores(grader, samples, endpoints=None):
    return [each.score for each in grades(grader, samples, endpoints)]
