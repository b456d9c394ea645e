"""The copy of each job's state that storage keeps, from which Redis can be filled again.

jobs/<id>/history/<revision>.json   the record after a change, and the events that no earlier file has
deleted/<id>                        marks a deleted job

No file is ever replaced, so any number of processes can write them, in any order.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tuneyard.core.files import sync, write_atomically
from tuneyard.core.jobs import JobEvent, JobRecord, is_id
from tuneyard.core.storage import Storage


class Snapshot(BaseModel):
    format_version: Literal[1] = 1
    job: JobRecord
    events: list[tuple[str, JobEvent]]


@dataclass(frozen=True)
class History:
    storage: Storage

    def _folder(self, job_id: str) -> Path:
        return self.storage.job_folder(job_id) / "history"

    def write(self, snapshot: Snapshot) -> None:
        folder = self._folder(snapshot.job.id)
        if not folder.is_dir():
            folder.mkdir(exist_ok=True)  # Without parents, or a late write would bring a deleted job's folder back.
            sync(folder.parent)
        path = folder / f"{snapshot.job.revision:08d}.json"
        if not path.exists():
            write_atomically(path, snapshot.model_dump_json())

    def revisions(self, job_id: str) -> list[int]:
        """Oldest first. A job whose submission was never answered may have none."""
        try:
            stems = [name.removesuffix(".json") for name in os.listdir(self._folder(job_id))]  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def read(self, job_id: str) -> Snapshot | None:
        """The newest state that can be read, with all events."""
        job = None
        events: dict[str, JobEvent] = {}
        for revision in self.revisions(job_id):
            try:
                snapshot = Snapshot.model_validate_json((self._folder(job_id) / f"{revision:08d}.json").read_bytes())
            except (FileNotFoundError, ValueError):
                continue
            job = snapshot.job.model_copy(update={"revision": revision})
            events.update(snapshot.events)
        in_order = sorted(events.items(), key=lambda entry: [int(part) for part in entry[0].split("-")])
        return None if job is None else Snapshot(job=self._true_to_its_folders(job), events=in_order)

    def _true_to_its_folders(self, job: JobRecord) -> JobRecord:
        """A history that is damaged, or was backed up before the folders were, may not know the latest attempt."""
        names = [folder.name for folder in self.storage.attempt_folders(job)]
        latest = max((int(name) for name in names if name.isdecimal()), default=0)
        if latest > job.attempt:
            job.attempt, job.prepared = latest, True
        if latest and job.output not in names:
            job.output = str(latest)
        return job

    def job_ids(self) -> list[str]:
        return self._ids_in("jobs")

    def deleted_ids(self) -> list[str]:
        return self._ids_in("deleted")

    def _ids_in(self, name: str) -> list[str]:
        return [path.name for path in (self.storage.root / name).iterdir() if is_id("job", path.name)]

    def is_deleted(self, job_id: str) -> bool:
        return (self.storage.root / "deleted" / job_id).exists()

    def delete(self, job_id: str) -> None:
        """The files go even if the disk is too full for the mark, which is then made last."""
        mark = self.storage.root / "deleted" / job_id
        with suppress(OSError):
            mark.touch()
        self.storage.remove_job(job_id)
        mark.touch()
        sync(mark.parent)
