"""Recording a run's inputs for its provenance, and holding a rerun to those of the first run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.jobs.records import is_id, parse_job_reference
from tuneyard.core.launch.metering import Activity
from tuneyard.core.provenance import (
    Ancestor,
    DataInput,
    ModelInput,
    Provenance,
    Recorded,
    Trace,
    fit_to_publish,
    last_name,
)
from tuneyard.core.runs import JobWarning, RunRequest, WarningCode
from tuneyard.core.spec.base import TEMPLATE_KEY
from tuneyard.core.storage.places import read_start

from ..modeling.source import ModelSource
from ..runtime.hashing import file_hash, sha256, text_hash
from ..runtime.limits import limiter

_TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("*.tiktoken", "tekken.json", "chat_template.*", "additional_chat_templates/*", "generation_config.json"),
)
_LARGEST_RECORD = 64 << 20
_MOST_NAMED = 10


@limiter.doing(Activity.FILES)
def trace_run(
    request: RunRequest, sources: Mapping[str, ModelSource], data: Sequence[DataInput], template: str | None
) -> Trace:
    """`sources` has the models by their keys, and `template` is the text that `data.chat_template` came to."""
    origin, data = request.origin, list(data)
    makers = {key: _maker(source) for key, source in sources.items()}
    models = {key: _with_files(source, makers[key]) for key, source in sources.items()}
    if (name := request.spec.template_name) is not None:
        if (path := request.locations.get(name)) and path.is_file():
            upload = name if is_id("file", name) else None
            size = path.stat().st_size
            data.append(DataInput(key=TEMPLATE_KEY, name=last_name(name), sha256=sha256(path), bytes=size, file=upload))
        else:
            source = ModelSource(name=name, folder=path, content_hash=text_hash(template or ""))
            models[TEMPLATE_KEY] = describe_model(source)
    models = {key: each.model_copy(update={"alias": origin.aliases.get(key)}) for key, each in models.items()}
    names = {file: last_name(filename) for file, filename in origin.filenames.items()}
    trace = Trace(
        job=origin.job,
        name=public_name(request),
        rerun_of=origin.rerun_of,
        parents=list(dict.fromkeys(each.job for each in models.values() if each.job)),
        base_model=models["model"],
        models=models,
        data=[each.model_copy(update={"name": names.get(each.file or "", each.name)}) for each in dict.fromkeys(data)],
    )
    if makers["model"] is not None:
        parent, step = makers["model"]
        trace.base_model = parent.base_model
        trace.ancestors = [Ancestor(job=parent.job, name=parent.name, step=step, data=parent.data), *parent.ancestors]
    if origin.repeats is not None:
        _require_same(trace, origin.repeats)
    return trace


def public_name(request: RunRequest) -> str | None:
    return fit_to_publish(request.origin.name if request.origin.job else request.spec.name)


def describe_model(source: ModelSource) -> ModelInput:
    if reference := parse_job_reference(source.name):
        job, step = reference
        return ModelInput(job=job, step=int(step.lstrip("0")) if step else None, hash=source.content_hash)
    name = source.name if source.folder is None else last_name(source.name)
    return ModelInput(name=name, commit=source.commit, hash=source.content_hash)


def untraced(name: str | None, model: ModelSource, teacher: ModelSource | None = None) -> Trace:
    """For a checkpoint from before runs recorded their inputs."""
    models = {key: describe_model(each) for key, each in {"model": model, "loss.teacher": teacher}.items() if each}
    parents = list(dict.fromkeys(each.job for each in models.values() if each.job))
    return Trace(name=fit_to_publish(name), parents=parents, base_model=models["model"], models=models)


def _with_files(source: ModelSource, maker: tuple[Trace, int] | None) -> ModelInput:
    model = describe_model(source)
    if (folder := source.folder) is not None:
        files = sorted({path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()})
        model.tokenizer_hash = text_hash(*(f"{path.name}:{file_hash(path)}" for path in files))
    if maker is not None:
        model.job, model.step = model.job or maker[0].job, maker[1] if source.is_checkpoint else None
    return model


def _maker(source: ModelSource) -> tuple[Trace, int] | None:
    """The run that made a model, and the step. A record that was copied beside other weights does not count."""
    if source.folder is None:
        return None
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if source.is_checkpoint:
            manifest = json.loads(_read(source.folder, runs.MANIFEST))
            resolved, step = manifest["resolved"], int(manifest["state"]["step"])
            if resolved.get("trace"):
                return Trace.model_validate(resolved["trace"]), step
            trace = untraced(resolved["spec"]["name"], ModelSource.model_validate(resolved["model"]))
            return trace.model_copy(update={"job": describe_model(source).job}), step
        provenance = Provenance.model_validate_json(_read(source.folder, runs.PROVENANCE))
        if provenance.model_hash == source.content_hash:
            return provenance, provenance.step
    return None


def _read(folder: Path, name: str) -> bytes:
    return read_start(folder, name, _LARGEST_RECORD) or b""


def _require_same(trace: Trace, first: Recorded) -> None:
    if changes := list(_changes(trace, first)):
        unnamed = len(changes) - _MOST_NAMED
        listed = "; ".join(changes[:_MOST_NAMED]) + (f"; and {unnamed:,} more" if unnamed > 0 else "")
        message = f"The inputs differ from the first run's: {listed}. Put them back, or start a new job on them."
        raise RunError(ErrorCode.INPUTS_CHANGED, message)


def _changes(trace: Trace, first: Recorded) -> Iterator[str]:
    pinned = {key: ModelInput(hash=each.content_hash) for key, each in first.models.items()}
    for key, before in (first.trace.models if first.trace else pinned).items():
        now = trace.models.get(key, ModelInput())
        if now.hash != before.hash:
            yield f"{key}: {now.name or now.job} has changed"
        elif before.tokenizer_hash not in (None, now.tokenizer_hash):
            yield f"{key}: the tokenizer, template or generation settings of {now.name or now.job} have changed"
    if first.trace is None:
        return
    were, are = ({(each.key, each.name, each.sha256): None for each in run.data} for run in (first.trace, trace))
    names_before, names_now = ({file[:2] for file in files} for files in (were, are))
    for key, name, digest in (file for file in were if file not in are):
        yield f"{key}: {name} {'has changed' if (key, name) in names_now else 'is gone'} (its SHA-256 was {digest})"
    yield from (f"{key}: {name} is new" for key, name, _ in are if (key, name) not in names_before)


def other_versions(request: RunRequest, versions: Mapping[str, str]) -> list[JobWarning]:
    first = request.origin.repeats.versions if request.origin.repeats else {}
    changes = [f"{name} {old} is now {versions[name]}" for name, old in first.items() if versions.get(name, old) != old]
    message = f"The inputs are the first run's, but {', '.join(changes)}. The result may differ."
    return [JobWarning(code=WarningCode.VERSIONS_CHANGED, message=message)] if changes else []
