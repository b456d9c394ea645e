"""Workers and health."""

from typing import Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from tuneyard import __version__
from tuneyard.core.jobs import WorkerRecord
from tuneyard.service.context import UsesBackend

router = APIRouter(tags=["operations"])


class Worker(WorkerRecord):
    free_slots: int
    jobs: list[str] = Field(description="The jobs that it is preparing or training.")


class WorkerList(BaseModel):
    data: list[Worker]


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str = __version__


@router.get("/workers")
def list_workers(backend: UsesBackend) -> WorkerList:
    leases = {ticket.job_id: ticket.lease for ticket in backend.store.tickets() if ticket.lease}
    workers = []
    for worker in backend.store.workers(backend.settings.worker_silence_seconds):
        held = {job_id: len(lease.slots) for job_id, lease in leases.items() if lease.worker == worker.name}
        workers.append(Worker(**dict(worker), free_slots=worker.slots - sum(held.values()), jobs=sorted(held)))
    return WorkerList(data=workers)


@router.get("/healthz")
async def alive() -> Health:
    """Whether the process answers."""
    return Health()


@router.get("/readyz")
def ready(backend: UsesBackend) -> Health:
    """Whether jobs can be accepted: Redis answers and storage is writable."""
    backend.store.now()
    if not backend.storage.is_writable():
        raise HTTPException(503, "The service's storage is not writable. Check TUNEYARD_STORAGE.")
    return Health()
