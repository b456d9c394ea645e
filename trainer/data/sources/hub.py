"""Datasets on a model hub: which files make up a split at one commit.

The files go through the same readers as local ones. `load_dataset` would infer types, turning 007 into 7, and would
take a dataset's name for a local path.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download, is_offline_mode, try_to_load_from_cache
from pydantic import BaseModel

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.files import require_space, write_atomically
from tuneyard.core.spec import HubDataset
from tuneyard.reading.readers.formats import format_suffix

from ...runtime.hashing import text_hash
from ...runtime.hub import calling_hub
from ..errors import invalid, not_found
from .folders import in_natural_order, is_data_file, is_hidden
from .splits import SPLIT_WORDS, splits_named

_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}")


class HubFile(NamedTuple):
    dataset: str
    commit: str
    path: str


class _Listing(BaseModel):
    commit: str
    files: list[str]
    configs: list[dict[str, Any]]
    sizes: dict[str, int] = {}


def list_split(source: HubDataset, commit: str | None, cache: Path, warnings: list[str]) -> list[HubFile]:
    listing = _listing(source, commit, cache, warnings)
    files = [path for path in listing.files if is_data_file(path) and not is_hidden(path)]
    splits = _splits(_config(source, listing.configs), files)
    if not splits:
        raise not_found(f"The hub dataset {source.dataset} has no JSON, CSV, Parquet, Arrow or text files to read.")
    alias = next((split for split, words in SPLIT_WORDS.items() if source.split in words), "")
    paths = splits.get(source.split) or splits.get(alias)
    if not paths:
        advice = " For a part of a split, use data.max_examples." if "[" in source.split else ""
        raise not_found(
            f"The hub dataset {source.dataset} has no split {source.split!r}. Use one of: {', '.join(splits)}.{advice}"
        )
    return [HubFile(source.dataset, listing.commit, path) for path in in_natural_order(paths)]


def require_room(files: Sequence[HubFile], cache: Path, max_bytes: float) -> None:
    """By their listings, before any is downloaded."""
    sources = {(file.dataset, file.commit) for file in files}
    listings = {(name, commit): _listing(HubDataset(dataset=name), commit, cache, []) for name, commit in sources}
    sizes = {file: listings[file.dataset, file.commit].sizes.get(file.path, 0) for file in files}
    if (total := sum(sizes.values())) > max_bytes:
        raise invalid(
            f"The data on the hub has {total:,} bytes, and a job may have {max_bytes:,}. Use a smaller config or "
            "split. The limit is the workers' TUNEYARD_MAX_UNPACKED_BYTES."
        )
    missing = (
        size
        for file, size in sizes.items()
        if not try_to_load_from_cache(file.dataset, file.path, revision=file.commit, repo_type="dataset")
    )
    require_space(Path(constants.HF_HUB_CACHE), sum(missing), "The data")


def download(file: HubFile) -> Path:
    with calling_hub("dataset", file.dataset):
        return Path(hf_hub_download(file.dataset, file.path, repo_type="dataset", revision=file.commit))


def _listing(source: HubDataset, commit: str | None, cache: Path, warnings: list[str]) -> _Listing:
    """Listings are remembered, so that a pinned commit needs no hub and a known dataset works offline."""
    api = HfApi()

    def cache_file(revision: str | None) -> Path:
        return cache / "hub" / text_hash(api.endpoint, source.dataset, revision or "main")

    revision = commit or source.revision
    if commit and cache_file(commit).exists():
        return _Listing.model_validate_json(cache_file(commit).read_bytes())
    try:
        with calling_hub("dataset", source.dataset):
            info = api.dataset_info(source.dataset, revision=revision)
            # Its `siblings` stop short in a large repository.
            tree = api.list_repo_tree(source.dataset, repo_type="dataset", revision=info.sha, recursive=True)
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    except RunError as error:
        if not (error.code is ErrorCode.HUB_UNREACHABLE or is_offline_mode()) or not cache_file(revision).exists():
            raise
        listing = _Listing.model_validate_json(cache_file(revision).read_bytes())
        warnings.append(f"The hub cannot be reached, so {source.dataset} is used as last seen ({listing.commit[:12]}).")
        return listing

    configs = info.card_data.get("configs") if info.card_data else None
    listing = _Listing(
        commit=str(info.sha),
        files=list(sizes),
        sizes=sizes,
        configs=[config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else [],
    )
    cache_file(revision).parent.mkdir(parents=True, exist_ok=True)
    for name in {revision, listing.commit}:
        write_atomically(cache_file(name), listing.model_dump_json())
    return listing


def _config(source: HubDataset, configs: list[dict[str, Any]]) -> dict[str, Any]:
    named = {str(config.get("config_name", "default")): config for config in configs} or {"default": {}}
    defaults = [name for name, config in named.items() if config.get("default") or name == "default" or len(named) == 1]
    name = source.config or next(iter(defaults), None)
    if name not in named:
        problem = f"has no config {name!r}" if name else "has several configs"
        raise not_found(f"The hub dataset {source.dataset} {problem}. Set config to one of: {', '.join(named)}.")
    return named[name]


def _splits(config: dict[str, Any], files: list[str]) -> dict[str, list[str]]:
    """Each split's files, as the dataset's card lists them, or else by their names.

    `datasets.data_files` needs a file system, where this has a cached listing. In 4 of 14 layouts, its version 5.2 also
    put held-out files in the training split, such as `Test.csv`, `testset.jsonl` and `train/val.csv`.
    """
    folder = f"{str(config['data_dir']).strip('/')}/" if config.get("data_dir") else ""
    files = [path for path in files if path.startswith(folder)]
    splits: dict[str, list[str]] = {}
    if declared := config.get("data_files"):
        for entry in declared if isinstance(declared, list) else [declared]:
            split, patterns = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
            for pattern in patterns if isinstance(patterns, list) else [patterns]:
                steps = (folder + str(pattern).removeprefix("./")).split("/")
                splits.setdefault(str(split), []).extend(path for path in files if _matches(path.split("/"), steps))
        return {split: list(dict.fromkeys(paths)) for split, paths in splits.items() if paths}

    files = [path for path in files if format_suffix(path) != ".md"]
    for path in files:
        if split := _split_of(path.removeprefix(folder)):
            splits.setdefault(split, []).append(path)
    return splits or ({"train": files} if files else {})


def _split_of(path: str) -> str | None:
    shard = _SHARD.search(path)
    # As `push_to_hub` writes them. There `train_sft` and `train_gen` are two splits, and not parts of one.
    if shard and path.startswith(f"data/{shard[1]}-") and not any(shard[1] in words for words in SPLIT_WORDS.values()):
        return shard[1]
    return next(reversed(splits_named(path)), None) or (shard[1] if shard else None)


def _matches(parts: list[str], steps: list[str]) -> bool:
    if not parts or not steps:
        return not parts and not steps
    if steps[0] == "**":
        return len(steps) == 1 or any(_matches(parts[skip:], steps[1:]) for skip in range(len(parts)))
    return fnmatchcase(parts[0], steps[0]) and _matches(parts[1:], steps[1:])
