"""Sending events to the launcher."""

import logging
import os
from collections.abc import Sequence

from tuneyard.core.launch.watchdog import note_work
from tuneyard.core.runs import Advanced, JobWarning, Outcome, Phase, Planned, Progress, Update, Warned, WarningCode

log = logging.getLogger(__name__)


class Reporter:
    """Only the main rank reports progress; any rank may send a warning or a failure."""

    def __init__(self, events_fd: int, *, is_main: bool, warnings: Sequence[JobWarning] = ()) -> None:
        self.warnings = list(warnings)  # As the job shows them.
        self._pipe = os.fdopen(events_fd, "wb", closefd=False)
        self._is_main = is_main
        self._progress = Progress()

    def send(self, event: Update | Planned | Outcome) -> None:
        self._pipe.write(event.model_dump_json().encode() + b"\n")
        self._pipe.flush()

    def advance(self, phase: Phase, **changes: float | None) -> None:
        """Enter or go on with a phase. `changes` are fields of `Progress`."""
        note_work()
        self._progress = self._progress.model_copy(update={"phase_fraction": None} | changes)
        if self._is_main:
            self.send(Advanced(phase=phase, progress=self._progress))

    def warn(self, code: WarningCode, message: str) -> None:
        log.warning("%s", message)
        warning = JobWarning(code=code, message=message)
        if (shown := warning.to_show()).is_news(self.warnings):
            self.warnings.append(shown)
        self.send(Warned(warning=warning))

    def warn_once(self, code: WarningCode, message: str) -> None:
        """For a trouble that may come back at every step, in other words."""
        if all(each.code is not code for each in self.warnings):
            self.warn(code, message)

    def pass_on(self, warnings: Sequence[JobWarning]) -> None:
        for warning in warnings:
            if warning.to_show() not in self.warnings:
                self.warn(warning.code, warning.message)
