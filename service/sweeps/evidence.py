"""What a member's files say about its held-out examples."""

import math
import threading
from array import array
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json

from tuneyard.core import runs
from tuneyard.core.jobs.records import JobRecord
from tuneyard.core.spec import EvaluateSpec
from tuneyard.core.storage.outputs import Outputs
from tuneyard.grading.intervals import Interval, gain_interval

T = TypeVar("T")

_JUDGED = ("pairs", "desirable", "undesirable")
_MOST_KEPT = 4096
_MOST_GRADES_KEPT = 4_000_000


class _Grades(NamedTuple):
    examples: int  # A hash.
    # In the order of their sources and lines. NaN where the grader failed.
    scores: "array[float]"


class Evidence:
    """What it reads never changes within an attempt, and so is read once."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._known: dict[Hashable, Any] = {}
        self._grades_kept = 0
        self._lock = threading.Lock()

    def targets(self, job: JobRecord) -> int | None:
        """How many held-out tokens its losses are means over."""
        return self._held_out(job, "targets", lambda split: split["supervised_tokens"])

    def judged(self, job: JobRecord) -> int | None:
        """How many held-out pairs, or labelled rows, its preference accuracy is a share of."""
        return self._held_out(
            job, "judged", lambda split: sum(split["preferences"].get(name, 0) for name in _JUDGED) or None
        )

    def _held_out(self, job: JobRecord, what: str, count: Callable[[Any], int | None]) -> int | None:
        def read() -> int | None:
            if (file := self._outputs.open(job, runs.DATA_REPORT)) is None:
                return None
            with file.content as content:
                report = from_json(content.read())
            held_out = report if isinstance(job.spec, EvaluateSpec) else report["eval"]
            return count(held_out) if held_out else None

        return self._once((what, job.id, job.output), read)

    def examples(self, job: JobRecord, grader: str) -> int | None:
        """Equal for two jobs that were graded on the same examples."""
        grades = self._grades(job, grader)
        return None if grades is None else grades.examples

    def _grades(self, job: JobRecord, grader: str) -> _Grades | None:
        """Of a job that has succeeded."""

        def read() -> _Grades | None:
            if (file := self._outputs.open(job, runs.PREDICTIONS)) is None:
                return None
            with file.content as content:
                rows = [((row["source"], row["line"]), row["scores"].get(grader)) for row in map(from_json, content)]
            rows.sort(key=lambda row: row[0])
            self._grades_kept += len(rows)
            scores = array("d", (math.nan if score is None else score for _, score in rows))
            return _Grades(hash(tuple(example for example, _ in rows)), scores)

        return self._once((job.id, job.output, grader), read)

    def paired_gap(self, best: JobRecord, other: JobRecord, grader: str) -> Interval | None:
        """How far `other` is behind, over the examples on which the grader failed for neither."""

        def compare() -> Interval | None:
            if (ahead := self._grades(best, grader)) is None or (behind := self._grades(other, grader)) is None:
                return None
            pairs = zip(behind.scores, ahead.scores, strict=True)
            return gain_interval([pair for pair in pairs if not math.isnan(sum(pair))])

        return self._once((best.id, other.id, grader), compare)

    def _once(self, key: Hashable, read: Callable[[], T | None]) -> T | None:
        """A file that is missing may yet come. A damaged one tells nothing."""
        if (value := self._known.get(key)) is not None:
            return value  # type: ignore[no-any-return]
        try:
            value = read()
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        with self._lock:
            if len(self._known) >= _MOST_KEPT or self._grades_kept > _MOST_GRADES_KEPT:
                self._known.clear()
                self._grades_kept = 0
            self._known[key] = value
        return value
