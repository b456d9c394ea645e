"""Stopping on SIGTERM. Outside the training loop there is nothing to save, and the signal just ends the process."""

import signal

from tuneyard.core.launch.watchdog import note_work


class StopRequested(Exception):  # noqa: N818 - a stop is not an error
    """Raised on all ranks at the same point."""


class StopSignal:
    """While entered, SIGTERM only raises a flag, for the ranks to agree on and act on between steps."""

    def __init__(self) -> None:
        self.received = False

    def __enter__(self) -> None:
        self._previous = signal.signal(signal.SIGTERM, self._receive)

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._previous)

    def raise_if_received(self) -> None:
        """It also shows that the rank is at work. Only for work that then passes the stop on to the other ranks."""
        note_work()
        if self.received:
            raise StopRequested

    def _receive(self, *_: object) -> None:
        self.received = True
