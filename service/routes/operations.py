"""Workers and health."""

from collections import defaultdict
from typing import Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel

from tuneyard import __version__
from tuneyard.core.workers import Worker
from tuneyard.service.context import UsesBackend

router = APIRouter(tags=["operations"])


class WorkerList(BaseModel):
    data: list[Worker]


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str = __version__


@router.get("/workers")
def list_workers(backend: UsesBackend) -> WorkerList:
    held: dict[str, dict[str, int]] = defaultdict(dict)
    for ticket in backend.store.tickets():
        for member in ticket.lease.present if ticket.lease else ():
            held[member.worker][ticket.job_id] = len(member.slots)
    workers = [
        Worker(
            **dict(worker), free_slots=worker.slots - sum(held[worker.name].values()), jobs=sorted(held[worker.name])
        )
        for worker in backend.store.workers.all(backend.settings.worker_silence_seconds)
    ]
    return WorkerList(data=workers)


@router.get("/healthz")
async def alive() -> Health:
    """Whether the process answers."""
    return Health()


@router.get("/readyz")
def ready(backend: UsesBackend) -> Health:
    """Whether jobs can be accepted: Redis answers and is not being rebuilt, and storage is writable."""
    backend.store.require_whole()
    if not backend.storage.is_writable():
        raise HTTPException(503, "The service's storage is not writable. Check TUNEYARD_STORAGE.")
    return Health()
