"""The commands that steer a service's jobs."""

import click

from ..remote.connecting import connect
from ..remote.deleting import confirm_deletion, yes_option
from ..remote.ids import complete_job, find_job
from ..remote.options import follow_option, job_argument, json_option, set_option
from .jobs import report


@click.command()
@job_argument
@json_option
def cancel(job_name: str, as_json: bool) -> None:
    """Stop a job, and wait until it has stopped."""
    client = connect()
    report(client, client.wait(client.cancel(find_job(client, job_name)).id), as_json=as_json)


@click.command()
@job_argument
@json_option
def pause(job_name: str, as_json: bool) -> None:
    """Save a checkpoint and free the job's GPUs."""
    client = connect()
    states = client.watch(client.pause(find_job(client, job_name)).id)
    report(client, next(job for job in states if job.status == "paused" or not job.pause_requested), as_json=as_json)


@click.command()
@job_argument
@set_option
@follow_option
@json_option
def resume(job_name: str, overrides: tuple[str, ...], follow: bool, as_json: bool) -> None:
    """Go on with a paused, failed or cancelled job.

    It starts from its newest checkpoint. Only the keys under `resources` can be set.
    """
    from ..specs.overrides import override, split_override

    for key, _ in map(split_override, overrides):
        if key.partition(".")[0] != "resources":
            raise click.UsageError(f"{key} cannot change: only keys under resources can. Submit a new job for the rest")
    changes = override({"model": "any", "data": {"train": "any"}}, overrides).resources
    client = connect()
    job = client.resume(find_job(client, job_name), resources=changes.model_dump(exclude_unset=True))
    report(client, job, as_json=as_json, follow=follow)


@click.command()
@click.argument("job_names", metavar="JOB...", nargs=-1, required=True, shell_complete=complete_job)
@yes_option
def delete(job_names: tuple[str, ...], yes: bool) -> None:
    """Delete jobs that have ended, with their models."""
    client = connect()
    job_ids = dict.fromkeys([find_job(client, name) for name in job_names])
    confirm_deletion(job_ids, client.lineage, yes=yes)
    for job_id in job_ids:
        client.delete(job_id)
        click.echo(f"Deleted {job_id}.")
