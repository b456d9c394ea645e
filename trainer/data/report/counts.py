"""The content of `data_report.json`: what became of every row."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from tuneyard.core.text import printable
from tuneyard.reading.report import FileReport, Unit, counted


class RowGroup(BaseModel):
    """Rows of one file with one thing in common."""

    source: str
    reason: str
    message: str
    unit: Unit
    """What `lines` counts, from 1: lines of text, or rows where a format has no lines."""
    lines: list[int]

    def describe(self, limit: int = 5) -> str:
        shown = ", ".join(map(str, self.lines[:limit]))
        more = f" and {len(self.lines) - limit:,} more" if len(self.lines) > limit else ""
        return f"{self.source}, {self.unit}{'s' if len(self.lines) > 1 else ''} {shown}{more}: {self.message}"


class SourceReport(BaseModel):
    """What an epoch takes from one entry of `data.train` or `data.eval`."""

    source: str
    weight: float
    examples: int
    tokens: int
    supervised_tokens: int


class PreviewSpan(BaseModel):
    text: str
    """The middle of a long one is left out."""
    is_target: bool


class Preview(BaseModel):
    """A training example as the model sees it."""

    source: str
    unit: Unit
    line: int
    tokens: int
    targets: int
    pieces: list[PreviewSpan]
    answer: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """In preference data: `chosen`, `rejected`, `desirable` or `undesirable`."""


class SplitReport(BaseModel):
    """With one example per row and no weights, `rows` is `examples + dropped + held_out + past_max_examples`."""

    rows: int = 0
    examples: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    truncated: int = 0
    dropped: int = 0
    """Rows that gave no example, the invalid ones included."""
    invalid: int = 0
    held_out: int = 0
    past_max_examples: int = 0
    left_out_by_weight: int = 0
    """Of sources with a weight below 1."""
    duplicates: int = 0
    """Examples that repeat an earlier one. They are kept."""
    tail_tokens: int | None = None
    """With blocks, the tokens after the last full block."""
    preferences: dict[str, int] | None = Field(default=None, exclude_if=lambda value: value is None)
    """An epoch's `pairs` and those of them with `chosen_longer`, or its `desirable` and `undesirable` rows. Also the
    rows that are dropped as `identical`, `too_long` or for `different_prompts`."""
    shapes: dict[str, int] = {}
    mix: list[SourceReport] = []
    files: list[FileReport] = []
    truncated_rows: list[RowGroup] = []
    dropped_rows: list[RowGroup] = []
    held_out_rows: list[RowGroup] = []
    duplicate_rows: list[RowGroup] = []
    noted_rows: list[RowGroup] = []
    """Rows that are used, but perhaps not as their author meant."""

    def counts(self) -> str:
        line = (
            f"{counted(self.rows, 'row')}, {counted(self.examples, 'example')}, "
            f"{counted(self.tokens, 'token')} of which {self.supervised_tokens:,} are targets"
        )
        others = {
            "truncated": self.truncated,
            "dropped": self.dropped,
            "held out": self.held_out,
            "past max_examples": self.past_max_examples,
            "left out by weight": self.left_out_by_weight,
            "repeated": self.duplicates,
        }
        listed = ", ".join(f"{count:,} {what}" for what, count in others.items() if count)
        return f"{line}; {listed}" if listed else line

    def describe_preferences(self) -> list[str]:
        if not (counts := self.preferences) or not self.examples:
            return []
        if "pairs" not in counts:
            return [f"{counts['desirable']:,} desirable and {counts['undesirable']:,} undesirable answers"]
        share = counts["chosen_longer"] / counts["pairs"]
        return [f"{counted(counts['pairs'], 'pair')}, in {share:.0%} of which the chosen answer is the longer"]

    def describe_mix(self, limit: int = 20) -> list[str]:
        """Nothing for a single source that is taken as it is."""
        if not self.tokens or [each.weight for each in self.mix] == [1]:
            return []
        lines = [
            f"{each.source}{'' if each.weight == 1 else f' (weight {each.weight:g})'}: "
            f"{counted(each.examples, 'example')} ({each.examples / self.examples:.0%}), "
            f"{counted(each.tokens, 'token')} ({each.tokens / self.tokens:.0%}), "
            f"{counted(each.supervised_tokens, 'target')} ({each.supervised_tokens / self.supervised_tokens:.0%})"
            for each in self.mix[:limit]
        ]
        return lines + [f"and {counted(len(self.mix) - limit, 'more source')}"] * (len(self.mix) > limit)

    def problems(self) -> list[str]:
        return describe_groups("Dropped", self.dropped_rows) + describe_groups("Truncated", self.truncated_rows)


class DataReport(SplitReport):
    """The top-level counts are those of the training data."""

    format_version: Literal[2] = 2
    max_length: int
    eval: SplitReport | None = None
    calibration: SplitReport | None = Field(default=None, exclude_if=lambda value: value is None)
    """With `compression.calibration.data`."""
    overlap: int = 0
    """Evaluation examples that are also training examples."""
    overlap_rows: list[RowGroup] = []
    warnings: list[str] = []
    previews: list[Preview] = []

    def summary_lines(self) -> list[str]:
        lines = [f"Training data: {self.counts()}", *self.describe_preferences()]
        lines += [*self.describe_mix(), *self.problems()]
        for title, split in (("Evaluation", self.eval), ("Calibration", self.calibration)):
            if split is not None:
                lines += [f"{title} data: {split.counts()}", *split.problems()]
        return [printable(line) for line in lines]


def describe_groups(title: str, groups: Sequence[RowGroup], limit: int = 5) -> list[str]:
    prefix = f"{title}: " if title else ""
    lines = [prefix + group.describe() for group in groups[:limit]]
    if rest := sum(len(group.lines) for group in groups[limit:]):
        lines.append(f"{prefix}{counted(rest, 'more row')}, listed in data_report.json")
    return lines
