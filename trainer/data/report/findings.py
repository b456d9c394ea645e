"""Turning the report into warnings, or into the error that stops a job."""

from collections.abc import Sequence

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.runs import JobWarning, WarningCode
from tuneyard.core.spec import Spec
from tuneyard.core.text import printable
from tuneyard.reading.records import UNREAD_KEY, WRONG_KIND, ZERO_WEIGHT
from tuneyard.reading.report import counted

from .counts import DataReport, RowGroup, SourceReport, SplitReport, describe_groups


def _splits(report: DataReport) -> list[SplitReport]:
    return [report] if report.eval is None else [report, report.eval]


def has_chats(report: DataReport) -> bool:
    return any(split.shapes.get("chat") for split in _splits(report))


def for_user(stored: DataReport, names: Sequence[str], sources: Sequence[str], warnings: Sequence[str]) -> DataReport:
    """A copy with its warnings, and with each file's name, or its source's, in place of its number."""
    report = stored.model_copy(deep=True)
    report.warnings = list(warnings)
    for split in _splits(report):
        for _, value in split:
            for entry in value if isinstance(value, list) else []:
                if not isinstance(entry, str):
                    entry.source = (sources if isinstance(entry, SourceReport) else names)[int(entry.source)]
        of_files = [f"{file.source} {warning}." for file in split.files for warning in file.warnings]
        report.warnings += of_files[:10] + describe_groups("", split.noted_rows)
        if len(of_files) > 10:
            report.warnings.append(f"data_report.json has {len(of_files) - 10:,} more warnings about files.")
        if split.tail_tokens == 1:
            report.warnings.append("One token is left after the last block. It has no target, so it is not used.")
        report.warnings += [f"{each.source} gives no example." for each in split.mix if not each.examples][:10]
    if len(report.shapes) > 1:
        mixed = ", ".join(f"{shape}: {count:,}" for shape, count in report.shapes.items())
        report.warnings.append(f"The training rows are of several shapes ({mixed}).")
    if report.overlap:
        report.warnings.append(
            f"The training data also holds {counted(report.overlap, 'evaluation example')}, which flatters the "
            f"evaluation. See {report.overlap_rows[0].describe()}."
        )
    return report


def job_warnings(report: DataReport, of_template: Sequence[str]) -> list[JobWarning]:
    found = []
    splits = {"data.train": report, "the evaluation data": report.eval, "the calibration data": report.calibration}
    for name, split in splits.items():
        if split is not None and split.dropped:
            found.append((WarningCode.ROWS_DROPPED, _loss("Dropped", split.dropped, split, name, split.dropped_rows)))
        if split is not None and split.truncated:
            found.append((WarningCode.ROWS_CUT, _loss("Cut", split.truncated, split, name, split.truncated_rows)))
    found += [
        (WarningCode.CHAT_TEMPLATE if each in of_template else WarningCode.DATA, each) for each in report.warnings
    ]
    return [JobWarning(code=code, message=printable(message)) for code, message in found]


def _loss(what: str, count: int, split: SplitReport, name: str, groups: Sequence[RowGroup]) -> str:
    largest_first = sorted(groups, key=lambda group: -len(group.lines))
    causes = " ".join(f"{line}." for line in describe_groups("", largest_first, limit=2))
    return f"{what} {count:,} of {counted(split.rows - split.past_max_examples, 'row')} of {name}. {causes}"


def fatal_error(report: DataReport, spec: Spec) -> RunError | None:
    if wrong := [group for split in _splits(report) for group in split.dropped_rows if group.reason == WRONG_KIND]:
        count = counted(sum(len(group.lines) for group in wrong), "row")
        return _error(ErrorCode.DATA_INVALID, f'The loss "{spec.loss.type}" cannot learn from {count}.', wrong)
    if unread := [group for split in _splits(report) for group in split.dropped_rows if group.reason == UNREAD_KEY]:
        count = counted(sum(len(group.lines) for group in unread), "row")
        return _error(
            ErrorCode.DATA_INVALID, f"In {count}, a key that could change what is learned is not used.", unread
        )
    invalid = [group for split in _splits(report) for group in split.dropped_rows if group.reason == "invalid"]
    if invalid and not spec.data.skip_invalid_rows:
        count = counted(sum(len(group.lines) for group in invalid), "row")
        advice = "Fix them, or set data.skip_invalid_rows to go on without them." if report.examples else ""
        return _error(ErrorCode.DATA_INVALID, f"{count} cannot be used.", invalid, advice)
    for name, split in zip(("data.train", "data.eval"), _splits(report), strict=False):
        if not split.rows:
            names = ", ".join(file.source for file in split.files[:5])
            return _error(ErrorCode.NO_TARGETS, f"{name} has no rows ({names}). Check that it is the right data.")
        if not split.examples:
            headline = f"No row of {name} has a token to learn from or to score."
            return _error(ErrorCode.NO_TARGETS, headline, split.dropped_rows, "" if split.dropped else "Add more text.")
        lost = [group for group in split.dropped_rows if group.reason != ZERO_WEIGHT]
        lost_rows = sum(len(group.lines) for group in lost)
        wanted_rows = split.rows - split.past_max_examples - (split.dropped - lost_rows)
        if lost_rows > spec.data.max_dropped_fraction * wanted_rows:
            headline = f"{name} would lose {lost_rows:,} of {counted(wanted_rows, 'row')}."
            advice = "Fix them, or raise data.max_dropped_fraction to go on without them; 1 allows any share."
            return _error(ErrorCode.DATA_INVALID, headline, lost, advice)
    if spec.data.eval_fraction and report.eval is None:
        return _error(
            ErrorCode.DATA_INVALID,
            "data.eval_fraction needs at least two examples, one for each side, and there is only one. Add data, or "
            "remove data.eval_fraction.",
        )
    return None


def _error(code: ErrorCode, headline: str, groups: Sequence[RowGroup] = (), advice: str = "") -> RunError:
    lines = [headline, *(f"- {line}" for line in describe_groups("", groups)), advice]
    return RunError(code, "\n".join(printable(line) for line in lines if line))
