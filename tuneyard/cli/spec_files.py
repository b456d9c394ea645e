"""A spec in a file, whose paths are relative to it."""

from pathlib import Path

import click

from tuneyard.core.spec import Spec

spec_argument = click.argument(
    "spec_path", metavar="SPEC", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)


def local_paths(spec: Spec, spec_path: Path) -> dict[str, Path]:
    """Those of the spec's names that are files or folders on this machine."""
    names = [*(options.name for options in spec.models.values()), *spec.data_files]
    paths = {name: spec_path.parent / Path(name).expanduser() for name in names}
    return {name: path.resolve() for name, path in paths.items() if path.exists()}
