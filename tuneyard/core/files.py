"""Writing files and folders so that they appear whole or not at all, and survive a power cut."""

import os
import secrets
import shutil
from pathlib import Path


def hidden_twin(path: Path) -> Path:
    """A unique name beside `path` for work in progress. Names that start with a dot are never artifacts."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = hidden_twin(path)
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def publish_folder(partial: Path, final: Path) -> None:
    """Flush a finished folder and give it its final name, in place of any folder that had it."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    remove_folder(final)
    partial.rename(final)
    sync(final.parent)


def remove_folder(folder: Path) -> None:
    """Take the name away first, so that no reader finds half a folder."""
    doomed = hidden_twin(folder)
    try:
        folder.rename(doomed)
    except FileNotFoundError:
        return
    shutil.rmtree(doomed, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Clear what a killed writer left in `folder`."""
    for path in folder.glob(".*.partial"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def link_or_copy(source: Path, target: Path) -> None:
    """For files that never change: share them where the file system has hard links. Work in progress stays behind."""
    if source.is_dir():
        target.mkdir(parents=True)
        for path in source.glob("[!.]*"):
            link_or_copy(path, target / path.name)
        return
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
