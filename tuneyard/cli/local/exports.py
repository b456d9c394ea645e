"""What an export on this machine needs, in place of what a service's worker would give it."""

from contextlib import suppress
from pathlib import Path

import click

from tuneyard.core import llama_cpp, runs
from tuneyard.core.inputs.exportable import ON_THE_HUB_ALREADY
from tuneyard.core.inputs.model_folders import document, section
from tuneyard.core.runs import RunRequest
from tuneyard.core.settings import Settings
from tuneyard.core.spec import ExportSpec, ToHub
from tuneyard.core.spec.parsing import SpecError


def for_export(request: RunRequest) -> RunRequest:
    spec, tools = request.spec_as(ExportSpec), Settings().llama_cpp
    folder = request.locations.get(spec.model_options.name)
    if isinstance(spec.to, ToHub):
        from huggingface_hub import get_token

        if folder is None:
            raise SpecError.at("model", f"{spec.model_options.name} is no folder, or {ON_THE_HUB_ALREADY}")
        if (token := get_token()) is None:
            raise click.ClickException("An upload needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        return request.model_copy(update={"hub_token": token})
    if not llama_cpp.is_installed(tools):
        raise click.ClickException(f"An export to GGUF needs {llama_cpp.NAME}. Run {llama_cpp.HOW_TO_INSTALL}.")
    return request.model_copy(
        update={"llama_cpp": tools, "spec": spec.with_system(_trained_system(folder) if folder else None)}
    )


def _trained_system(folder: Path) -> str | None:
    """A checkpoint has its run's spec in it, and a run's model has it beside it."""
    resolved = section(document(folder, runs.MANIFEST), "resolved")
    if folder.name == runs.MODEL:
        with suppress(PermissionError):
            resolved = document(folder.parent, runs.RESOLVED_SPEC)
    return system if isinstance(system := section(resolved, "spec", "data").get("system"), str) else None
