"""From what `datasets.load_dataset` would be given to a spec's sources."""

import glob
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .config import Config
from .draft import Blank, Draft

_DATA_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet|arrow|txt)(\.(gz|bz2|xz|zst))?", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SPLIT = re.compile(r"(?P<name>[\w.-]+)(?P<slice>\[(0?:(?P<rows>\d+)|[^\]]*)\])?")
_LOADERS = ("json", "csv", "parquet", "arrow", "text")
# Where a chat's role and content may be, and the usual words for each role. The readers know them all.
_MESSAGE_WORDS = {
    "role": ("role", "from", "speaker"),
    "content": ("content", "value", "text"),
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": ("tool", "function", "observation", "ipython"),
    "call": ("function_call", "tool_call"),
}


@dataclass
class Entry:
    """One dataset of the configuration."""

    places: list[Any]
    columns: dict[str, Any] = field(default_factory=dict)
    max_examples: int | None = None
    weight: float = 1

    def as_sources(self) -> list[Any]:
        weight = None if self.weight == 1 else self.weight
        settings = {"columns": self.columns or None, "weight": weight, "max_examples": self.max_examples}
        settings = {key: value for key, value in settings.items() if value is not None}
        return [
            {"source": each} | settings if settings and not isinstance(each, Blank) else each for each in self.places
        ]


def missing(what: str) -> Entry:
    return Entry([Blank(what, {"dataset": "a/b"})])


def is_usual(meaning: str, word: object) -> bool:
    return isinstance(word, str) and word.lower() in _MESSAGE_WORDS.get(meaning, ())


def local(draft: Draft, name: str) -> Entry:
    """It need not be on this machine."""
    if name.startswith("s3://"):
        return Entry([name])
    if "://" in name:
        return missing(f"a copy of the data at {name.partition('://')[0]}://, as a file or in S3")
    if (found := draft.find(name)) is not None:
        return Entry([draft.spelled(found)])
    for folder in (Path(), *draft.options.path.absolute().parents):
        if matches := sorted(glob.glob(name, root_dir=folder)):  # noqa: PTH207  It may be absolute.
            return Entry([draft.spelled(folder / each) for each in matches])
    draft.note(f"{name} is not here. A relative path in a spec starts from the spec's folder.")
    return Entry([name])


def dataset(
    draft: Draft, name: str, split: str, *, subset: str | None = None, revision: str | None = None, key: str
) -> Entry:
    """A hub id or a path. `key` is the one that gave the split."""
    if (parts := _SPLIT.fullmatch(split)) is None or (parts["slice"] and not re.match(r"\[0?:", parts["slice"])):
        draft.lost[key] = "a source is a whole split, or its first rows"
        return missing(f"the rows {split} of {name}, as a file")
    found = draft.find(name)
    if found is not None and found.is_dir():
        entry = _in_folder(draft, found, parts["name"])
    elif found is None and _HUB_ID.fullmatch(name) and not _DATA_FILE.fullmatch(name):
        named = {"dataset": name, "config": subset, "split": parts["name"], "revision": revision}
        entry = Entry([{key: value for key, value in named.items() if value and (key, value) != ("split", "train")}])
    else:
        entry = local(draft, name)
    if parts["rows"] and len(entry.places) == 1:
        entry.max_examples = int(parts["rows"])
    elif parts["slice"]:
        draft.lost[key] = f"the whole split is read, not {split}; give the source a number of rows as max_examples"
    return entry


def _in_folder(draft: Draft, folder: Path, split: str) -> Entry:
    if (folder / split).is_dir():
        return Entry([draft.spelled(folder / split)])
    files = [path for place in (folder, folder / "data") for path in sorted(place.glob("*")) if path.is_file()]
    word = re.compile(rf"(^|[^a-z]){re.escape(split.lower())}([^a-z]|$)")
    if own := [path for path in files if _DATA_FILE.fullmatch(path.name) and word.search(path.name.lower())]:
        return Entry([draft.spelled(path) for path in own])
    return Entry([draft.spelled(folder)]) if split == "train" else missing(f"the split {split} of {folder}")


