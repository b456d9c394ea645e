"""Shared storage, in a folder or a bucket, and its layout.

format.json                     the version of this layout, and of the names and marks in it
files/, file-order/             what `uploads` keeps
jobs/<id>/job.json              the job as it was accepted
jobs/<id>/attempts/, ...        what `outputs` keeps
jobs/<id>/history/, deleted/    what `history` keeps
records/<kind>/                 keys, projects and the like
"""

import errno
import logging
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tuneyard.core.files import remove_partials
from tuneyard.core.jobs import JobRecord
from tuneyard.core.s3_urls import S3Url
from tuneyard.core.storage.blobs import Blobs
from tuneyard.core.storage.bucket import BucketBlobs
from tuneyard.core.storage.bucket_outputs import BucketOutputs
from tuneyard.core.storage.folder import FolderBlobs
from tuneyard.core.storage.folder_outputs import FolderOutputs
from tuneyard.core.storage.s3_client import S3UnreachableError
from tuneyard.core.storage.uploads import Uploads

log = logging.getLogger(__name__)

_FORMAT = "format.json"


class _Format(BaseModel):
    format_version: Literal[1] = 1


class Storage:
    blobs: FolderBlobs | BucketBlobs
    outputs: FolderOutputs | BucketOutputs

    def __init__(self, root: Path | S3Url) -> None:
        self.root = root
        if isinstance(root, S3Url):
            self.blobs, self.outputs = BucketBlobs(root), BucketOutputs(BucketBlobs(root / "jobs"))
        else:
            self.blobs, self.outputs = FolderBlobs(root), FolderOutputs(root / "jobs")
        self.uploads = Uploads(self.blobs)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.root, S3Url)

    def create(self) -> "Storage":
        """A bucket that is missing or refuses us is an error. One that does not answer may yet."""
        with suppress(S3UnreachableError):
            if isinstance(self.root, Path):
                for name in ("files", "jobs", "deleted"):
                    (self.root / name).mkdir(parents=True, exist_ok=True)
            else:
                self.blobs.require_writable()
            self._require_known_format()
        return self

    def _require_known_format(self) -> None:
        if (stored := self.blobs.read(_FORMAT)) is None:
            with suppress(OSError):  # On a full disk the service must still start, so that jobs can be deleted.
                self.blobs.write(_FORMAT, _Format().model_dump_json())
            return
        try:
            _Format.model_validate_json(stored)
        except ValueError:
            message = "is from a newer release, or another program's. Upgrade Tuneyard, or change TUNEYARD_STORAGE"
            raise OSError(errno.EINVAL, message, str(self.root / _FORMAT)) from None

    def is_writable(self) -> bool:
        try:
            (self.blobs if self.is_remote else self.blobs.below("jobs")).require_writable()
        except OSError as error:
            log.warning("Storage cannot be written: %s", error)
            return False
        return True

    def clear_leftovers(self, idle_seconds: float) -> None:
        """The parts of uploads and of deletions that an API's death has left in a folder."""
        if isinstance(self.root, Path):
            for folder in (self.root / "jobs", self.root / "files", *self.root.glob("files/file-*/data")):
                with suppress(FileNotFoundError):  # Another replica was quicker.
                    remove_partials(folder, idle_seconds)

    def records(self, kind: str) -> Blobs:
        """Small records that must outlive Redis."""
        return self.blobs.below(f"records/{kind}")

    def job(self, job_id: str) -> Blobs:
        return self.blobs.below(f"jobs/{job_id}")

    def add_job(self, job: JobRecord) -> None:
        self.job(job.id).write("job.json", job.model_dump_json(indent=2))

    def accepted_job(self, job_id: str) -> JobRecord | None:
        stored = self.job(job_id).read("job.json")
        return None if stored is None else JobRecord.model_validate_json(stored)

    def remove_job(self, job_id: str) -> None:
        self.job(job_id).clear()
