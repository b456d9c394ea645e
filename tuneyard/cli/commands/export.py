"""The commands that take a model out of Tuneyard."""

from pathlib import Path
from typing import Any

import click

from ..remote.ids import find_job, looks_like_job
from ..remote.options import json_option, trust_option
from ..terminal import exits
from ..terminal.display import describe_job, print_json
from .local import export_checkpoint, run_spec


@click.command()
@click.argument("model")
@click.option("--to", "destination", type=click.Choice(["gguf", "hub"]), help="[default: what the other options imply]")
@click.option("--quantization", metavar="NAME", help="For gguf: such as Q4_K_M or F16.  [default: Q8_0]")
@click.option("--system", metavar="TEXT", help="For gguf: the system message.  [default: that of training]")
@click.option("--repo", metavar="TEAM/NAME", help="For hub: the repository.")
@click.option("--public", is_flag=True, help="For hub: allow a public repository, and make a new one public.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the results go. Without it, a job's stay on the service.",
)
@trust_option
@json_option
def export(
    model: str, destination: str | None, output: Path | None, trust_remote_code: bool, as_json: bool, **options: Any
) -> None:
    """Convert a model to GGUF, upload it to the hub, or turn a checkpoint into one.

    MODEL is a job, or JOB@STEP, which the service exports. A folder is exported on this machine.
    """
    to = _destination(destination, **options)
    if not Path(model).is_dir():
        if not looks_like_job(model.partition("@")[0]):
            raise click.BadParameter(f"{model!r} is no folder, and no job's id.", param_hint="MODEL")
        if to is None:
            raise click.UsageError("say where the job's model goes, with --to gguf or --repo TEAM/NAME")
        _on_service(model, to, output, trust_remote_code=trust_remote_code, as_json=as_json)
    elif output is None:
        raise click.UsageError("Missing option '--output'.")
    elif to is None:
        export_checkpoint(Path(model), output, trust_remote_code=trust_remote_code)
    else:
        from tuneyard.core.spec.parsing import parse_spec

        from ..specs.spec_files import locate

        spec = {"kind": "export", "model": {"name": model, "trust_remote_code": trust_remote_code}, "to": to}
        run_spec(locate(parse_spec(spec), Path(), ()), output, as_json=as_json)


def _destination(
    named: str | None, quantization: str | None, system: str | None, repo: str | None, public: bool
) -> dict[str, Any] | None:
    keys: dict[str, dict[str, object]] = {
        "gguf": {"quantization": quantization, "system": system},
        "hub": {"repo": repo, "private": False if public else None},
    }
    given = {kind: {key: value for key, value in own.items() if value is not None} for kind, own in keys.items()}
    kinds = [kind for kind in given if given[kind] or kind == named]
    if len(kinds) > 1:
        raise click.UsageError("--quantization and --system are for gguf, and --repo and --public for hub; choose one")
    if kinds == ["hub"] and repo is None:
        raise click.UsageError("Missing option '--repo'.")
    return {"type": kinds[0], **given[kinds[0]]} if kinds else None


def _on_service(model: str, to: dict[str, Any], output: Path | None, *, trust_remote_code: bool, as_json: bool) -> None:
    from tuneyard.core.export_report import EXPORT_REPORT, GGUF

    from ..remote.connecting import connect
    from ..remote.following import follow_job
    from ..terminal.progress import transfer_bar

    client, (name, has_step, step) = connect(), model.partition("@")
    job = client.export(find_job(client, name) + has_step + step, to, trust_remote_code=trust_remote_code)
    click.echo(job.id, err=as_json)
    job = follow_job(client, job.id)
    report = client.export_report(job.id) if job.status == "succeeded" else None
    is_file = to["type"] == "gguf"
    if report is not None and output is not None:
        with transfer_bar(f"Downloading {job.id}") as on_progress:
            client.download(job.id, output, paths=[EXPORT_REPORT, *[GGUF] * is_file], on_progress=on_progress)
    if as_json:
        print_json({"id": job.id, "status": job.status, "error": job.error, "warnings": job.warnings, "export": report})
    elif report is None:
        click.echo(describe_job(job), err=True)
    else:
        click.echo(report.describe(output), err=True)
        if is_file and output is None:
            click.echo(f"To fetch it: tuneyard download {job.id} {GGUF}", err=True)
    raise SystemExit(exits.OF_STATUS[job.status])


@click.command("install-llama-cpp")
def install_llama_cpp() -> None:
    """Install the llama.cpp that exports to GGUF need, from conda-forge."""
    from tuneyard.core import llama_cpp
    from tuneyard.core.settings import Settings

    folder = Settings().llama_cpp
    try:
        llama_cpp.install(folder)
    except llama_cpp.InstallError as error:
        raise click.ClickException(str(error)) from error
    except PermissionError as error:
        raise click.ClickException(
            f"{folder} cannot be written. Set TUNEYARD_LLAMA_CPP to a folder that can."
        ) from error
    click.echo(f"{llama_cpp.NAME} b{llama_cpp.BUILD} is installed. Its programs are in {folder / 'bin'}")
