"""Asking before the deletion of what other jobs came from. Only a person at a terminal is asked."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import click

from ..terminal.lineage import describe_relative

if TYPE_CHECKING:
    from tuneyard.client import Children

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask, even if other jobs came from it.")

_MOST_SHOWN = 5


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm_deletion(ids: Collection[str], lineage_of: Callable[[str], Children], *, yes: bool) -> None:
    """Children that are deleted along with their parent do not count."""
    if yes or not is_interactive():
        return
    lines = []
    for doomed in ids:
        lineage = lineage_of(doomed)
        kept = [child for child in lineage.children if child.id not in ids]
        if count := lineage.child_count - len(lineage.children) + len(kept):
            lines.append(f"{count:,} job{'s' * (count != 1)} came from {doomed}{', such as' * (count > _MOST_SHOWN)}:")
            lines += [f"  {describe_relative(child)}" for child in kept[:_MOST_SHOWN]]
    if lines:
        lines.append("They keep their results, but can no longer be resumed or rerun.")
        click.echo("\n".join(lines), err=True)
        click.confirm("Delete anyway?", abort=True, err=True)
