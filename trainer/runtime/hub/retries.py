"""How long a call to the hub may hold a worker.

Left alone, the hub's client waits for ever on a silent server, and sleeps through five rate limits for each file.
Here a request outlasts a blip. Any longer wait is the job's, in the queue.
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Any

from huggingface_hub import get_session
from huggingface_hub.errors import OfflineModeIsEnabled

_PAUSES = (0.5, 1.0)
_RETRY_SECONDS = 5
_TIMEOUT_SECONDS = 30
_LONGEST_WAIT_SECONDS = 24 * 3600
# Xet downloads have a client of their own, which would allow six minutes for each pause and five for each read.
_XET_LIMITS = {"HF_XET_CLIENT_RETRY_MAX_DURATION": "4s", "HF_XET_CLIENT_READ_TIMEOUT": "60s"}


class GaveUpError(OfflineModeIsEnabled):
    """On this base class the hub's client turns to its cache, and does not retry."""

    def __init__(self, response: Any = None) -> None:
        super().__init__("The hub did not serve the request.")
        self.response = response


@contextmanager
def short_retries() -> Iterator[None]:
    for name, value in _XET_LIMITS.items():
        os.environ.setdefault(name, value)
    try:
        client: Any = get_session()
    except (OSError, ValueError, ImportError) as error:  # From the settings for certificates and proxies.
        raise GaveUpError from error
    send = client.send
    client.send = partial(_send, send)
    try:
        yield
    finally:
        client.send = send


def _send(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: max(limit or 0, _TIMEOUT_SECONDS) for phase, limit in timeouts.items()}
    if request.method == "PUT":  # Its body is a file, which only the hub's client can send again, as it does.
        return send(request, **options)
    # An answer can be a failure and can set the pause. Saying that to tenacity takes 10 lines more than this loop.
    deadline, pauses = time.monotonic() + _RETRY_SECONDS, iter(_PAUSES)
    while True:
        response, cause = None, None
        try:
            response = send(request, **options)
        except Exception as error:
            if not is_network_error(error):
                raise
            cause = error
        else:
            if response.status_code not in (408, 429) and response.status_code < 500:
                return response
            response.close()
        asked = None if response is None else asked_wait(response.headers)
        pause = max(next(pauses, float("inf")), asked or 0)
        if time.monotonic() + pause > deadline:
            raise GaveUpError(response) from cause
        time.sleep(pause)


def is_network_error(error: BaseException) -> bool:
    # The hub's client has changed its HTTP library twice, so that library's errors are known by their base's name.
    return any(base.__name__ == "RequestError" for base in type(error).__mro__)


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """The longest that `Retry-After` or a spent quota in `RateLimit` asks for, in seconds."""
    waits = []
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        waits.append(float(retry_after))
    elif (until := _timestamp(retry_after)) is not None:
        # By the server's own clock, where it gives that.
        waits.append(max(until - (_timestamp(headers.get("Date", "")) or time.time()), 0))
    for quota in headers.get("RateLimit", "").split(","):
        parameters = dict(re.findall(r";\s*(\w+)=(\d+)", quota))
        if parameters.get("r") == "0" and "t" in parameters:
            waits.append(float(parameters["t"]))
    return min(max(waits), _LONGEST_WAIT_SECONDS) if waits else None


def _timestamp(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(text):
            return mktime_tz(parts)
    return None