def listed_dataset(draft: Draft, config: Config, default_split: str = "train", path_key: str = "path") -> Entry:
    """An item of a list of datasets, with `load_dataset`'s own arguments."""
    name, split = config.take(path_key, str, ""), config.take("split", str, default_split)
    subset, revision = config.take("name", str) or config.take("config", str), config.take("revision", str)
    files = config.take("data_files", object)
    if not name:
        return missing(f"the data of {config.prefix.rstrip('.')}, which has no {path_key}")
    if not files and "data_dir" not in config:
        return dataset(draft, name, split, subset=subset, revision=revision, key=config.name("split"))
    if name not in _LOADERS and draft.find(name) is None and _HUB_ID.fullmatch(name):
        draft.lose("data_files" if files else "data_dir", "a hub dataset is read by its config and split", config)
        return missing(f"those files of {name}, downloaded, or its config and split")
    folder = Path(config.take("data_dir", str, ""))
    if isinstance(files, dict):
        names = config.section("data_files").names(split.partition("[")[0])
    else:
        names = config.take("data_files", list[str], []) if isinstance(files, list) else [str(files or "")]
    base = draft.find(name)
    if base is not None and base.is_dir() and all(draft.find(str(base / folder / each)) for each in names):
        folder = base / folder
    places = [place for each in names for place in local(draft, each if "://" in each else str(folder / each)).places]
    entry = Entry(places) if places else missing(f"the split {split} of {config.name('data_files')}")
    if "[" in split:
        if len(places) == 1 and (parts := _SPLIT.fullmatch(split)) and parts["rows"]:
            entry.max_examples = int(parts["rows"])
        else:
            draft.lose("split", "a source is a whole split, or its first rows", config)
            return missing(f"the rows {split} of {config.name('data_files')}, as a file")
    return entry


def carry_sources(draft: Draft, key: str, entries: list[Entry], origin: str) -> None:
    if key == "data.train" and (name := draft.options.data) is not None:
        kept = entries[0] if len(entries) == 1 else Entry([])
        found = Path(name) if Path(name).exists() else None
        entries, origin = [Entry([draft.spelled(found) if found else name], kept.columns, kept.max_examples)], "--data"
    elif key == "data.train" and not any(entry.weight for entry in entries):
        entries = [missing("the training data, which the configuration does not name")]
    if sources := [source for entry in entries if entry.weight for source in entry.as_sources()]:
        draft.set(key, sources[0] if len(sources) == 1 and isinstance(sources[0], str) else sources, origin)
    if any(isinstance(each, str) and each.lower().endswith(".txt") for entry in entries for each in entry.places):
        draft.set("data.split_text_by", "line", f"{draft.title} reads a text file so")


def carry_held_out(draft: Draft, config: Config, key: str) -> None:
    if (size := config.take(key, float, 0)) >= 1:
        draft.lose(key, f"data.eval_fraction takes a share, so set it to {size:g} over the number of rows", config)
    elif size:
        draft.set("data.eval_fraction", size, config.name(key))


def carry_template(draft: Draft) -> None:
    """Jinja, or the file or the model that has it."""
    if (template := draft.carry("data.chat_template", str)) and (found := draft.find(template)):
        draft.values["data.chat_template"] = draft.spelled(found)
    draft.carry("data.template_options", dict)


def first_row(draft: Draft) -> dict[str, Any] | None:
    """Of the training data, if that is JSON on this machine."""
    source = draft.values["data.train"]
    source = source[0] if isinstance(source, list) else source
    source = source.get("source") if isinstance(source, dict) else source
    if not isinstance(source, str) or not source.lower().endswith((".json", ".jsonl")):
        return None
    try:
        with (draft.options.spec_folder.resolve() / source).resolve().open(encoding="utf-8-sig") as file:
            row, _ = json.JSONDecoder().raw_decode(file.read(1 << 24).lstrip("[ \t\r\n"))
    except (OSError, ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None
