"""Where a model's files are. A hub name is pinned to a commit and a folder to its content, once per run."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from pydantic import BaseModel

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.model_folders import (
    LICENCE_FILES,
    MODEL_CARD,
    NEEDS_SAFETENSORS,
    PICKLED,
    SAFETENSORS,
    find_flaw,
    has_weights,
    is_checkpoint,
)
from tuneyard.core.settings import Settings
from tuneyard.core.spec import ModelOptions
from tuneyard.trainer.hashing import remembered_file_hash, text_hash

log = logging.getLogger(__name__)

_SETTINGS_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_EXPORTED_PATTERNS = [MODEL_CARD, *LICENCE_FILES, "tokenizer.model.v*"]
_OTHER_RUNTIMES_PATTERNS = ["*/*.json", "*/*.txt", "*/*.model"]


class ModelSource(BaseModel):
    name: str
    commit: str | None = None
    folder: Path | None = None
    content_hash: str | None = None

    @property
    def identity(self) -> str | None:
        return self.commit or self.content_hash

    @property
    def is_checkpoint(self) -> bool:
        return self.folder is not None and is_checkpoint(self.folder)


def resolve_source(options: ModelOptions, folder: Path | None, cache: Path, pinned_commit: str | None) -> ModelSource:
    """`folder` is None for a hub id. No weights are downloaded."""
    if folder is None:
        snapshot = _snapshot(options.name, pinned_commit or options.revision)
        _require_sound(options.name, snapshot)
        return ModelSource(name=options.name, commit=snapshot.name)
    if options.revision is not None:
        raise RunError(
            ErrorCode.INVALID_SPEC, f"A revision is for hub models, and {options.name} is a folder. Remove it."
        )
    if not (folder / "config.json").is_file():
        hint = (
            f"Name its {runs.MODEL}/ folder" if (folder / runs.MODEL).is_dir() else "Name a transformers model's folder"
        )
        raise RunError(ErrorCode.MODEL_NOT_FOUND, f"{options.name} has no config.json. {hint}, or a hub id.")
    source = ModelSource(name=options.name, folder=folder)
    if not source.is_checkpoint and not has_weights(folder):
        raise _no_weights(options.name)
    _require_sound(options.name, folder)
    return source.model_copy(update={"content_hash": content_hash(source, cache)})


def content_hash(source: ModelSource, cache: Path) -> str:
    assert source.folder is not None
    if source.is_checkpoint:
        # The manifest has each file's hash. Its other fields may be rewritten after an evaluation.
        manifest = json.loads((source.folder / runs.MANIFEST).read_bytes())
        # Its base is known by content, since each machine may have that in another folder.
        manifest.get("recipe", {}).get("source", {}).pop("folder", None)
        return text_hash(json.dumps([manifest.get("files"), manifest.get("recipe")]))
    patterns = ["config.json", "model*.safetensors", "pytorch_model*.bin"]
    files = sorted(path for pattern in patterns for path in source.folder.glob(pattern))
    return text_hash(*(f"{path.name}:{remembered_file_hash(path, cache)}" for path in files))


def settings_folder(source: ModelSource) -> Path:
    """A folder with the configuration and the tokenizer."""
    return source.folder or _snapshot(source.name, source.commit)


def download_weights(source: ModelSource) -> Path:
    """Fetch one set of weights, where a repository may hold several, and return the folder."""
    folder = settings_folder(source)
    _require_sound(source.name, folder)
    if source.folder is not None:
        return folder
    is_strict = Settings().require_safetensors
    with _hub_errors(source.name):
        _download_for_export(source)
        for name in SAFETENSORS if is_strict else (*SAFETENSORS, *PICKLED):
            try:
                path = Path(hub.hf_hub_download(source.name, name, revision=source.commit))
            except hub_errors.EntryNotFoundError as error:
                if isinstance(error, hub_errors.LocalEntryNotFoundError) and not has_weights(folder):
                    raise
                continue
            if name.endswith(".json"):
                shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
                hub.snapshot_download(source.name, revision=source.commit, allow_patterns=shards)
            return folder
    if is_strict:
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, f"{source.name} {NEEDS_SAFETENSORS}.")
    raise _no_weights(source.name)


def _download_for_export(source: ModelSource) -> None:
    """What the export passes on, and training does not read. A cache that was filled for training may lack it."""
    try:
        hub.snapshot_download(source.name, revision=source.commit, allow_patterns=_EXPORTED_PATTERNS)
    except hub_errors.LocalEntryNotFoundError:
        if not hub.is_offline_mode():
            raise
        log.warning("The hub cache lacks the licence or the card of %s, so the export cannot pass it on.", source.name)


def _require_sound(name: str, folder: Path) -> None:
    if flaw := find_flaw(folder, require_safetensors=Settings().require_safetensors):
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, f"{name} {flaw}.")


def _no_weights(name: str) -> RunError:
    return RunError(
        ErrorCode.MODEL_NOT_FOUND, f"{name} has no model.safetensors. Name a model in transformers' format."
    )


def _snapshot(name: str, revision: str | None) -> Path:
    with _hub_errors(name):
        folder = hub.snapshot_download(
            name, revision=revision, allow_patterns=_SETTINGS_PATTERNS, ignore_patterns=_OTHER_RUNTIMES_PATTERNS
        )
    return Path(folder)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    token_advice = "set HF_TOKEN, where the worker or `tuneyard train` runs, to the token of an account with access"
    not_found = (
        f"No model {name} was found. Check the spelling of the hub id or folder; if it is private, {token_advice}."
    )
    try:
        yield
    except hub_errors.GatedRepoError as error:
        message = f"{name} is gated. Accept its terms on the hub, and {token_advice}."
        raise RunError(ErrorCode.MODEL_ACCESS_DENIED, message) from error
    except hub_errors.RevisionNotFoundError as error:
        message = f"{name} has no such revision. Correct or remove model.revision, or loss.teacher.revision."
        raise RunError(ErrorCode.MODEL_NOT_FOUND, message) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise RunError(ErrorCode.MODEL_NOT_FOUND, not_found) from error
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError, hub_errors.OfflineModeIsEnabled) as error:
        if hub.is_offline_mode():
            message = f"{name} is not in the hub cache, and HF_HUB_OFFLINE is set. Download it first, or unset that."
            raise RunError(ErrorCode.MODEL_NOT_FOUND, message) from error
        # Mirrors answer with a bare status, which the client wraps as a cache miss.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            raise RunError(ErrorCode.MODEL_NOT_FOUND, not_found) from error
        message = f"The model hub did not answer for {name}. Check the network, or set HF_ENDPOINT to a mirror."
        raise RunError(ErrorCode.HUB_UNREACHABLE, message) from error
