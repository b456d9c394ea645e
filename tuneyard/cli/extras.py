"""Naming the install line when a command's extra is missing."""

from importlib.util import find_spec

import click

_MODULES = {
    "service": ("fastapi", "uvicorn", "celery", "redis"),
    "worker": ("celery", "redis", "psutil", "torch", "transformers", "deepspeed", "datasets", "peft"),
}


def require(*extras: str) -> None:
    missing = [module for extra in extras for module in _MODULES[extra] if find_spec(module) is None]
    if missing:
        extra = extras[0] if len(extras) == 1 else "all"
        raise click.ClickException(
            f"this command needs {missing[0]}, which comes with the `{extra}` extra. "
            f"In a clone of Tuneyard, run: pip install '.[{extra}]' -c constraints.txt"
        )
