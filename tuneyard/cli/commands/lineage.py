"""The commands that label jobs, trace them and repeat them."""

from pathlib import Path

import click

from ..remote.connecting import connect
from ..remote.ids import find_job, looks_like_job
from ..remote.options import follow_option, job_argument, json_option, limit_option
from ..terminal.display import print_json, print_list
from ..terminal.extras import require
from ..terminal.lineage import print_aliases, print_lineage
from .jobs import report
from .local import run_spec

_alias_argument = click.argument("name", metavar="ALIAS")
_project_option = click.option("--project", help="For an admin key.  [default: the key's own]")


@click.command()
@job_argument
@click.option("--name", help="An empty one removes it.")
@click.option("--tag", "add_tags", multiple=True, metavar="TAG", help="Add a tag. May be repeated.")
@click.option("--untag", "remove_tags", multiple=True, metavar="TAG", help="Remove a tag. May be repeated.")
@click.option("--notes", help="In place of those that it has.")
@json_option
def edit(
    job_name: str,
    name: str | None,
    add_tags: tuple[str, ...],
    remove_tags: tuple[str, ...],
    notes: str | None,
    as_json: bool,
) -> None:
    """Change a job's name, tags or notes."""
    if name is None and notes is None and not add_tags and not remove_tags:
        raise click.UsageError("Give --name, --tag, --untag or --notes.")
    client = connect()
    job = client.edit(find_job(client, job_name), name=name, add_tags=add_tags, remove_tags=remove_tags, notes=notes)
    report(client, job, as_json=as_json)


@click.command()
@job_argument
@json_option
def lineage(job_name: str, as_json: bool) -> None:
    """Show a job's aliases, parents, files and children."""
    client = connect()
    (print_json if as_json else print_lineage)(client.lineage(find_job(client, job_name)))


@click.command()
@job_argument
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), help="For a run's folder: the new run's.")
@follow_option
@json_option
def rerun(job_name: str, output: Path | None, follow: bool, as_json: bool) -> None:
    """Repeat a job on the same inputs, or say which has changed. Prints the new job's id.

    With --output, JOB is the folder of a `tuneyard train`, which is repeated on this machine.
    """
    if output is not None:
        _rerun_locally(Path(job_name), output, as_json=as_json)
        return
    if Path(job_name).is_dir() and not looks_like_job(job_name):
        raise click.UsageError("A run's folder needs --output, for the new run.")
    from ..remote.following import await_input_check

    client = connect()
    job = client.rerun(find_job(client, job_name))
    if follow or not as_json:
        click.echo(job.id, err=as_json)
    if not follow and (job := await_input_check(client, job)).status.has_ended and job.status != "succeeded":
        follow = True  # It reports the end, and exits as that says.
    if follow or as_json:
        report(client, job, as_json=as_json, follow=follow, err=True)


def _rerun_locally(run: Path, output: Path, *, as_json: bool) -> None:
    require("worker")
    from ..local.submitted import recall

    if not run.is_dir():
        raise click.UsageError(f"{run} is not a run's folder. Leave out --output to rerun a job.")
    if output.resolve() == run.resolve():
        raise click.UsageError("--output should be another folder than the first run's.")
    file, recorded = recall(run)
    run_spec(file, output, as_json=as_json, repeats=recorded)


@click.group()
def aliases() -> None:
    """Point names such as tickets:production at jobs."""


@aliases.command("set")
@_alias_argument
@job_argument
@_project_option
@json_option
def set_alias(name: str, job_name: str, project: str | None, as_json: bool) -> None:
    """Make an alias, or move it. JOB has succeeded, and may be given by another alias."""
    client = connect()
    alias = client.set_alias(name, find_job(client, job_name, project), project=project)
    if as_json:
        print_json(alias)
    else:
        click.echo(f"{alias.name} points at {alias.job}.")


@aliases.command("list")
@_project_option
@json_option
def list_aliases(project: str | None, as_json: bool) -> None:
    """List a project's aliases."""
    print_list(connect().aliases(project=project), print_aliases, as_json)


@aliases.command()
@_alias_argument
@_project_option
@limit_option
@json_option
def history(name: str, project: str | None, limit: int, as_json: bool) -> None:
    """List the jobs that an alias has pointed at, newest first."""
    print_list(connect().alias_history(name, project=project), print_aliases, as_json, limit)


@aliases.command()
@_alias_argument
@_project_option
def delete(name: str, project: str | None) -> None:
    """Remove an alias. Its job and its history stay."""
    connect().delete_alias(name, project=project)
    click.echo(f"Removed {name}.")
