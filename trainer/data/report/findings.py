"""Turning the account of the rows into warnings, or into the reason why a job cannot start."""

from collections.abc import Sequence

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import Spec
from tuneyard.core.text import printable

from .counts import DataReport, RowGroup, SplitReport, counted, describe_groups


def _splits(report: DataReport) -> list[SplitReport]:
    return [report] if report.eval is None else [report, report.eval]


def has_chats(report: DataReport) -> bool:
    return any(split.shapes.get("chat") for split in _splits(report))


def for_user(stored: DataReport, names: Sequence[str], warnings: Sequence[str]) -> DataReport:
    """A copy with the files' names in place of their numbers, and with its warnings."""
    report = stored.model_copy(deep=True)
    report.warnings = list(warnings)
    for split in _splits(report):
        for _, value in split:
            for entry in value if isinstance(value, list) else []:
                if not isinstance(entry, str):
                    entry.source = names[int(entry.source)]
        of_files = [f"{file.source} {warning}." for file in split.files for warning in file.warnings]
        report.warnings += of_files[:10] + describe_groups("", split.noted_rows)
        if len(of_files) > 10:
            report.warnings.append(f"data_report.json has {len(of_files) - 10:,} more warnings about files.")
        if split.tail_tokens == 1:
            report.warnings.append("One token is left after the last block. It has no target, so it is not used.")
    if len(report.shapes) > 1:
        mixed = ", ".join(f"{shape}: {count:,}" for shape, count in report.shapes.items())
        report.warnings.append(f"The training rows are of several shapes ({mixed}).")
    if report.overlap:
        report.warnings.append(
            f"The training data also holds {counted(report.overlap, 'evaluation example')}, which flatters the "
            f"evaluation. See {report.overlap_rows[0].describe()}."
        )
    return report


def reason_to_stop(report: DataReport, spec: Spec) -> RunError | None:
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
