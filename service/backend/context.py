"""What the routes work with."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from tuneyard.core.jobs.records import JobRecord
from tuneyard.core.jobs.workers import WorkerRecord
from tuneyard.core.settings import Settings
from tuneyard.core.storage import Storage
from tuneyard.core.store.job_store import UnknownJobError
from tuneyard.core.store.sweep_store import SweepStore

from ..access.caller import Caller
from ..access.directory import Directory
from ..access.gate import CALLER
from ..access.limits import room_left
from ..sweeps.evidence import Evidence
from ..upkeep.redis_disk import RedisDisk
from ..upkeep.storage_use import StorageUse
from ..upkeep.usage_archive import UsageArchive
from .channels import Channels
from .links import Links
from .polling import JobReader
from .watching import JobWatcher


@dataclass(frozen=True)
class Backend:
    settings: Settings
    store: SweepStore
    storage: Storage
    reader: JobReader
    channels: Channels
    directory: Directory
    usage_archive: UsageArchive
    links: Links
    evidence: Evidence
    watcher: JobWatcher
    storage_use: StorageUse
    redis_disk: RedisDisk

    def workers(self) -> list[WorkerRecord]:
        return self.store.workers.all(self.settings.worker_silence_seconds)

    def full_projects(self) -> list[str]:
        totals = self.storage_use.totals()
        return [project for project, total in totals.items() if room_left(total, project, self.directory) < 1]

    def gpu_pools(self) -> set[str]:
        return self.store.workers.gpu_pools(self.settings.gpu_pools)


async def _backend(request: Request) -> Backend:
    return request.app.state.backend  # type: ignore[no-any-return]


UsesBackend = Annotated[Backend, Depends(_backend)]


async def caller_of(request: Request) -> Caller:
    return request.scope[CALLER]  # type: ignore[no-any-return]


UsesCaller = Annotated[Caller, Depends(caller_of)]


async def _admin(caller: UsesCaller) -> Caller:
    if not caller.is_admin:
        raise HTTPException(403, "This needs an admin key. Ask the service's operator.")
    return caller


UsesAdmin = Annotated[Caller, Depends(_admin)]


def _job(job_id: str, backend: UsesBackend, caller: UsesCaller) -> JobRecord:
    job = backend.store.get(job_id)
    if not caller.sees(job.project):
        raise UnknownJobError(job_id)
    return job


UsesJob = Annotated[JobRecord, Depends(_job)]


async def _body(request: Request) -> bytes:
    return await request.body()


UsesBody = Annotated[bytes, Depends(_body)]
