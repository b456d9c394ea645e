"""Lets a process that is watched for stalls show that it is reading."""

from collections.abc import Callable

listeners: set[Callable[[], None]] = set()


def note_read() -> None:
    for listener in listeners:
        listener()
