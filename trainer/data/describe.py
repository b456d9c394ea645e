"""The data part of `tuneyard check`."""

import numpy as np
from rich.console import Console
from rich.text import Text

from tuneyard.core.text import printable
from tuneyard.reading.report import counted

from .examples import Examples
from .prepare import PreparedData
from .report.counts import Preview, SplitReport, describe_groups

_BINS = 8
_BAR_WIDTH = 36


def print_data(console: Console, data: PreparedData) -> None:
    report = data.report
    _print_split(console, "Training data", report)
    if report.eval is not None:
        _print_split(console, "Evaluation data", report.eval)
        _print(console, f"Overlap with the training data: {counted(report.overlap, 'example')}")
        _print(console, *describe_groups("Overlap", report.overlap_rows))
    if report.calibration is not None:
        _print_split(console, "Calibration data", report.calibration)
    _heading(console, f"Lengths of the training examples, in tokens (the limit is {report.max_length:,})")
    _print(console, *_histogram(data.train))

    _heading(console, "Examples, with the trained tokens between [[ and ]]")
    for preview in report.previews:
        size = f"{counted(preview.tokens, 'token')}, {counted(preview.targets, 'target')}"
        answer = f", {preview.answer}" if preview.answer else ""
        _print(console, f"{preview.source}, {preview.unit} {preview.line}{answer}: {size}", style="dim")
        console.print(_highlighted(preview), end="\n\n", soft_wrap=True)


def _heading(console: Console, title: str) -> None:
    console.print(Text(f"\n{title}", style="bold"))


def _print(console: Console, *lines: str, style: str = "") -> None:
    for line in lines:
        console.print(Text(f"  {printable(line)}", style=style), soft_wrap=True)


def _print_split(console: Console, title: str, split: SplitReport) -> None:
    _heading(console, title)
    for file in split.files[:5]:
        form = ", ".join(filter(None, (file.format, file.encoding)))
        unread = f"; not read: {', '.join(file.ignored_columns[:10])}" if file.ignored_columns else ""
        _print(console, f"{file.source}: {counted(file.rows, 'row')} ({form}{unread})")
    if len(split.files) > 5:
        _print(console, f"and {counted(len(split.files) - 5, 'more file')}")
    if mix := split.describe_mix():
        _print(console, "In an epoch:", *(f"  {line}" for line in mix))
    _print(console, split.counts(), *split.describe_preferences(), f"Duplicates: {split.duplicates:,}")
    _print(console, *describe_groups("Duplicate", split.duplicate_rows))
    _print(console, *split.problems(), style="yellow")


def _histogram(examples: Examples) -> list[str]:
    lengths = examples.lengths
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // _BINS + 1
    counts = np.bincount((lengths - shortest) // width).tolist()
    lines = []
    for number, count in enumerate(counts):
        low = shortest + number * width
        bar = "#" * -(-count * _BAR_WIDTH // max(counts))
        lines.append(f"{low:>7,} - {min(low + width - 1, longest):<7,} {bar:<{_BAR_WIDTH}} {count:,}")
    summary = f"Median {np.median(lengths):,.0f}, mean {lengths.mean():,.0f}, longest {longest:,}"
    uncut = int(examples.column("full_length").max())
    return [*lines, summary + (f" ({uncut:,} before cutting)" if uncut > longest else "")]


def _highlighted(preview: Preview) -> Text:
    text = Text()
    for piece in preview.pieces:
        shown = "\n".join(map(printable, piece.text.split("\n")))
        text.append(f"[[{shown}]]" if piece.is_target else shown, style="bold green" if piece.is_target else "")
    return text
