"""Stopping on SIGTERM. Outside the training loop there is nothing to save, and the signal just ends the process."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tuneyard.core.launch.watchdog import note_work


class StopRequested(Exception):  # noqa: N818 - a stop is not an error
    """Raised on all ranks at the same point."""


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """For a lone process with large files to remove. As after Ctrl-C, no `except Exception` keeps it going."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise StopRequested from None
    finally:
        signal.signal(signal.SIGTERM, previous)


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
