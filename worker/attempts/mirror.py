"""Keeping an attempt's index in a bucket equal to its run folder on this machine's disk."""

import logging
import os
import secrets
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, NamedTuple

from redis import RedisError

from tuneyard.core import runs
from tuneyard.core.files import link_or_copy, visible_files
from tuneyard.core.jobs.transitions import StaleLeaseError
from tuneyard.core.storage.bucket import Piece
from tuneyard.core.storage.bucket_outputs import object_name
from tuneyard.core.storage.index import Entry, Index, Indexes, checkpoint_steps
from tuneyard.core.storage.retry_budget import RetryBudget
from tuneyard.core.storage.s3_client import PART_BYTES, S3MissingError

log = logging.getLogger(__name__)

# These are appended to. Every other file is only ever replaced by another.
_GROWING = (runs.ALL_LOGS, runs.METRICS, runs.SAMPLES, runs.ROLLOUTS, f"{runs.TENSORBOARD}/*")
_STAGING = ".uploading"


def _grows(path: str) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in _GROWING)


class _Stamp(NamedTuple):
    """Tells a file's content from any other, under any name."""

    inode: int
    bytes: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class _Tail(NamedTuple):
    # Kept open, so that a file that takes its place cannot have its inode.
    file: BinaryIO
    entry: Entry


