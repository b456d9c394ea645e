"""Where a model's files are. A hub name is pinned to a commit and a folder to its content, once per run."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from pydantic import BaseModel

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.files import require_space
from tuneyard.core.inputs.model_folders import (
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

from ..runtime.hashing import file_hash, remembered_file_hash, text_hash
from ..runtime.hub import calling_hub

log = logging.getLogger(__name__)

_SETTINGS_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_EXPORTED_PATTERNS = [MODEL_CARD, *LICENCE_FILES, "tokenizer.model.v*"]
_OTHER_RUNTIMES_PATTERNS = ["*/*.json", "*/*.txt", "*/*.model"]
_BORROWED_CODE = re.compile(r'"([\w.-]+/[\w.-]+)--\w+\.\w+"')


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
        if options.trust_remote_code:
            _download_borrowed_code(snapshot)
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
    if options.trust_remote_code:
        _download_borrowed_code(folder)
    return source.model_copy(update={"content_hash": content_hash(source, cache)})


def content_hash(source: ModelSource, cache: Path) -> str:
    assert source.folder is not None
    if source.is_checkpoint:
        # The manifest has each file's hash. Its other fields may be rewritten after an evaluation.
        manifest = json.loads((source.folder / runs.MANIFEST).read_bytes())
        # Its base is known by content, since each machine may have that in another folder.
        manifest.get("recipe", {}).get("source", {}).pop("folder", None)
        return text_hash(json.dumps([manifest.get("files"), manifest.get("recipe")]))
    return weights_hash(source.folder, lambda path: remembered_file_hash(path, cache))


def weights_hash(folder: Path, hash_of: Callable[[Path], str] = file_hash) -> str:
    patterns = ["config.json", "model*.safetensors", "pytorch_model*.bin"]
    files = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return text_hash(*(f"{path.name}:{hash_of(path)}" for path in files))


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
    with calling_hub("model", source.name):
        _download_for_export(source)
        for name in SAFETENSORS if is_strict else (*SAFETENSORS, *PICKLED):
            if _is_known_absent(source, name):
                continue
            if not name.endswith(".json") and not has_weights(folder):
                _require_room(source, [name])
            try:
                path = Path(hub.hf_hub_download(source.name, name, revision=source.commit))
            except hub_errors.EntryNotFoundError as error:
                if isinstance(error, hub_errors.LocalEntryNotFoundError) and not has_weights(folder):
                    raise
                continue
            if name.endswith(".json"):
                _download_shards(source, path)
            return folder
    if is_strict:
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, f"{source.name} {NEEDS_SAFETENSORS}.")
    raise _no_weights(source.name)


def _is_known_absent(source: ModelSource, name: str) -> bool:
    """The cache remembers what a commit lacks, so a model that it holds costs no request."""
    cached = hub.try_to_load_from_cache(source.name, name, revision=source.commit)
    return cached is not None and not isinstance(cached, str)


def _require_room(source: ModelSource, names: list[str]) -> None:
    if missing := {name for name in names if not hub.try_to_load_from_cache(source.name, name, revision=source.commit)}:
        tree = hub.HfApi().list_repo_tree(source.name, revision=source.commit, recursive=True)
        size = sum(entry.size for entry in tree if isinstance(entry, hub.RepoFile) and entry.path in missing)
        require_space(Path(hub.constants.HF_HUB_CACHE), size, f"The model {source.name}")


def _download_shards(source: ModelSource, index: Path) -> None:
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"{source.name} has a damaged {index.name}. Use another revision, or ask its owner."
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, message) from error
    _require_room(source, shards)
    hub.snapshot_download(source.name, revision=source.commit, allow_patterns=shards)
    for shard in shards:  # That passes over any that the listing lacks.
        hub.hf_hub_download(source.name, shard, revision=source.commit)


def _download_borrowed_code(folder: Path) -> None:
    """`auto_map` may name code in another repository. transformers would report an outage there as a broken model."""
    texts = (path.read_text(errors="replace") for path in folder.glob("*config.json"))
    for name in sorted({name for text in texts for name in _BORROWED_CODE.findall(text)}):
        try:
            with calling_hub("model", name):
                hub.snapshot_download(name, allow_patterns=["*.py"])
        except RunError as error:
            if error.code is ErrorCode.HUB_UNREACHABLE:  # Else it may be for a class that is never loaded.
                raise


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
    with calling_hub("model", name):
        folder = hub.snapshot_download(
            name, revision=revision, allow_patterns=_SETTINGS_PATTERNS, ignore_patterns=_OTHER_RUNTIMES_PATTERNS
        )
    return Path(folder)
