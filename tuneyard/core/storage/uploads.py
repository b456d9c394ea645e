"""The files that users upload. Each has its own id and name, and those of a project with the same bytes share a copy.

files/<id>/data/<name>               the content
files/<id>/file.json                 its record, written last and deleted first
file-order/<time>.<id>.<project>     an empty mark, so that a listing need not read every record
file-claims/<project>/<claim>        an empty mark: a file's claim on a copy, by which its SHA-256 finds it

In a folder, files share a copy through hard links. In a bucket it stays where it was uploaded, until its last claim
goes. That needs no lock: a new file writes its claim and then sees that an earlier one still has its record, while a
deletion removes the record and the claim and then looks for other claims. So one of the two sees the other.
"""

import hashlib
import logging
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from pydantic import BaseModel

from ..jobs.records import StoredFile, is_id, new_id
from .blobs import Blobs, OpenFile, Readable, side_by_side
from .bucket import BucketBlobs, Piece
from .folder import FolderBlobs
from .places import Place, Remote

log = logging.getLogger(__name__)

CURSOR_PATTERN = r"^[0-9]{20}\.file-[0-9a-f]{16}$"

_RECORD = "file.json"
_TIME = "%Y%m%d%H%M%S%f"
# Far longer than it takes from a claim to its record.
_ABANDONED_AFTER = timedelta(days=1)
# By project and SHA-256, so that equal uploads which end together do not each keep a copy.
_turns: WeakValueDictionary[tuple[str, str], threading.Lock] = WeakValueDictionary()


class Copy(BaseModel):
    """Stored bytes, by the file that they were uploaded as."""

    id: str
    name: str


class Upload(StoredFile):
    format_version: Literal[1, 2] = 2
    shared: Copy | None = None

    @property
    def stored_as(self) -> Copy:
        return self.shared or Copy(id=self.id, name=_stored_name(self.filename))


class _Claim(NamedTuple):
    """A listing meets a new claim after the one that it relies on, so it cannot miss both."""

    sha256: str
    time: str
    file_id: str
    copy_id: str

    @classmethod
    def of(cls, file: Upload) -> "_Claim":
        return cls(file.sha256, f"{file.created_at:{_TIME}}", file.id, file.stored_as.id)

    @property
    def name(self) -> str:
        return ".".join(self)


def position(file: StoredFile) -> str:
    """Sorts by the time of upload."""
    return f"{file.created_at:{_TIME}}.{file.id}"


