"""What a job says of its grades at the end: the files, the table and the warnings."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from tuneyard.core import runs
from tuneyard.core.files import replacing, write_atomically
from tuneyard.core.runs import GraderScore, WarningCode
from tuneyard.grading import summarising
from tuneyard.grading.summarising import GradedSet

from ..runtime.reporting import Reporter

log = logging.getLogger(__name__)

_NOTABLE_SHARE_CUT_OFF = 0.1


def write_results(
    model: GradedSet | None, base: GradedSet | None, output: Path, reporter: Reporter
) -> dict[str, GraderScore]:
    if model is None:
        return {}
    if base is not None and base.questions != model.questions:  # An upgrade in mid-run may choose others.
        base = None
    report = summarising.report(model, base)
    with replacing(output / runs.PREDICTIONS) as file:
        file.writelines(f"{row.model_dump_json()}\n".encode() for row in summarising.predictions(model, base))
    write_atomically(output / runs.GRADING_REPORT, report.model_dump_json(indent=2))
    scores = {name: each.score for name, each in report.graders.items()}
    log.info("Graded on held-out data, with 95%% intervals:\n%s", "\n".join(score_table(scores)))
    for code, message in _warnings(model, scores):
        reporter.warn(code, message)
    return scores


def score_table(scores: Mapping[str, GraderScore]) -> list[str]:
    """In Markdown, which reads as well in a log."""
    has_base = any(each.base is not None for each in scores.values())
    rows = [["Grader", *["Base model"] * has_base, "This model", "Examples"]]
    rows.append(["---"] * len(rows[0]))
    for name, each in scores.items():
        count = f"{each.count:,}" + (f", and {each.failed:,} on which it failed" if each.failed else "")
        rows.append([f"`{name}`", *[each.describe(base=True)] * has_base, each.describe(), count])
    return [f"| {' | '.join(row)} |" for row in rows]


def _warnings(model: GradedSet, scores: Mapping[str, GraderScore]) -> Iterator[tuple[WarningCode, str]]:
    for name, each in scores.items():
        if each.failed:
            error = next(grade.error for grade in model.grades(name) if grade.score is None)
            counted = f"{each.failed:,} of {len(model.answers):,} answers"
            yield WarningCode.GRADING, f"The grader {name} failed on {counted}, which its score leaves out. {error}"
        if each.gain_interval is not None and each.gain_interval[1] < 0:
            message = f"By {name} the export scores {each.model:.3f}, which is less than the base's {each.base:.3f}."
            yield WarningCode.SCORE_FELL, f"{message} {runs.PREDICTIONS} has their answers side by side."
    if model.cut_off > _NOTABLE_SHARE_CUT_OFF * len(model.answers):
        counted = f"{model.cut_off:,} of {len(model.answers):,} graded answers"
        remedy = "Train for longer, or if they should be this long, raise evaluation.max_answer_tokens."
        yield WarningCode.GRADING, f"{counted} had not ended after {model.max_answer_tokens:,} tokens. {remedy}"
