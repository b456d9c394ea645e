"""From a spec file to what the trainer needs on this machine."""

from pathlib import Path

import click

from tuneyard.core.endpoints import named_endpoints
from tuneyard.core.inputs import chat_templates
from tuneyard.core.inputs.fetching import Fetcher
from tuneyard.core.inputs.graders import grader_problems
from tuneyard.core.inputs.model_folders import base_of
from tuneyard.core.inputs.s3_sources import find_data, find_model, without_weights
from tuneyard.core.jobs.aliases import alias_in
from tuneyard.core.jobs.records import is_id, parse_job_reference
from tuneyard.core.runs import RunRequest
from tuneyard.core.settings import Settings
from tuneyard.core.spec.parsing import SpecError
from tuneyard.core.spec.s3_urls import SCHEME, S3Url
from tuneyard.core.storage.places import Input, Place, Remote
from tuneyard.core.storage.retry_budget import RetryBudget

from ..specs.spec_files import SpecFile

_RETRY_SECONDS = 60


def local_request(file: SpecFile, output: Path, *, needs_weights: bool = True) -> RunRequest:
    spec, locations, settings = file.spec, dict(file.paths), Settings()
    if spec.is_server:
        raise SpecError.at("kind", "needs the service; to try a model here, use `tuneyard chat`")
    if problems := grader_problems(spec.named_graders, settings.grader_endpoints, project=None):
        raise SpecError(*problems)
    for field, sources in spec.data_sources.items():
        for name in (source for source in sources if isinstance(source, str)):
            if name.startswith(SCHEME):
                locations[name] = _fetch(Input(find_data(S3Url.parse(name))))
            elif name not in locations:
                raise file.not_found(field, name)
    for field, model in spec.models.items():
        if parse_job_reference(model.name):
            raise SpecError.at(field, "job:<id> needs the service; name the run's model/ or checkpoint folder")
        if alias_in(model.name) and model.name not in locations:
            raise SpecError.at(field, "an alias needs the service; name the run's model/ or checkpoint folder")
        if model.name.startswith(("/", ".", "~")) and model.name not in locations:
            raise file.not_found(field, model.name)
        place = find_model(S3Url.parse(model.name)) if model.name.startswith(SCHEME) else locations.get(model.name)
        if place is not None and needs_weights:
            locations[model.name] = fetch_model(place)
        elif isinstance(place, Remote):
            locations[model.name] = _fetch(Input(without_weights(place)))
    if (template := spec.template_name) and template not in locations and (found := _template(file, template)):
        locations[template] = found
    return RunRequest(
        stage=spec.first_attempt_stage,
        spec=spec,
        output=output.resolve(),
        locations=locations,
        cache=settings.cache_settings,
        endpoints=named_endpoints(spec.named_graders, settings.grader_endpoints),
    )


def _template(file: SpecFile, name: str) -> Path | None:
    """None for a hub id."""
    place: Place | None = file.paths.get(name)
    if place is None:
        if (form := chat_templates.form_of(name)) == "hub":
            return None
        if form is None:
            raise SpecError.at(chat_templates.KEY, chat_templates.UNKNOWN_FORM)
        if form == "job" or is_id("file", name):
            raise SpecError.at(chat_templates.KEY, f"{name} needs the service; name a file or a model's folder")
        if not name.startswith(SCHEME):
            raise file.not_found(chat_templates.KEY, name)
        try:
            place = find_data(S3Url.parse(name))
        except ValueError as error:
            raise SpecError.at(chat_templates.KEY, str(error)) from error
    chat_templates.require_template(name, place)  # Before it is fetched, as it could be of any size.
    return _fetch(Input(chat_templates.needed_files(place)))


def fetch_model(model: Place) -> Path:
    return _fetch(_with_base(model))


def _fetch(wanted: Input) -> Path:
    """It stays in the cache at least until the command ends."""
    retry_budget = RetryBudget(lambda: _RETRY_SECONDS)
    fetcher = Fetcher(Settings().cache, retry_budget, lambda news: click.echo(news, err=True))
    return click.get_current_context().with_resource(fetcher).fetch(wanted)


def _with_base(model: Place, seen: tuple[str, ...] = ()) -> Input:
    """A checkpoint that was trained from an `s3://` model needs that on this machine too."""
    base = base_of(model)
    if base is None or not base.name.startswith(SCHEME) or base.name in seen:
        return Input(model)
    return Input(model, _with_base(find_model(S3Url.parse(base.name)), (*seen, base.name)))
