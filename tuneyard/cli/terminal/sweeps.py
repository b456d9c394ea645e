"""Sweeps as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from tuneyard.core.text import printable

from .display import print_table, short, steps_done, when

if TYPE_CHECKING:
    from tuneyard.client import Sweep, SweepSummary


def describe_counts(sweep: SweepSummary) -> str:
    return ", ".join(f"{count} {status}" for status, count in sweep.counts.items())


def print_sweeps(sweeps: list[SweepSummary]) -> None:
    rows = (
        (each.id, short(each.name), each.status, describe_counts(each), each.project, when(each.created_at))
        for each in sweeps
    )
    print_table(["Sweep", "Name", "Status", "Members", "Project", "Created"], rows)


def print_sweep(sweep: Sweep) -> None:
    from tuneyard.core.jobs.sweep_request import value_text

    ranked = {each.id: each for each in sweep.ranking}
    members = sorted(sweep.jobs, key=lambda job: ranked[job.id].rank if job.id in ranked else len(ranked) + 1)
    rows = []
    for job in members:
        figures = ["", "", ""]
        if entry := ranked.get(job.id):
            interval, gap = (
                "{:.4f} to {:.4f}".format(*each) if each else "" for each in (entry.interval, entry.gap_interval)
            )
            figures = [f"{entry.value:.4f}", interval, "within the noise" if entry.within_noise else gap]
        values = [value_text(job.values[key]) for key in sweep.varied]
        row = [entry and entry.rank, job.id, *values, job.status, steps_done(job.progress)]
        rows.append(row + figures if sweep.metric else row)
    click.echo(printable(f"{sweep.id} {sweep.name or ''}".strip() + f"  {sweep.status}: {describe_counts(sweep)}"))
    headings = ["Rank", "Job", *sweep.varied, "Status", "Steps"]
    print_table(headings + ([sweep.metric.name, "95% interval", "Gap to the best"] if sweep.metric else []), rows)
    for job in members:
        if job.message:
            click.echo(printable(f"{job.id}: {job.message}"))
    click.echo(printable(sweep.verdict))
    if sweep.best:
        click.echo(f"Best: {sweep.best}")
