"""A job's server-sent events, each once, however often the stream breaks."""

import json
from collections.abc import Iterable, Iterator

from ._connection import Connection, Outage, route
from ._errors import UnavailableError
from ._results import Event, parse

# The service sends a comment every 15 s. A longer silence is a dead connection.
_SILENCE_SECONDS = 60


def follow_events(connection: Connection, job_id: str) -> Iterator[Event]:
    outage, has_ended = Outage(connection), False
    headers: dict[str, str] = {}
    while True:
        try:
            with connection.stream(
                "GET", route("jobs", job_id, "events"), headers=headers, timeout=_SILENCE_SECONDS
            ) as response:
                for message in messages_in(response.iter_bytes()):
                    outage.end()
                    if "id" in message:
                        event = parse(Event, json.loads(message["data"]))
                        headers["Last-Event-ID"], has_ended = message["id"], event.status.has_ended
                        yield event
            # Only now: a job that has failed may have been resumed, and then the stream goes on.
            if has_ended:
                return
            raise UnavailableError("The event stream ended before the job did.", code="unavailable")
        except UnavailableError as error:
            outage.wait_or_raise(error)


def messages_in(chunks: Iterable[bytes]) -> Iterator[dict[str, str]]:
    """Split as bytes: text would also be split at the U+2028 that a message may hold."""
    pending = b""
    for chunk in chunks:
        *blocks, pending = (pending + chunk).split(b"\n\n")
        for block in blocks:
            fields = (line.decode().partition(": ") for line in block.splitlines())
            yield {name: value for name, _, value in fields}
