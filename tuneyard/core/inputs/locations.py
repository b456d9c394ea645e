"""What a submitted spec may name, and where that is. The API checks it at submission, and the worker again."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .. import runs
from ..errors import is_disk_fault
from ..jobs.records import Status, parse_job_reference
from ..settings import Settings
from ..spec import BaseSpec
from ..spec.parsing import MAX_PROBLEMS, Problem, SpecError
from ..spec.s3_urls import SCHEME, S3Url
from ..storage import Storage
from ..storage.places import Input, Place, Remote
from ..storage.s3_client import S3CredentialsError, S3Error, S3UnreachableError
from ..store.job_store import JobStore, UnknownJobError
from ..text import printable
from . import chat_templates
from .exportable import export_problems
from .graders import grader_problems
from .model_folders import base_of, find_flaw
from .s3_sources import find_data, find_model

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_LONGEST_LINEAGE = 20


class _RefusedError(Exception):
    pass


@dataclass(frozen=True)
class Locator:
    settings: Settings
    storage: Storage
    store: JobStore
    # A server needs its model now, and only until it has loaded it.
    is_for_server: bool = False

    def locate(self, spec: BaseSpec, project: str) -> dict[str, Input]:
        """What is behind each name in the spec. Hub ids have nothing, nor has a job that is yet to finish."""
        if spec.is_server and not self.is_for_server:
            return replace(self, is_for_server=True).locate(spec, project)
        inputs: dict[str, Input] = {}
        problems = list(self._unavailable_options(spec))
        problems += grader_problems(spec.named_graders, self.settings.grader_endpoints, project)
        for field, name, is_hub_dataset in dict.fromkeys(_references(spec)):
            try:
                if is_hub_dataset:
                    _require_hub_id(name, "should be a hub id such as org/name")
                elif field == chat_templates.KEY:
                    # If it is one of the job's models too, that is fetched whole.
                    if place := self._template(name, project):
                        inputs.setdefault(name, Input(place))
                elif field not in spec.models:
                    inputs.setdefault(name, Input(self._data(name, project)))
                elif found := self._model(name, project):
                    inputs[name] = found
            except _RefusedError as error:
                problems.append(Problem(field=field, message=printable(str(error))))
            if len(problems) >= MAX_PROBLEMS:
                break
        problems = problems or list(export_problems(spec, inputs, project, self.settings.hub_tokens))
        if problems:
            self.storage.require_present()  # Or a model in it would seem to be missing.
            raise SpecError(*problems)
        return inputs

    def _unavailable_options(self, spec: BaseSpec) -> Iterator[Problem]:
        for field, options in spec.models.items():
            if options.trust_remote_code and not self.settings.allow_remote_code:
                message = "is not allowed on this service; the operator can set TUNEYARD_ALLOW_REMOTE_CODE"
                yield Problem(field=f"{field}.trust_remote_code", message=message)
        if self.storage.is_remote and spec.resources.nodes > 1:
            for key in spec.keys_needing_shared_folder:
                message = f"should be 1 with {key}, for which nodes need a shared folder; this service's storage is S3"
                yield Problem(field="resources.nodes", message=message)

    def _model(self, name: str, project: str, depth: int = 0) -> Input | None:
        if (place := self._model_place(name, project)) is None:
            return None
        try:
            flaw = find_flaw(place, require_safetensors=self.settings.require_safetensors)
            base = None if flaw else base_of(place)
        except OSError as error:
            _raise_if_outage(error)
            raise _RefusedError(f"{name} cannot be read: {error.strerror}") from error
        if flaw:
            raise _RefusedError(f"{name} {flaw}")
        if base is None:
            return Input(place)
        if depth == _LONGEST_LINEAGE:
            raise _RefusedError("is too many checkpoints away from a model; export one of them, and start from that")
        # A job or a URL is found anew on each machine. Any other name was relative to its spec, or a hub id.
        is_portable = base.folder is None or base.name.startswith(("job:", SCHEME))
        try:
            found = self._model(base.name if is_portable else str(base.folder), project, depth + 1)
            if (found is None) != (base.folder is None):
                raise _RefusedError("it is not where the checkpoint's manifest says")
        except _RefusedError as error:
            raise _RefusedError(error if depth else f"{name} needs the model it was trained from: {error}") from error
        return Input(place, found)

    def _model_place(self, name: str, project: str) -> Place | None:
        if reference := parse_job_reference(name):
            return self._job_model(*reference, project)
        if name.startswith(SCHEME):
            return self._allowed_url(name, find_model)
        if name.startswith("/"):
            return self._allowed_path(name)
        forms = "a hub id such as org/name, an absolute path, an s3:// URL, job:<id> or an alias such as bot:live"
        _require_hub_id(name, f"should be {forms}")
        return None

    def _data(self, name: str, project: str) -> Place:
        if name.startswith(SCHEME):
            return self._allowed_url(name, find_data)
        if name.startswith("/"):
            return self._allowed_path(name)
        if (file := self.storage.uploads.find(name)) and file.project == project:
            return self.storage.uploads.place(file)
        raise _RefusedError(f"{name!r} is no uploaded file or absolute path; upload it with POST /files and use its id")

    def _template(self, name: str, project: str) -> Place | None:
        if (form := chat_templates.form_of(name)) is None:
            raise _RefusedError(chat_templates.UNKNOWN_FORM)
        if form == "hub":
            return None
        if (place := self._model_place(name, project) if form == "job" else self._data(name, project)) is None:
            return None
        try:
            chat_templates.read_template(place)
        except OSError as error:
            _raise_if_outage(error)
            raise _RefusedError(f"{name} cannot be read: {error.strerror}") from error
        except chat_templates.NoTemplateError as error:
            raise _RefusedError(f"{name} {error}") from error
        return chat_templates.needed_files(place)

    def _allowed_url(self, name: str, find: Callable[[S3Url], Remote]) -> Remote:
        try:
            url, own = S3Url.parse(name), self.storage.root
            if not any(map(url.is_relative_to, self.settings.allowed_buckets)):
                raise _RefusedError(f"{name} is outside TUNEYARD_ALLOWED_BUCKETS; have it added, or upload the file")
            if isinstance(own, S3Url) and (url.is_relative_to(own) or own.is_relative_to(url)):
                raise _own_files(name)
            return find(url)
        except (S3Error, ValueError) as error:
            _raise_if_outage(error)
            raise _RefusedError(error) from error

    def _allowed_path(self, name: str) -> Path:
        roots = [root.resolve() for root in self.settings.allowed_roots]
        own = [each.resolve() for each in (self.storage.root, self.settings.cache) if isinstance(each, Path)]

        def require_allowed(path: Path, what: str) -> None:
            if not any(map(path.is_relative_to, roots)):
                raise _RefusedError(f"{what} is outside TUNEYARD_ALLOWED_ROOTS; have its folder added, or upload it")
            if any(path.is_relative_to(each) or each.is_relative_to(path) for each in own):
                raise _own_files(what)

        try:
            path = Path(os.path.realpath(name))
            require_allowed(path, name)
            # A root is often someone's home, with .env, .aws/ and the hub's token in it.
            if all(_is_hidden(path.relative_to(root)) for root in roots if path.is_relative_to(root)):
                raise _RefusedError(f"{name} is hidden, by a dot; have its folder added to TUNEYARD_ALLOWED_ROOTS")
            path.stat()
            for link, target in _links_below(path):
                require_allowed(target, f"the target of the link {link}")
        except (OSError, ValueError) as error:
            _raise_if_outage(error)
            raise _RefusedError(f"{name} does not exist or cannot be read; check the path") from error
        return path

    def _job_model(self, job_id: str, step: str | None, project: str) -> Place | None:
        try:
            job = self.store.get(job_id)
            if job.project != project:
                raise UnknownJobError(job_id)
        except UnknownJobError as error:
            raise _RefusedError(f"there is no job {job_id!r}; check the id") from error
        if job.spec.result != runs.MODEL:
            raise _RefusedError(f"{job_id} is of the kind {job.spec.kind}, which makes no model; name another job")
        outputs = self.storage.outputs
        if step is None:
            if (job.status.has_ended or self.is_for_server) and job.status is not Status.SUCCEEDED:
                raise _RefusedError(f"{job_id} is {job.status} and has no model; name a checkpoint as job:<id>@<step>")
            return outputs.place(job, runs.MODEL) if job.output and job.status.has_ended else None
        if not job.status.has_ended and not self.is_for_server:
            raise _RefusedError(f"{job_id} may still rotate its checkpoints away; wait for its end, or cancel it")
        kept = [str(number) for number in outputs.checkpoint_steps(job)]
        if step.lstrip("0") not in kept:
            raise _RefusedError(f"{job_id} has no checkpoint at step {step!r}; it keeps: {', '.join(kept) or 'none'}")
        return outputs.place(job, str(runs.checkpoint_folder(Path(), int(step.lstrip("0")))))


def _raise_if_outage(error: Exception) -> None:
    """Such an error says nothing of the spec."""
    if isinstance(error, S3UnreachableError | S3CredentialsError) or is_disk_fault(error):
        raise error


def _own_files(name: str) -> _RefusedError:
    return _RefusedError(f"{name} overlaps the service's own files; name another place, a file id or job:<id>")


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _links_below(path: Path) -> Iterator[tuple[Path, Path]]:
    """Each with its target. A link is followed only after it has been yielded."""
    folders, seen = [path] * path.is_dir(), {path}
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                target = Path(os.path.realpath(entry) if entry.is_symlink() else entry)
                if entry.is_symlink():
                    yield Path(entry), target
                if target not in seen and entry.is_dir():
                    seen.add(target)
                    folders.append(target)


def _require_hub_id(name: str, message: str) -> None:
    if not _HUB_ID.fullmatch(name) or ".." in name:
        raise _RefusedError(message)


def _references(spec: BaseSpec) -> Iterator[tuple[str, str, bool]]:
    for field, options in spec.models.items():
        yield field, options.name, False
    for field, sources in spec.data_sources.items():
        for source in sources:
            yield (field, source, False) if isinstance(source, str) else (field, source.dataset, True)
    if spec.template_name is not None:
        yield chat_templates.KEY, spec.template_name, False
