"""The data part of `tuneyard check`."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console
from rich.text import Text

from tuneyard.core.text import printable
from tuneyard.trainer.data.examples import Example, Examples
from tuneyard.trainer.data.prepare import PreparedData
from tuneyard.trainer.data.records import IGNORE_INDEX
from tuneyard.trainer.data.report import SplitReport, counted, describe_groups

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BINS = 8
_BAR_WIDTH = 36
_SHOWN_EXAMPLES = 3
_SHOWN_RUNS = 12
_SHOWN_CHARACTERS = 400


def print_data(console: Console, data: PreparedData, tokenizer: PreTrainedTokenizerBase) -> None:
    report = data.report
    _print_split(console, "Training data", report)
    if report.eval is not None:
        _print_split(console, "Evaluation data", report.eval)
        _print(console, f"Overlap with the training data: {counted(report.overlap, 'example')}")
        _print(console, *describe_groups("Overlap", report.overlap_rows))
    if report.calibration is not None:
        _print_split(console, "Calibration data", report.calibration)
    if report.warnings:
        _heading(console, "Warnings")
        _print(console, *report.warnings, style="yellow")
    _heading(console, f"Lengths of the training examples, in tokens (the limit is {report.max_length:,})")
    _print(console, *_histogram(data.train))

    _heading(console, "Examples, with the trained tokens between [[ and ]]")
    indices = np.unique(np.linspace(0, len(data.train) - 1, _SHOWN_EXAMPLES).astype(int)).tolist()
    files, lines = data.train.column("file"), data.train.column("line")
    for index, example in zip(indices, data.train.take(indices), strict=True):
        file = report.files[files[index]]
        size = f"{counted(len(example.input_ids), 'token')}, {counted(data.train.target_counts[index], 'target')}"
        _print(console, f"{file.source}, {file.unit} {lines[index]}: {size}", style="dim")
        console.print(_highlighted(example, tokenizer), end="\n\n", soft_wrap=True)


def _heading(console: Console, title: str) -> None:
    console.print(Text(f"\n{title}", style="bold"))


def _print(console: Console, *lines: str, style: str = "") -> None:
    for line in lines:
        console.print(Text(f"  {printable(line)}", style=style), soft_wrap=True)


def _print_split(console: Console, title: str, split: SplitReport) -> None:
    _heading(console, title)
    for file in split.files[:5]:
        form = ", ".join(filter(None, (file.format, file.encoding)))
        _print(console, f"{file.source}: {counted(file.rows, 'row')} ({form})")
    if len(split.files) > 5:
        _print(console, f"and {counted(len(split.files) - 5, 'more file')}")
    _print(console, split.counts(), f"Duplicates: {split.duplicates:,}")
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


def _highlighted(example: Example, tokenizer: PreTrainedTokenizerBase) -> Text:
    pairs = zip(example.input_ids.tolist(), (example.labels != IGNORE_INDEX).tolist(), strict=True)
    runs = [(trained, [token for token, _ in run]) for trained, run in groupby(pairs, key=lambda pair: pair[1])]
    text = Text()
    for trained, ids in runs[:_SHOWN_RUNS]:
        piece: str = tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        if len(piece) > _SHOWN_CHARACTERS:
            piece = f"{piece[: _SHOWN_CHARACTERS // 2]} (...) {piece[-_SHOWN_CHARACTERS // 2 :]}"
        piece = "\n".join(map(printable, piece.split("\n")))
        text.append(f"[[{piece}]]" if trained else piece, style="bold green" if trained else "")
    if len(runs) > _SHOWN_RUNS:
        text.append(" (...)")
    return text
