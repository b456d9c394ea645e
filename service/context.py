"""What the routes work with."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from tuneyard.core.jobs import JobRecord
from tuneyard.core.settings import Settings
from tuneyard.core.storage import Storage
from tuneyard.core.store import JobStore


@dataclass(frozen=True)
class Backend:
    settings: Settings
    store: JobStore
    storage: Storage


async def _backend(request: Request) -> Backend:
    return request.app.state.backend  # type: ignore[no-any-return]


UsesBackend = Annotated[Backend, Depends(_backend)]


def _job(job_id: str, backend: UsesBackend) -> JobRecord:
    return backend.store.get(job_id)


UsesJob = Annotated[JobRecord, Depends(_job)]