class Mirror:
    """One thread may call `copy_growing`, and another `copy_all`. After a failure, either goes on where it was."""

    small_piece_bytes = 1 << 16

    def __init__(
        self, folder: Path, indexes: Indexes, attempt: str, retry_budget: RetryBudget, is_held: Callable[[], bool]
    ) -> None:
        self._folder, self._indexes, self._blobs = folder, indexes, indexes.job
        self._retry_budget, self._is_held = retry_budget, is_held
        self._index = Index(attempt=attempt)  # The last that storage is known to have.
        self._numbers_used = 0
        self._uploaded: dict[_Stamp, Entry] = {}
        self._whole: dict[str, Entry] = {}
        self._tails: dict[str, _Tail] = {}
        self._objects: set[str] = set()  # Those that an index of ours may name.
        self._uploads_of: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.checkpoint_step: int | None = None

    def fill(self, *, with_logs: bool) -> None:
        """Download what the attempt was begun with."""
        self._index = self._indexes.newest(self._index.attempt) or self._index
        self._numbers_used, self._objects = self._index.number, self._index.objects
        done = self._whole.keys() | self._tails.keys()
        paths = [path for path in self._index.files if path not in done and (with_logs or not _grows(path))]
        self._retry_budget.transfer(self._download, paths)

    def _download(self, path: str) -> None:
        entry, target = self._index.files[path], self._folder / path
        try:
            self._blobs.download(entry.pieces, target, self._retry_budget.check)
        except S3MissingError as error:
            # The trainer then finds a damaged checkpoint, and goes back to the one before.
            log.warning("Going on without a stored file: %s", error)
            target.unlink()
            return
        if _grows(path):
            self._tails[path] = _Tail(target.open("rb"), entry)
        else:
            self._whole[path] = self._uploaded[_Stamp.of(target.stat())] = entry

    def close(self) -> None:
        for tail in self._tails.values():
            tail.file.close()

    def copy_growing(self) -> None:
        with self._lock:
            self._commit()

    def copy_all(self, *, is_last: bool = False) -> None:
        """Show the folder as it was at one moment, so each checkpoint is whole and has those that it needs."""
        try:
            stamps, staged = self._snapshot()
            self._retry_budget.transfer(lambda stamp: self._upload(stamp, *staged[stamp]), staged)
        finally:
            shutil.rmtree(self._folder / _STAGING, ignore_errors=True)
        self._uploaded = {stamp: self._uploaded[stamp] for stamp in stamps.values()}
        whole = {path: self._uploaded[stamp] for path, stamp in stamps.items()}
        if is_last or whole != self._whole:
            with self._lock:
                self._whole = whole
                self._commit(is_last=is_last)

    def _snapshot(self) -> tuple[dict[str, _Stamp], dict[_Stamp, tuple[str, Path]]]:
        """What is new gets a link of ours, since the trainer may rotate it away before it is uploaded."""
        staging = self._folder / _STAGING
        while True:
            shutil.rmtree(staging, ignore_errors=True)
            steps = runs.checkpoint_steps(self._folder)
            stamps = {path: _Stamp.of(each) for path, each in visible_files(self._folder).items() if not _grows(path)}
            new = {stamp: path for path, stamp in stamps.items() if stamp not in self._uploaded}
            staged = {stamp: (path, staging / str(number)) for number, (stamp, path) in enumerate(new.items())}
            with suppress(FileNotFoundError):
                for path, link in staged.values():
                    staging.mkdir(exist_ok=True)
                    link_or_copy(self._folder / path, link)
                if steps == runs.checkpoint_steps(self._folder):
                    return stamps, staged
            self._retry_budget.check()

    def _upload(self, stamp: _Stamp, path: str, staged: Path) -> None:
        piece = self._blobs.upload(self._new_name(path), staged, self._retry_budget.check)
        self._uploaded[stamp] = Entry(version=secrets.token_hex(8), pieces=(piece,))

    def _new_name(self, path: str) -> str:
        """No name is written twice: a write that was given up for lost may yet land."""
        self._uploads_of[path] += 1
        count = self._uploads_of[path]
        return object_name(self._index.attempt, path if count == 1 else f"{path}~{count}")

    def _commit(self, *, is_last: bool = False) -> None:
        # After the snapshot, so that the metrics reach at least as far as its checkpoints.
        found = (path for pattern in _GROWING for path in self._folder.glob(pattern))
        paths = [str(path.relative_to(self._folder)) for path in found if not path.name.startswith(".")]
        files = self._whole | {path: entry for path in paths if (entry := self._follow(path, is_last))}
        if files != self._index.files or self._numbers_used != self._index.number:
            with suppress(RedisError):  # Without Redis it does no harm: the index is this attempt's own.
                self._require_held()
            self._numbers_used += 1
            index = Index(attempt=self._index.attempt, number=self._numbers_used, files=files)
            self._objects |= index.objects
            self._indexes.write(index)
            self._index, self.checkpoint_step = index, max(checkpoint_steps(files), default=None)
        with suppress(RedisError, OSError):
            self._delete_unused()

    def _require_held(self) -> None:
        if not self._is_held():
            raise StaleLeaseError("The lease has passed on.")

    def _delete_unused(self) -> None:
        if unused := self._objects - self._index.objects:
            # Held after the index was written: so any later attempt starts from that index, and has no use for them.
            self._require_held()
            self._blobs.delete(*unused)
            self._objects -= unused

    def _follow(self, path: str, is_last: bool) -> Entry | None:
        """Upload what a growing file has gained. At the end it becomes one object, for those who read the bucket."""
        tail = self._tails.get(path)
        try:
            if tail is None or not self._goes_on(tail, path):
                fresh = _Tail((self._folder / path).open("rb"), Entry(version=secrets.token_hex(8), pieces=()))
                if tail is not None:
                    tail.file.close()
                tail = self._tails[path] = fresh
        except FileNotFoundError:
            return None
        size = os.fstat(tail.file.fileno()).st_size
        if is_last and (len(tail.entry.pieces) != 1 or tail.entry.bytes != size or "~" in tail.entry.pieces[0].name):
            piece = self._blobs.upload(self._new_name(path), self._folder / path, self._retry_budget.check)
            tail = self._tails[path] = tail._replace(entry=Entry(version=tail.entry.version, pieces=(piece,)))
        while tail.entry.bytes < size:
            tail = self._tails[path] = tail._replace(entry=self._extended(path, tail, size))
        return tail.entry

    def _goes_on(self, tail: _Tail, path: str) -> bool:
        status = (self._folder / path).stat()
        return os.path.samestat(status, os.fstat(tail.file.fileno())) and status.st_size >= tail.entry.bytes

    def _extended(self, path: str, tail: _Tail, size: int) -> Entry:
        """The new piece takes in the last ones that are not much larger, so they stay few at little cost."""
        self._retry_budget.check()
        pieces, start = list(tail.entry.pieces), tail.entry.bytes
        end = min(size, start + PART_BYTES)
        while pieces and pieces[-1].bytes <= max(2 * (end - start), self.small_piece_bytes):
            if pieces[-1].bytes + end - start > PART_BYTES:
                break
            start -= pieces.pop().bytes
        name = self._new_name(f"{path}~piece")
        self._blobs.write(name, os.pread(tail.file.fileno(), end - start, start))
        return Entry(version=tail.entry.version, pieces=(*pieces, Piece(name, end - start)))
