"""What a stage is made of, and the files that its results go to."""

import json
import time
from collections.abc import Callable, Generator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks.bench import Result

Status = Literal["ok", "missed", "failed", "skipped", "out of time"]

# So that the log stays small enough to be carried back.
_LOG_CHARACTERS = 60_000


@dataclass(frozen=True)
class Finding:
    status: Status
    text: str
    figures: dict[str, Any] = field(default_factory=dict)


def check(holds: bool, text: str, **figures: Any) -> Finding:
    return Finding("ok" if holds else "failed", text, figures)


def speed(result: Result) -> dict[str, float]:
    return {"tokens_per_second": result.tokens_per_second, "peak_gib": result.peak_gib}


def describe(result: Result) -> str:
    return f"{result.tokens_per_second:,.0f} tokens/s in {result.peak_gib:.1f} GiB"


def largest_gap(actual: list[float], expected: list[float]) -> float:
    """Relative to the expected value. Infinite if either is not a number."""
    gaps = [abs(got / wanted - 1) for got, wanted in zip(actual, expected, strict=True)]
    return max(gap if gap == gap else float("inf") for gap in gaps)


class Item(NamedTuple):
    name: str
    find: Callable[[Any], Generator[Finding]]  # From the `Kit`.
    share: float = 0.5  # The most of the stage's time that it gets, so that one that hangs leaves some for the others.


class Report:
    """Every file is added to at once, since the run may be ended at any moment."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.has_failed = False

    def _append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")

    def say(self, line: str) -> None:
        print(line, flush=True)
        self._append("report.md", line)
        self.log(line)

    def log(self, text: str) -> None:
        self._append("log.txt", f"[{time.strftime('%H:%M:%S')}] {text[-_LOG_CHARACTERS:]}")

    def add(self, stage: int, item: str, finding: Finding, *, is_rehearsal: bool) -> None:
        self.has_failed |= finding.status in ("failed", "out of time")
        row = {"stage": stage, "item": item, **asdict(finding), "rehearsal": is_rehearsal, "time": time.time()}
        self._append("results.jsonl", json.dumps(row))
        self.say(f"- `{item}`, **{finding.status}**: {finding.text}")
