"""The commands for sweeps."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..remote.connecting import connect
from ..remote.deleting import confirm_deletion, yes_option
from ..remote.ids import find_sweep
from ..remote.options import json_option, limit_option, set_option, spec_argument
from ..terminal import exits
from ..terminal.display import print_json, print_list
from ..terminal.sweeps import print_sweep, print_sweeps

if TYPE_CHECKING:
    from tuneyard.client import Client, Sweep

_sweep_argument = click.argument("sweep_name", metavar="SWEEP")
_follow_option = click.option(
    "--follow", "-f", is_flag=True, help="Wait for the ranking. Exit with 3 if all members fail, or 4 if cancelled."
)


def _report(client: Client, found: Sweep, *, as_json: bool, follow: bool = False) -> None:
    if follow:
        from ..remote.following import follow_sweep

        found = follow_sweep(client, found.id)
    (print_json if as_json else print_sweep)(found)
    if follow:
        raise SystemExit(exits.OF_STATUS[found.status])


@click.command()
@spec_argument
@click.option(
    "--vary",
    "varied",
    metavar="KEY=VALUES",
    multiple=True,
    help="Values as in 8,16 or as a YAML list, or a range as in 1e-5..1e-3:log or 4..64:int. May be repeated.",
)
@click.option("--sample", type=int, metavar="N", help="Draw N members at random.  [default: every combination]")
@click.option("--seed", type=int, help="Decides the sample.  [default: 0]")
@click.option("--stop-early", is_flag=True, help="Stop members that most others beat at the same progress.")
@set_option
@_follow_option
@json_option
def sweep(
    spec_path: Path,
    varied: tuple[str, ...],
    overrides: tuple[str, ...],
    follow: bool,
    as_json: bool,
    **options: int | None,
) -> None:
    """Run a spec with several values, and rank the results. Prints the sweep's id.

    SPEC holds a spec, or a whole sweep with the keys `spec` and `vary`.
    """
    from ..remote.submitting import submit_sweep
    from ..specs.sweep_files import load_sweep

    given = {name: value for name, value in options.items() if value is not None and value is not False}
    file, client = load_sweep(spec_path, varied, overrides, given), connect()
    made = submit_sweep(client, file)
    if follow or not as_json:
        click.echo(made.id, err=as_json)
    if follow or as_json:
        _report(client, made, as_json=as_json, follow=follow)


@click.group()
def sweeps() -> None:
    """List, show, cancel and delete sweeps."""


@sweeps.command("list")
@click.option("--project", help="For an admin key, which sees all.")
@limit_option
@json_option
def list_sweeps(project: str | None, limit: int, as_json: bool) -> None:
    """List sweeps, newest first."""
    print_list(connect().sweeps(project=project), print_sweeps, as_json, limit)


@sweeps.command()
@_sweep_argument
@_follow_option
@json_option
def show(sweep_name: str, follow: bool, as_json: bool) -> None:
    """Show a sweep's ranking. SWEEP is its id, or the first four digits or more."""
    client = connect()
    _report(client, client.sweep(find_sweep(client, sweep_name)), as_json=as_json, follow=follow)


@sweeps.command()
@_sweep_argument
@json_option
def cancel(sweep_name: str, as_json: bool) -> None:
    """Stop every member, and wait until they have stopped."""
    client = connect()
    _report(client, client.wait_for_sweep(client.cancel_sweep(find_sweep(client, sweep_name)).id), as_json=as_json)


@sweeps.command()
@_sweep_argument
@yes_option
def delete(sweep_name: str, yes: bool) -> None:
    """Delete a sweep that has ended, with its members and their models."""
    client = connect()
    members = client.sweep(sweep_id := find_sweep(client, sweep_name)).jobs
    confirm_deletion([each.id for each in members if each.status != "deleted"], client.lineage, yes=yes)
    client.delete_sweep(sweep_id)
    click.echo(f"Deleted {sweep_id}.")
