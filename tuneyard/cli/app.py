"""The `tuneyard` command.

So that `--help` and completion are quick, a module that declares commands imports pydantic, httpx and the rest only
inside them.
"""

import io
import sys
from typing import Any

import click

from tuneyard import __version__

from .commands import (
    access,
    chat,
    control,
    doctor,
    files,
    first_secrets,
    jobs,
    lineage,
    local,
    servers,
    setup,
    sweeps,
    workers,
)
from .commands.export import export, install_llama_cpp
from .terminal import exits
from .terminal.extras import explain_missing

_SECTIONS: dict[str, list[click.Command]] = {
    "Getting started": [setup.init, setup.schema, setup.completion],
    "On this machine": [local.train, local.check, export, chat.chat, doctor.doctor, install_llama_cpp],
    "Jobs of a service, at TUNEYARD_URL": [
        *(jobs.submit, jobs.list_jobs, jobs.status, jobs.logs, jobs.download),
        *(control.cancel, control.pause, control.resume, control.delete),
        *(lineage.edit, lineage.lineage, lineage.rerun, lineage.aliases),
        *(sweeps.sweep, sweeps.sweeps, files.files),
    ],
    "Running a service": [
        *(servers.up, servers.serve, servers.worker),
        *(workers.list_workers, workers.drain, workers.probe),
        *(access.keys, access.projects, first_secrets.write_secrets),
    ],
}


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:{width}}", each.get_short_help_str(200)) for each in commands])

    def invoke(self, ctx: click.Context) -> Any:
        """Shows the errors that are meant for users without a traceback."""
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            click.echo(err=True)
            raise SystemExit(exits.INTERRUPTED) from None
        except Exception as error:
            from .terminal.errors import explain

            message = explain_missing(error) if isinstance(error, ModuleNotFoundError) else explain(error)
            if message is None:
                raise
            raise click.ClickException(message) from error


@click.group(
    cls=_Commands,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, prog_name="tuneyard")
def main() -> None:
    """Fine-tune and compress language models, as a service or on the spot."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Users' text can hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
