"""Prepared data on disk, under a key of everything that decides it."""

import json
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from tuneyard import reading
from tuneyard.core.files import hidden_twin, publish_folder, remove_partials
from tuneyard.core.inputs.cache_folders import hold, trim
from tuneyard.core.launch.metering import Activity
from tuneyard.core.settings import CacheSettings

from ..runtime.hashing import file_hash, text_hash
from ..runtime.limits import limiter

_SIZES = "sizes.json"


@cache
def code_identity() -> str:
    """Changes with the code that prepares data, so that no one has to remember to raise a version number."""
    sources = [path for home in (__file__, reading.__file__) for path in sorted(Path(home).parent.rglob("*.py"))]
    return text_hash(*map(file_hash, sources), *map(version, ("transformers", "tokenizers", "jinja2")))


@contextmanager
def cached_folder(settings: CacheSettings, key: str, fill: Callable[[Path], None]) -> Iterator[Path]:
    """The folder for `key`, filled if need be. No other process changes it until the block ends."""
    home = settings.folder / "data" / key
    final = home / "ready"
    with hold(home), ExitStack() as locked:
        with limiter.doing(Activity.FILES):  # Another job may take hours to fill it.
            locked.enter_context(FileLock(home / "lock"))
        if settings.refresh or not _is_complete(final):
            remove_partials(home)
            partial = hidden_twin(final)
            partial.mkdir()
            try:
                fill(partial)
                (partial / _SIZES).write_text(json.dumps(_sizes(partial)))
                publish_folder(partial, final)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            trim(home.parent, settings.max_data_bytes)
        yield final


def keep_for(reader: object, folder: Path) -> None:
    """Spare a `cached_folder` while `reader` lives: on a network file system, a map dies with its file."""
    weakref.finalize(reader, hold(folder.parent).close)


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _SIZES}


def _is_complete(folder: Path) -> bool:
    """Publishing is atomic, but a cleaning job or an interrupted copy can still take part of a folder."""
    try:
        return bool(json.loads((folder / _SIZES).read_text()) == _sizes(folder))
    except (OSError, ValueError):
        return False
