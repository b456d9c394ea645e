"""From the beginning of an id to all of it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from tuneyard.core.text import printable

if TYPE_CHECKING:
    from tuneyard.client import Client

_DIGITS = 16
# So that a slip or an empty variable does not pick something to delete.
_FEWEST_DIGITS = 4
_MOST_SHOWN = 5
_MOST_COMPLETED = 50


def looks_like_job(text: str) -> bool:
    from tuneyard.core.jobs.aliases import is_alias

    return is_alias(text) or re.fullmatch(rf"(job:)?(job-)?[0-9a-f]{{{_FEWEST_DIGITS},{_DIGITS}}}", text) is not None


def find_job(client: Client, text: str, project: str | None = None) -> str:
    """`text` may be an alias too, of `project` or else of the key's own."""
    from tuneyard.core.jobs.aliases import is_alias

    if is_alias(text):
        return str(client.alias(text, project=project).job)

    def candidates(prefix: str) -> Iterable[str]:
        return (job.id for job in client.jobs(id_prefix=prefix))

    return _find("job", text.removeprefix("job:"), candidates, "list")


def find_file(client: Client, text: str) -> str:
    return _find("file", text, lambda _: (file.id for file in client.files()), "files list")


def find_sweep(client: Client, text: str) -> str:
    return _find("sweep", text, lambda _: (sweep.id for sweep in client.sweeps()), "sweeps list")


def find_key(client: Client, text: str) -> str:
    return _find("key", text, lambda _: (key.id for key in client.keys()), "keys list")  # noqa: SIM118


def _find(kind: str, text: str, candidates: Callable[[str], Iterable[str]], lister: str) -> str:
    digits, advice = text.strip().lower().removeprefix(f"{kind}-"), f"`tuneyard {lister}` shows the ids"
    if not re.fullmatch(rf"[0-9a-f]{{{_FEWEST_DIGITS},{_DIGITS}}}", digits):
        # The text is not repeated: it may be a secret that was pasted in the wrong place.
        raise click.ClickException(f"give a {kind}'s id, or at least its first {_FEWEST_DIGITS} digits; {advice}")
    prefix = f"{kind}-{digits}"
    if len(digits) == _DIGITS:
        return prefix
    found = list(islice((each for each in candidates(prefix) if each.startswith(prefix)), _MOST_SHOWN))
    if not found:
        raise click.ClickException(f"no {kind} begins with {prefix}; {advice}")
    if len(found) > 1:
        raise click.ClickException(f"several {kind}s begin with {prefix}; give more digits: {', '.join(found)}")
    return found[0]


def complete_job(_context: click.Context, _argument: click.Parameter, begun: str) -> list[CompletionItem]:
    from tuneyard.client import Client, ClientError

    lead = "" if "job-".startswith(begun[:4]) else "job-"
    # A shell has no place for an error, and no time for a wait.
    with suppress(ClientError, ValueError), Client(patience=0) as client:
        jobs = client.jobs(id_prefix=lead + begun if len(lead + begun) > len("job-") else None)
        return [
            CompletionItem(job.id.removeprefix(lead), help=printable(f"{job.status} {job.name or ''}".strip()))
            for job in islice(jobs, _MOST_COMPLETED)
        ]
    return []
