"""The commands that submit jobs and look at them."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuneyard.core.text import printable_lines

from ..remote.connecting import connect
from ..remote.ids import find_job
from ..remote.options import follow_option, job_argument, json_option, limit_option, set_option, spec_argument
from ..terminal import exits
from ..terminal.display import describe_job, print_jobs, print_json, print_list

if TYPE_CHECKING:
    from tuneyard.client import Client, Job

STATUSES = ("queued", "running", "paused", "succeeded", "failed", "cancelled")


def report(client: Client, job: Job, *, as_json: bool, follow: bool = False, err: bool = False) -> None:
    """With `follow`, it reports the job's end, and exits as that says."""
    if follow:
        from ..remote.following import follow_job

        job = follow_job(client, job.id)
    if as_json:
        print_json(job)
    else:
        click.echo(describe_job(job), err=err)
    if follow:
        raise SystemExit(exits.OF_STATUS[job.status])


@click.command()
@spec_argument
@set_option
@follow_option
@json_option
def submit(spec_path: Path, overrides: tuple[str, ...], follow: bool, as_json: bool) -> None:
    """Upload a spec's data files and queue it. Prints the job's id."""
    from ..remote.submitting import submit_file
    from ..specs.spec_files import load_spec

    client = connect()
    job = submit_file(client, load_spec(spec_path, overrides))
    if follow or not as_json:
        click.echo(job.id, err=as_json)
    if follow or as_json:
        report(client, job, as_json=as_json, follow=follow, err=True)


@click.command("list")
@click.option("--status", type=click.Choice(STATUSES))
@click.option("--name", help="A part of the name, in any case.")
@click.option("--model", help="The model, as the spec names it.")
@click.option("--tag", help="A tag that it has.")
@click.option("--project", help="For an admin key, which sees all.")
@limit_option
@json_option
def list_jobs(limit: int, as_json: bool, **filters: str | None) -> None:
    """List jobs, newest first."""
    print_list(connect().jobs(**filters), print_jobs, as_json, limit)


@click.command()
@job_argument
@follow_option
@json_option
def status(job_name: str, follow: bool, as_json: bool) -> None:
    """Show a job. JOB is its id, the first four digits or more, or an alias."""
    client = connect()
    report(client, client.job(find_job(client, job_name)), as_json=as_json, follow=follow)


@click.command()
@job_argument
@follow_option
@click.option("--tail", type=click.IntRange(1), metavar="N", help="Begin with the last N lines.")
def logs(job_name: str, follow: bool, tail: int | None) -> None:
    """Print a job's log."""
    client = connect()
    job_id = find_job(client, job_name)
    pieces = client.follow_logs(job_id, tail=tail) if follow else [client.logs(job_id, tail=tail)]
    # A log quotes the data, whose control characters a terminal would obey.
    for piece in map(printable_lines, codecs.iterdecode(pieces, "utf-8", "replace")) if sys.stdout.isatty() else pieces:
        click.echo(piece, nl=False)
    if follow:
        raise SystemExit(exits.OF_STATUS[client.wait(job_id).status])


@click.command()
@job_argument
@click.argument("paths", nargs=-1)
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), help="[default: a folder named as the job]")
@click.option("--json", "as_json", is_flag=True, help="Print the files' paths as JSON.")
def download(job_name: str, paths: tuple[str, ...], output: Path | None, as_json: bool) -> None:
    """Fetch a job's model and other files.

    That is those at or under PATHS, or else all but the checkpoints and groundwork/.
    """
    from ..terminal.progress import transfer_bar

    client = connect()
    job = client.job(find_job(client, job_name))
    with transfer_bar(f"Downloading {job.id}") as on_progress:
        files = client.download(job.id, output or job.id, paths=paths, on_progress=on_progress)
    if as_json:
        print_json(list(map(str, files)))
    else:
        note = "" if job.status == "succeeded" else f" The job is {job.status}, so there is no model."
        click.echo(f"Downloaded {len(files)} file{'s' * (len(files) != 1)} to {output or job.id}.{note}")
