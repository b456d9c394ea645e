"""Grading for a run that cannot go on without the grades."""

from collections.abc import Callable, Sequence

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.grading.panel import Panel
from tuneyard.grading.samples import Grade, Sample

from ..runtime.ranks import Ranks
from ..runtime.stopping import StopRequested

Grades = list[dict[str, Grade]]


def grade_on_main(
    panel: Panel, samples: Sequence[Sample], ranks: Ranks, between: Callable[[], None], *, needed: Sequence[str]
) -> Grades:
    """An outage of a grader that is `needed` makes the job wait. That, or a stop, is raised on all ranks."""

    def grade() -> Grades | Exception:
        try:
            return _without_outage(panel, samples, between, needed)
        except (StopRequested, RunError) as error:
            return error

    if isinstance(result := ranks.from_main(grade), Exception):
        raise result
    return result


def _without_outage(
    panel: Panel, samples: Sequence[Sample], between: Callable[[], None], needed: Sequence[str]
) -> Grades:
    """An endpoint may always fail on some sample, and waiting would then never end. So those are tried once more,
    followed by one that it has graded. If it grades that again, it is up."""
    grades = panel.grade(samples, between)
    for name in needed:
        if not (failed := [number for number, each in enumerate(grades) if each[name].is_outage]):
            continue
        verdict = grades[failed[0]][name]
        if graded := [number for number, each in enumerate(grades) if each[name].score is not None]:
            again = panel.grade([samples[number] for number in failed], between)
            for number, each in zip(failed, again, strict=True):
                grades[number][name] = each[name]
            verdict = panel.grade([samples[graded[0]]], between)[0][name]
        if verdict.is_outage:
            message = f"The grader {name} is out of reach, and the run can go on once it answers. {verdict.error}"
            raise RunError(ErrorCode.GRADER_UNREACHABLE, message)
    return grades
