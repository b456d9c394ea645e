"""The commands for uploaded files."""

from pathlib import Path

import click

from ..remote.connecting import connect
from ..remote.deleting import confirm_deletion, yes_option
from ..remote.ids import find_file
from ..remote.options import json_option, limit_option
from ..terminal.display import print_files, print_json, print_list


@click.group()
def files() -> None:
    """Upload, list and delete data files."""


@files.command()
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@json_option
def upload(path: Path, as_json: bool) -> None:
    """Upload a file once, for many jobs. Prints the id to put in their specs."""
    from ..terminal.progress import transfer_bar

    with transfer_bar(f"Uploading {path}") as on_progress:
        file = connect().upload(path, on_progress=on_progress)
    if as_json:
        print_json(file)
    else:
        click.echo(file.id)


@files.command("list")
@limit_option
@json_option
def list_files(limit: int, as_json: bool) -> None:
    """List uploads, newest first."""
    print_list(connect().files(), print_files, as_json, limit)


@files.command()
@click.argument("file_name", metavar="FILE")
@yes_option
def delete(file_name: str, yes: bool) -> None:
    """Delete an upload that no unfinished job names."""
    client = connect()
    confirm_deletion([file_id := find_file(client, file_name)], client.file_lineage, yes=yes)
    client.delete_file(file_id)
    click.echo(f"Deleted {file_id}.")
