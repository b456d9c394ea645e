"""The commands that steer a service's jobs and show its workers."""

import json

import click

from tuneyard.cli.display import describe_job, print_workers
from tuneyard.client import Client

_job_id = click.argument("job_id", metavar="JOB")


def _pairs(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, has_value, value in (text.partition("=") for text in texts):
        if not has_value:
            raise click.BadParameter(f"{key!r} has no value; write it as in gpus_per_node=4")
        try:
            values[key] = value if key == "pool" else json.loads(value, parse_constant=str)
        except ValueError:
            values[key] = value
    return values


@click.command()
@_job_id
def pause(job_id: str) -> None:
    """Save a checkpoint and free the job's GPUs."""
    with Client() as client:
        client.pause(job_id)
        stopped = (job for job in client.watch(job_id) if job.status == "paused" or not job.pause_requested)
        click.echo(describe_job(next(stopped)))


@click.command()
@_job_id
@click.option(
    "--resource",
    "resources",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_pairs,
    help="Change a key of the spec's resources, as in gpus_per_node=4. May be repeated.",
)
def resume(job_id: str, resources: dict[str, object]) -> None:
    """Go on with a paused, failed or cancelled job, from its newest checkpoint."""
    with Client() as client:
        click.echo(describe_job(client.resume(job_id, resources=resources)))


@click.command()
def workers() -> None:
    """List the workers, and why any is set aside."""
    with Client() as client:
        print_workers(client.workers())


COMMANDS = [pause, resume, workers]