@dataclass(frozen=True)
class Uploads:
    blobs: FolderBlobs | BucketBlobs

    def _folder(self, file_id: str) -> FolderBlobs | BucketBlobs:
        return self.blobs.below(f"files/{file_id}")

    @property
    def _order(self) -> Blobs:
        return self.blobs.below("file-order")

    def _claims_of(self, project: str) -> Blobs:
        return self.blobs.below(f"file-claims/{project}")

    def _claims(self, project: str, sha256: str = "") -> list[_Claim]:
        parts = (name.split(".") for name in self._claims_of(project).names(sha256))
        return [_Claim(*each) for each in parts if len(each) == len(_Claim._fields)]

    def add(
        self, filename: str, content: Readable, project: str, require_room: Callable[[int], None] = lambda _: None
    ) -> Upload:
        """`require_room` is given the size if the project does not have these bytes yet. It may raise."""
        file_id, measured = new_id("file"), _Measured(content)
        folder = self._folder(file_id)
        try:
            folder.write_stream(f"data/{_stored_name(filename)}", measured)
        except BaseException:
            with suppress(OSError):
                folder.clear()
            raise
        sha256, is_kept = measured.digest.hexdigest(), False
        try:
            with _turns.setdefault((project, sha256), threading.Lock()):
                if (file := self.reuse(filename, sha256, project)) is None:
                    require_room(measured.bytes)
                    described = {"project": project, "filename": filename, "bytes": measured.bytes, "sha256": sha256}
                    file = Upload.model_validate(described | {"id": file_id, "created_at": datetime.now(UTC)})
                    is_kept = True  # From here on another file may share it, so only its claims can remove it.
                    self._publish(file)
                return file
        finally:
            if not is_kept:
                with suppress(OSError):
                    folder.clear()

    def reuse(self, filename: str, sha256: str, project: str) -> Upload | None:
        """A new file with bytes that the project has already. None if it does not."""
        for claim in reversed(self._claims(project, sha256)):
            earlier = self.find(claim.file_id)
            if earlier is None or (earlier.project, earlier.sha256) != (project, sha256):
                continue
            own = {"id": new_id("file"), "filename": filename, "created_at": datetime.now(UTC)}
            file = Upload.model_validate(dict(earlier) | own | {"format_version": 2, "shared": earlier.stored_as})
            if self._publish(file, earlier):
                return file
        return None

    def _publish(self, file: Upload, earlier: Upload | None = None) -> bool:
        """False if it cannot have the bytes of the `earlier` one."""
        is_published = False
        try:
            self._claims_of(file.project).write(_Claim.of(file).name, b"")
            if earlier is None or self._share(earlier, file):
                self._order.write(_mark(file), b"")
                self._folder(file.id).write(_RECORD, file.model_dump_json())
                is_published = True
        finally:
            if not is_published:
                with suppress(OSError):
                    self.delete(file)
        return is_published

    def _share(self, earlier: Upload, file: Upload) -> bool:
        """The size is checked so that a damaged copy never takes the place of a sound upload."""
        if isinstance(self.blobs, FolderBlobs):
            is_shared = self.blobs.link(self._content(earlier), self._content(file), file.bytes)
        else:
            is_shared = (piece := self.blobs.find(self._content(file))) is not None and piece.bytes == file.bytes
        return is_shared and self._has_record(earlier.id)

    def _has_record(self, file_id: str) -> bool:
        return self._folder(file_id).read(_RECORD) is not None

    def _content(self, file: Upload) -> str:
        if isinstance(self.blobs, FolderBlobs):
            return f"files/{file.id}/data/{_stored_name(file.filename)}"
        return f"files/{file.stored_as.id}/data/{file.stored_as.name}"

    def find(self, file_id: str) -> Upload | None:
        record = self._folder(file_id).read(_RECORD) if is_id("file", file_id) else None
        if record is None:
            return None
        try:
            return Upload.model_validate_json(record)
        except ValueError:
            log.error("files/%s/%s is damaged, or from a newer release. That file is left out.", file_id, _RECORD)
            return None

    def listed(
        self, count: int, project: str | None = None, after: str | None = None, *, newest_first: bool = True
    ) -> list[Upload]:
        """`after` is the `position` of the last one that was listed."""
        marks = (name.rpartition(".") for name in sorted(self._order.names(), reverse=newest_first))
        ids = [
            at.partition(".")[2]
            for at, _, owner in marks
            if project in (None, owner) and (after is None or (at < after if newest_first else at > after))
        ]
        files: list[Upload] = []
        while ids and (missing := count - len(files)):
            files += filter(None, side_by_side(self.find, ids[:missing]))
            del ids[:missing]
        return files

    def open(self, file: Upload) -> OpenFile | None:
        opened = self.blobs.open(self._content(file))
        return opened and opened._replace(version=file.sha256)

    def place(self, file: Upload) -> Place:
        """Under the file's own name, whichever the copy has."""
        if isinstance(self.blobs, FolderBlobs):
            return self.blobs.root / self._content(file)
        folder, _, name = self._content(file).rpartition("/")
        return Remote(self.blobs.below(folder), {_stored_name(file.filename): [Piece(name, file.bytes)]}, is_file=True)

    def delete(self, file: Upload) -> bool:
        """Whether its bytes went with it."""
        self._folder(file.id).delete(_RECORD)
        was_last = self._release(file.project, _Claim.of(file))
        self._order.delete(_mark(file))
        return was_last

    def _release(self, project: str, claim: _Claim) -> bool:
        """For a file that has no record. Whether this was the last claim on its copy."""
        has_own_link = isinstance(self.blobs, FolderBlobs)
        if has_own_link:
            self._folder(claim.file_id).clear()
        self._claims_of(project).delete(claim.name)
        was_last = all(other.copy_id != claim.copy_id for other in self._claims(project, claim.sha256))
        if was_last and not has_own_link:
            self._folder(claim.copy_id).clear()
        return was_last

    def mend_claims(self, files: Sequence[Upload]) -> None:
        """Given all files: add the claims that format 1 lacks, and release those that an API's death has left."""
        projects = self.blobs.below("file-claims").names()
        found = {(project, claim) for project in projects for claim in self._claims(project)}
        needed = {(file.project, _Claim.of(file)) for file in files}
        for project, claim in needed - found:
            self._claims_of(project).write(claim.name, b"")
        long_ago = f"{datetime.now(UTC) - _ABANDONED_AFTER:{_TIME}}"
        for project, claim in found - needed:
            if claim.time < long_ago and not self._has_record(claim.file_id):
                self._release(project, claim)


def _mark(file: StoredFile) -> str:
    return f"{position(file)}.{file.project}"


def _stored_name(filename: str) -> str:
    """The name's end is kept because it tells the format."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", filename)[-100:].lstrip(".") or "upload"


class _Measured:
    def __init__(self, content: Readable) -> None:
        self._content = content
        self.digest = hashlib.sha256()
        self.bytes = 0

    def read(self, size: int = 1 << 20, /) -> bytes:
        """boto3 gives no size only once it has met the end."""
        chunk = self._content.read(size)
        self.digest.update(chunk)
        self.bytes += len(chunk)
        return chunk
