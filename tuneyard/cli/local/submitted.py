"""What a local run was started with, kept in its folder for `tuneyard rerun`."""

from pathlib import Path
from typing import Literal

import click
from pydantic import BaseModel

from tuneyard.core import runs
from tuneyard.core.files import write_atomically
from tuneyard.core.jobs.reruns import pinned
from tuneyard.core.provenance import Recorded
from tuneyard.core.spec import AnySpec
from tuneyard.core.text import printable

from ..specs.spec_files import SpecFile

_FILE = "submitted_spec.json"


class _Submitted(BaseModel):
    format_version: Literal[1] = 1
    spec: AnySpec
    paths: dict[str, Path]


def remember(spec: AnySpec, paths: dict[str, Path], output: Path) -> None:
    write_atomically(output / _FILE, _Submitted(spec=spec, paths=paths).model_dump_json(indent=2))


def recall(run: Path) -> tuple[SpecFile, Recorded]:
    """The spec to run again, and the inputs that it must find."""
    try:
        submitted = _Submitted.model_validate_json((run / _FILE).read_bytes())
        recorded = Recorded.model_validate_json((run / runs.RESOLVED_SPEC).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        message = f"{run} has no readable {_FILE} and {runs.RESOLVED_SPEC}; name the --output of a `tuneyard train`"
        raise click.ClickException(message) from error
    if gone := [str(path) for path in submitted.paths.values() if not path.exists()]:
        raise click.ClickException(printable(f"{run} cannot be rerun on the same inputs. Gone: {', '.join(gone)}"))
    if recorded.trace is None and submitted.spec.file_names:
        raise click.ClickException(f"{run} has no record of what its data held; train its spec anew")
    return SpecFile(pinned(submitted.spec, recorded), run, submitted.paths), recorded
