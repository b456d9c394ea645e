"""Which files of a folder are data, and in what order."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from tuneyard.core.text import printable
from tuneyard.reading.readers.arrays import ARRAY_NAMES
from tuneyard.reading.readers.formats import FORMAT_OF_SUFFIX, format_suffix
from tuneyard.reading.report import counted

from ..errors import invalid, not_found
from .splits import SPLIT_WORDS, for_evaluation, for_training

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog)(\.(md|txt))?|dataset_(infos?|dict)\.json", re.IGNORECASE
)


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "__", "~$")) for part in PurePosixPath(path).parts)


def is_data_file(path: str) -> bool:
    name = PurePosixPath(path).name
    return format_suffix(name) in FORMAT_OF_SUFFIX and not _ABOUT_THE_DATA.fullmatch(name)


def in_natural_order(paths: Iterable[str]) -> list[str]:
    """`part-2` comes before `part-10`."""
    return sorted(paths, key=lambda path: (re.sub(r"[0-9]+", lambda number: number[0].zfill(20), path), path))


def list_folder(folder: Path, source: str, split: str, warnings: list[str], *, is_trained_on: bool) -> list[str]:
    """The data files, as paths inside `folder`. The empty path stands for the token arrays in it."""
    members = in_natural_order(_walk(folder, folder.resolve(), source, ()))
    if "dataset_dict.json" in members:
        saved = _choose_split(_saved_list(folder, "dataset_dict.json", "splits", source), source, split, warnings)
        return _saved_dataset(folder, f"{saved}/", members, source)
    if "state.json" in members and "dataset_info.json" in members:
        return _saved_dataset(folder, "", members, source)
    if set(ARRAY_NAMES) <= set(members):
        # LongAlign writes sorted and packed copies of them beside them.
        if others := [member for member in members if member not in ARRAY_NAMES]:
            warnings.append(f"{source}: only {' and '.join(ARRAY_NAMES)} are read, and not {_some(others)}.")
        return [""]

    files = [member for member in members if is_data_file(member)]
    if not files:
        raise not_found(
            f"{source} holds no data files. Give them one of the endings {', '.join(FORMAT_OF_SUFFIX)}, or name each."
        )
    if skipped := [member for member in members if not is_data_file(member)]:
        warnings.append(f"{source}: {counted(len(skipped), 'file')} not read as data ({_some(skipped)}).")
    chosen = for_training(files) if split == "train" else for_evaluation(files, also_trained_on=is_trained_on)
    if not chosen:
        raise invalid(
            f"{source} holds only files of a held-out split ({_some(files)}). To train on one, name it itself."
        )
    if left := sorted(set(files) - set(chosen)):
        warnings.append(
            f"{source}: data.{split} leaves out {_some(left)}, named for another split. To use one, name it itself."
        )
    return chosen


def _some(names: list[str]) -> str:
    return printable(", ".join(names[:5])) + (", ..." if len(names) > 5 else "")


def _walk(folder: Path, root: Path, source: str, parents: tuple[Path, ...], prefix: str = "") -> Iterator[str]:
    for path in folder.iterdir():
        member = prefix + path.name
        if is_hidden(path.name):
            continue
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(root):
            raise invalid(
                f"{source}/{member} is a link that leads out of the folder. Put a copy there, or name it as a source."
            )
        if path.is_dir():
            if target != root and target not in parents:
                yield from _walk(path, root, source, (*parents, target), f"{member}/")
        elif path.is_file():
            yield member
        elif is_data_file(member):
            raise not_found(f"{source}/{member} is a broken link or not a file. Remove it.")


def _saved_list(folder: Path, member: str, key: str, source: str) -> list[str]:
    try:
        entries = json.loads((folder / member).read_bytes())[key]
        return [str(entry["filename"] if isinstance(entry, dict) else entry) for entry in entries]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise invalid(f"{source}/{member} is damaged. Save the dataset again.") from error


def _choose_split(splits: list[str], source: str, split: str, warnings: list[str]) -> str:
    if len(splits) == 1:
        return splits[0]
    for word in SPLIT_WORDS["train"] if split == "train" else SPLIT_WORDS["validation"] + SPLIT_WORDS["test"]:
        if word in splits:
            warnings.append(f"{source} has several splits; data.{split} uses {word!r}.")
            return word
    raise invalid(f"{source} has the splits {', '.join(splits)}. Name one's folder in data.{split}.")


def _saved_dataset(folder: Path, prefix: str, members: list[str], source: str) -> list[str]:
    """The Arrow files that `save_to_disk` lists. The folder can also hold cached results of `map`."""
    state = f"{prefix}state.json"
    files = (
        [prefix + name for name in _saved_list(folder, state, "_data_files", source)] if state in members else [state]
    )
    if missing := [file for file in files if file not in members]:
        raise not_found(f"{source} lacks {missing[0]}. Save or copy the dataset again.")
    return files
