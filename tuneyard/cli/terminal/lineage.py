"""Aliases and a job's relatives, as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from tuneyard.core.text import printable

from .display import print_table, short, when

if TYPE_CHECKING:
    from tuneyard.client import Alias, Lineage, Relative


def describe_relative(job: Relative) -> str:
    use = job.key + (f" at step {job.step}" if job.step else "") + (f", by the alias {job.alias}" if job.alias else "")
    state = f"{job.kind}, {job.status}" if job.status else "deleted"
    return printable(" ".join(filter(None, [job.id, short(job.name), f"({state}; as {use})"])))


def print_lineage(lineage: Lineage) -> None:
    files = (
        f"{each.id} {short(each.filename) or 'deleted'} (as {each.key}) {each.sha256 or ''}" for each in lineage.files
    )
    unlisted = lineage.child_count - len(lineage.children)
    facts = {
        "aliases": lineage.aliases,
        "parents": list(map(describe_relative, lineage.parents)),
        "files": [printable(line.strip()) for line in files],
        "children": [*map(describe_relative, lineage.children), *[f"and {unlisted:,} older ones"] * (unlisted > 0)],
    }
    for label, lines in facts.items():
        for number, line in enumerate(lines or ["none"]):
            click.echo(f"{'' if number else label:8}  {line}")


def print_aliases(aliases: list[Alias]) -> None:
    rows = (
        (each.name, each.revision, each.job or "removed", when(each.changed_at), each.changed_by) for each in aliases
    )
    print_table(["Alias", "Revision", "Job", "Changed", "By"], rows)
