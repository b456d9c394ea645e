"""Shared storage, in a folder or a bucket, and its layout.

format.json                     its identity, and the version of this layout and of the names and marks in it
files/, file-*/                 what `uploads` keeps
jobs/<id>/job.json              the job as it was accepted
jobs/<id>/repeated.json         for a rerun, the inputs of the first run
jobs/<id>/attempts/, ...        what `outputs` keeps
jobs/<id>/history/, deleted/    what `history` keeps
records/<kind>/                 keys, projects and the like
"""

import logging
from contextlib import suppress
from pathlib import Path

from ..errors import is_disk_fault
from ..files import remove_partials
from ..jobs.records import JobRecord
from ..spec.s3_urls import S3Url
from .blobs import Blobs
from .bucket import BucketBlobs
from .bucket_outputs import BucketOutputs
from .folder import FolderBlobs
from .folder_check import require_suitable
from .folder_outputs import FolderOutputs
from .identity import UNNAMED, Identity
from .s3_client import S3UnreachableError
from .uploads import Uploads

log = logging.getLogger(__name__)


def blobs_at(root: Path | S3Url) -> FolderBlobs | BucketBlobs:
    """Whatever is there, be it storage or not."""
    return BucketBlobs(root) if isinstance(root, S3Url) else FolderBlobs(root)


class Storage:
    """It cannot be used until it is paired with Redis."""

    blobs: FolderBlobs | BucketBlobs
    outputs: FolderOutputs | BucketOutputs

    def __init__(self, root: Path | S3Url) -> None:
        self.root = root
        self.identity = Identity(blobs_at(root), str(root))
        if isinstance(root, S3Url):
            self.blobs, self.outputs = BucketBlobs(root), BucketOutputs(BucketBlobs(root / "jobs"))
        else:
            guard = self.identity.verified
            self.blobs, self.outputs = FolderBlobs(root, guard), FolderOutputs(root / "jobs", guard)
        self.uploads = Uploads(self.blobs)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.root, S3Url)

    def check_at_start(self) -> None:
        """Raises for what no wait can cure: a missing bucket, a refused key, a newer format, a wrong file system."""
        try:
            found = self.identity.find()
        except OSError as error:
            if not isinstance(error, S3UnreachableError) and not is_disk_fault(error):
                raise
            log.warning("Storage cannot be read yet: %s", error)
            return
        if found is not None and isinstance(self.root, Path):
            require_suitable(self.root)

    def adopt(self, found: str | None, new_name: str) -> str:
        """Take what was `found` for the storage. If that is nothing, or in format 1, it is given an identity."""
        if found is None and isinstance(self.root, Path):
            self.root.mkdir(parents=True, exist_ok=True)
            require_suitable(self.root)
        if found in (None, UNNAMED):
            try:
                self.identity.write(new_name)
                found = new_name
            except OSError:
                if found is None:  # Otherwise the service must start on a full disk, so that jobs can be deleted.
                    raise
        self.identity.expect(str(found))
        if isinstance(self.root, Path):
            with suppress(OSError):  # Now, as a full disk may have no room for a folder.
                (self.root / "deleted").mkdir(exist_ok=True)
        return str(found)

    def holds_jobs_or_keys(self) -> bool:
        """Of whatever is there."""
        return any(blobs_at(self.root).below(name).names() for name in ("jobs", "records/keys"))

    def require_present(self) -> None:
        """A folder is looked at. A bucket goes by its last check, as each would cost a request."""
        if self.is_remote:
            self.identity.require_no_doubt()
        else:
            self.identity.verify()

    def clear_leftovers(self, idle_seconds: float) -> None:
        """The parts of uploads and of deletions that an API's death has left in a folder."""
        if isinstance(self.root, Path):
            self.require_present()
            for folder in (self.root, self.root / "jobs", self.root / "files", *self.root.glob("files/file-*/data")):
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
