"""The commands that need no service."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuneyard.core.text import printable_lines

from ..local.locking import exclusive
from ..remote.options import set_option, spec_argument
from ..terminal import exits
from ..terminal.display import describe_scores, print_json
from ..terminal.extras import require

if TYPE_CHECKING:
    from tuneyard.core.provenance import Recorded

    from ..specs.spec_files import SpecFile

_output = click.option(
    "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="Where the results go."
)


@contextmanager
def _importing_trainer() -> Iterator[None]:
    from tuneyard.trainer.process.rank import configure_libraries
    from tuneyard.trainer.runtime.libraries import importing

    configure_libraries("cpu")
    with importing():
        yield


def _require_unused(output: Path, *names: str) -> None:
    for name in names:
        if (output / name).exists():
            raise click.ClickException(f"{output / name} exists and would be overwritten; use another --output")


@click.command()
@spec_argument
@_output
@set_option
@click.option("--json", "as_json", is_flag=True, help="Print the run's summary, or its error, as JSON.")
def train(spec_path: Path, output: Path, overrides: tuple[str, ...], as_json: bool) -> None:
    """Run a spec with no service. The same command again resumes."""
    require("worker")
    from ..specs.spec_files import load_spec

    run_spec(load_spec(spec_path, overrides), output, as_json=as_json)


def run_spec(file: SpecFile, output: Path, *, as_json: bool, repeats: Recorded | None = None) -> None:
    require("worker")
    from tuneyard.core import runs
    from tuneyard.core.export_report import EXPORT_REPORTS, GGUF
    from tuneyard.core.jobs import migrations
    from tuneyard.core.provenance import Origin
    from tuneyard.core.spec import ExportSpec, ToGguf

    from ..local.exports import for_export
    from ..local.foreground import run_in_foreground
    from ..local.local_request import local_request
    from ..local.submitted import remember

    request = local_request(file, output).model_copy(update={"origin": Origin(repeats=repeats)})
    if migrations.holds_first_release_work(output):
        request = request.model_copy(update={"spec": migrations.as_first_read(request.spec)})
    result = request.spec.result
    if isinstance(request.spec, ExportSpec):
        _require_unused(output, *[GGUF] * isinstance(request.spec.to, ToGguf))
        request = for_export(request)
    elif not (output / runs.RESOLVED_SPEC).exists():
        _require_unused(output, result, runs.ADAPTER, runs.CHECKPOINTS, runs.METRICS, runs.SAMPLES, runs.SUMMARY)
    with exclusive(output, "tuneyard train"):
        # A run that has results may refuse this spec, and then keeps its own.
        if not runs.has_results(output):
            remember(request.spec, file.paths, output)
        outcome, warnings = run_in_foreground(request)
        if not isinstance(outcome, runs.Failed):
            remember(request.spec, file.paths, output)
    if isinstance(outcome, runs.Stopped):
        click.echo("Stopped. Run the same command to go on.", err=True)
        raise SystemExit(exits.INTERRUPTED)
    if isinstance(outcome, runs.Failed):
        click.echo(printable_lines(f"Error: {outcome.failure.message} [{outcome.failure.code}]"), err=True)
        if as_json:
            print_json({"status": "failed", "error": outcome.failure, "warnings": warnings, "summary": None})
        raise SystemExit(exits.FAILED)
    if outcome.summary is not None and outcome.summary.scores:
        click.echo(describe_scores(outcome.summary), err=as_json)
    ending: dict[str, object] = {"status": "succeeded", "error": None, "warnings": warnings, "summary": outcome.summary}
    if isinstance(request.spec, ExportSpec):
        ending["export"] = report = EXPORT_REPORTS.validate_json((output / result).read_bytes())
        click.echo(report.describe(output), err=as_json)
    else:
        click.echo(f"The {'model' if result == runs.MODEL else 'result'} is in {output / result}", err=as_json)
    if as_json:
        print_json(ending)


def _complete_gpu(_context: click.Context, _option: click.Parameter, begun: str) -> list[str]:
    from tuneyard.trainer.planning.gpus import CARDS

    return [name for name in CARDS if name.lower().startswith(begun.lower())]


@click.command()
@spec_argument
@set_option
@click.option(
    "--gpu",
    metavar="NAME",
    shell_complete=_complete_gpu,
    help="Also estimate the memory on this GPU, such as H100 or RTX-4090, and show what `auto` would choose.",
)
@click.option(
    "--host-memory",
    metavar="GIB",
    type=click.FloatRange(0, 1e9, min_open=True),
    help="A node's host memory, to plan within. Without --gpu, the plan is for a CPU. If no plan fits, it is an error.",
)
@click.option(
    "--examples",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Also write every training example as a JSON line, with input_ids, labels, source and line.",
)
def check(
    spec_path: Path, overrides: tuple[str, ...], gpu: str | None, host_memory: float | None, examples: Path | None
) -> None:
    """Show what a spec would train on. It needs no GPU and loads no weights."""
    if host_memory is not None and math.isnan(host_memory):
        raise click.BadParameter("nan is not a number of GiB.", param_hint="--host-memory")
    require("worker")
    from tuneyard.core.spec import Spec

    from ..local.examples_file import examples_file
    from ..local.local_request import local_request
    from ..specs.spec_files import load_spec

    file = load_spec(spec_path, overrides)
    if not isinstance(file.spec, Spec):
        raise click.ClickException(f"Only training is checked, and this spec's kind is {file.spec.kind}.")
    examples = examples and examples_file(examples, spec_path, file)
    request = local_request(file, Path(), needs_weights=False)
    with _importing_trainer():
        from tuneyard.trainer.jobs.train.check import check_run

    check_run(request, gpu, host_memory, examples)


def export_checkpoint(checkpoint: Path, output: Path, *, trust_remote_code: bool) -> None:
    """Turn a kept checkpoint into a model that loads."""
    require("worker")
    from tuneyard.core import runs
    from tuneyard.core.settings import Settings

    from ..local.local_request import fetch_model

    _require_unused(output, runs.MODEL, runs.ADAPTER)
    with _importing_trainer():
        from tuneyard.trainer.export import writing

    output.mkdir(parents=True, exist_ok=True)
    writing.export_checkpoint(
        fetch_model(checkpoint.resolve()), output, Settings().cache, trust_remote_code=trust_remote_code
    )
    click.echo(f"The model is in {output / runs.MODEL}")
