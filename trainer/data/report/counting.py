"""Counting rows while they are read."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from tuneyard.reading.records import IGNORED_COLUMN, Note
from tuneyard.reading.report import FileReport

from ...runtime.limits import limiter
from ..examples import Examples
from .counts import RowGroup, SplitReport

_MAX_GROUPS = 1000
_MAX_COLUMNS = 100

Groups = dict[tuple[int, Note], list[int]]


class RowCounter:
    """Files go by their number until a report is handed out, so a cached one also serves a renamed file."""

    def __init__(self) -> None:
        self.files: dict[int, FileReport] = {}
        self.shapes: Counter[str] = Counter()
        self.end_ids: set[int] = set()
        self.past_max_examples = 0
        self.tail_tokens: int | None = None
        self._dropped: Groups = {}
        self._noted: Groups = {}

    def drop(self, file: int, line: int, note: Note) -> None:
        _add(self._dropped, file, line, note)

    def note(self, file: int, line: int, notes: Iterable[Note]) -> None:
        for note in dict.fromkeys(notes):
            if note.reason != IGNORED_COLUMN:
                _add(self._noted, file, line, note)
            elif note.message not in (names := self.files[file].ignored_columns) and len(names) < _MAX_COLUMNS:
                names.append(note.message)

    def leave_unused(self, file: int, line: int) -> None:
        self.past_max_examples += 1
        report = self.files[file]
        report.first_unused = min(line, report.first_unused or line)

    def group(self, examples: Examples, note: Note) -> list[RowGroup]:
        """Each line once, however many examples came from it."""
        files, lines = examples.column("file"), examples.column("line")
        groups: Groups = {}
        for file in np.unique(files).tolist():
            groups[file, note] = np.unique(lines[files == file]).tolist()
            limiter.note_step()
        return self._listed(groups)

    def rows_report(self) -> SplitReport:
        dropped = self._listed(self._dropped)
        return SplitReport(
            rows=sum(file.rows for file in self.files.values()),
            dropped=sum(len(group.lines) for group in dropped),
            invalid=sum(len(group.lines) for group in dropped if group.reason == "invalid"),
            past_max_examples=self.past_max_examples,
            tail_tokens=self.tail_tokens,
            shapes=dict(self.shapes),
            files=list(self.files.values()),
            dropped_rows=dropped,
            noted_rows=self._listed(self._noted),
        )

    def with_examples(self, report: SplitReport, epoch: Examples, distinct: Examples | None = None) -> SplitReport:
        """`distinct` are the examples without the repeats that weights ask for."""
        report.examples = len(epoch)
        report.tokens = int(epoch.lengths.sum())
        report.supervised_tokens = int(epoch.target_counts.sum())

        examples = epoch if distinct is None else distinct
        cut = np.flatnonzero(examples.column("full_length") > examples.lengths)
        report.truncated = len(cut)
        if report.truncated:
            message = f"cut at {examples.lengths.max():,} tokens, losing the end; raise or remove data.max_length"
            report.truncated_rows = self.group(examples.subset(cut), Note("too_long", message))

        repeated = np.ones(len(examples.group_starts), dtype=bool)
        repeated[np.unique(examples.group_digests(), return_index=True)[1]] = False
        report.duplicates = int(repeated.sum())
        again = examples.subset(np.flatnonzero(repeated[examples.group_numbers]))
        report.duplicate_rows = self.group(again, Note("duplicate", "the same as an earlier example"))
        return report

    def _listed(self, groups: Groups) -> list[RowGroup]:
        return [
            RowGroup(source=str(file), reason=reason, message=message, unit=self.files[file].unit, lines=lines)
            for (file, (reason, message)), lines in groups.items()
        ]


def _add(groups: Groups, file: int, line: int, note: Note) -> None:
    # Messages can quote a row, so a large faulty file could otherwise have as many groups as rows.
    if len(groups) >= _MAX_GROUPS and (file, note) not in groups:
        note = Note(note.reason, "further rows of this kind; fix the earlier ones to see their details")
    groups.setdefault((file, note), []).append(line)
