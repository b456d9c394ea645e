"""Which inputs can change under their names. Uploads, jobs and hub commits cannot."""

from ..spec import BaseSpec
from ..spec.s3_urls import SCHEME
from . import chat_templates


def changeable_inputs(spec: BaseSpec) -> dict[str, str]:
    """Of a spec that a service took. One name for each key that has any."""
    named = [*spec.model_references.items(), *spec.file_references]
    return {
        key: name
        for key, name in named
        if name.startswith(("/", SCHEME)) or (key == chat_templates.KEY and chat_templates.form_of(name) == "hub")
    }
