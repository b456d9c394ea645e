"""From specs on this machine to ones that the service can run."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tuneyard.client import Client, Job, Sweep
from tuneyard.core.inputs import chat_templates
from tuneyard.core.jobs.records import is_id, parse_job_reference
from tuneyard.core.spec import AnySpec
from tuneyard.core.spec.s3_urls import SCHEME

from ..specs.spec_files import SpecFile
from ..specs.sweep_files import SweepFile
from ..terminal.progress import transfer_bar
from .ids import find_job

# They stand for the files that are yet to be uploaded. The service checks nothing about them.
_ANY_DATA = {"dataset": "to-be/uploaded"}
_ANY_TEMPLATE = "default"
# What can lie between a key and the name that it holds.
_INSIDE = re.compile(r"(\.\d+)?(\.name|\.source)?$")


class _Renaming(NamedTuple):
    """What the service is to be told in place of each local name."""

    fields: Collection[str]
    names: Mapping[str, Any]
    templates: Mapping[str, str]

    def __call__(self, value: Any, key: str = "") -> Any:
        """`value` lies at `key` of a spec."""
        if isinstance(value, list):
            return [self(item, f"{key}.{number}") for number, item in enumerate(value)]
        if isinstance(value, dict):
            return {name: self(item, f"{key}.{name}" if key else name) for name, item in value.items()}
        if key == chat_templates.KEY:
            return self.templates.get(value, value)
        return self.names.get(value, value) if _INSIDE.sub("", key, count=1) in self.fields else value


def submit_file(client: Client, file: SpecFile) -> Job:
    return client.submit(_upload(client, [file])(_given(file.spec)))


def submit_sweep(client: Client, file: SweepFile) -> Sweep:
    renamed, document = _upload(client, file.members), file.document
    vary = {
        key: [renamed(value, key) for value in choices] if isinstance(choices, list) else choices
        for key, choices in document["vary"].items()
    }
    options = {name: value for name, value in document.items() if name not in ("spec", "vary")}
    return client.submit_sweep(renamed(document["spec"]), vary, **options)


def _given(spec: AnySpec) -> dict[str, Any]:
    """Only the keys that were given, so that a service of an older release takes it."""
    return spec.model_dump(mode="json", exclude_unset=True)


def _upload(client: Client, files: Sequence[SpecFile]) -> _Renaming:
    """Local files are uploaded once, other local paths made absolute, and jobs' ids completed."""
    for file in files:
        _require_found(file)
    specs, paths = [file.spec for file in files], {name: path for file in files for name, path in file.paths.items()}
    fields = {field for spec in specs for field in (*spec.models, *spec.data_sources)}
    names = {name: str(path) for name, path in paths.items()}
    for name in dict.fromkeys(name for spec in specs for name in spec.model_names):
        if reference := parse_job_reference(name):
            names[name] = f"job:{find_job(client, reference[0])}" + "".join(name.partition("@")[1:])

    uploads = {name: paths[name] for spec in specs for name in spec.file_names if name in paths}
    uploads = {name: path for name, path in uploads.items() if path.is_file()}
    template_names = {spec.template_name for spec in specs if spec.template_name}

    def renaming(data: Mapping[str, Any], templates: Mapping[str, str]) -> _Renaming:
        known = {**names, **templates}
        return _Renaming(fields, {**names, **data}, {name: known[name] for name in template_names & known.keys()})

    if uploads:  # Before an upload that may take an hour.
        stand_ins = renaming(dict.fromkeys(uploads, _ANY_DATA), dict.fromkeys(uploads, _ANY_TEMPLATE))
        client.validate(stand_ins(_given(specs[0])))
    for template in template_names & uploads.keys():
        chat_templates.require_template(template, uploads[template])
    ids = {}
    for name, path in uploads.items():
        with transfer_bar(f"Uploading {name}") as on_progress:
            ids[name] = client.upload(path, on_progress=on_progress).id
    return renaming(ids, ids)


def _require_found(file: SpecFile) -> None:
    template = file.spec.template_name
    template_file = [template] if template and chat_templates.form_of(template) == "place" else []
    for field, sources in (file.spec.data_sources | {chat_templates.KEY: [*template_file]}).items():
        for name in (each for each in sources if isinstance(each, str) and each not in file.paths):
            if not (is_id("file", name) or name.startswith(("/", SCHEME))):
                raise file.not_found(field, name)
