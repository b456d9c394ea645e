"""Calls to the model hub: how long they may take, and whose fault a failure is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tuneyard.core.errors import RunError

from .failures import Kind, failure_of
from .retries import short_retries


def calling_hub(kind: Kind, name: str) -> AbstractContextManager[None]:
    """Around every call that reads from the hub. A fault of the local disk comes out as its `OSError`."""
    return bounded_calls(lambda error: failure_of(error, kind, name))


@contextmanager
def bounded_calls(explain: Callable[[Exception], Exception | None]) -> Iterator[None]:
    """`explain` gives what to raise in place of an error of the hub's client, or None to let that pass."""
    try:
        with short_retries():
            yield
    except RunError:
        raise
    except Exception as error:
        if (failure := explain(error)) is None:
            raise
        raise failure from error
