"""`client.models`."""

from contextlib import suppress
from itertools import islice
from typing import Literal, Self

from fastapi import APIRouter
from pydantic import BaseModel, Field

from tuneyard.core import runs
from tuneyard.core.jobs.records import JobRecord, Status
from tuneyard.core.storage.blobs import side_by_side

from ...backend.context import UsesBackend, UsesCaller
from ...backend.serving import Served, find_model
from ...http.chat_errors import ChatError
from ...http.errors import documented

router = APIRouter(prefix="/models")

# OpenAI's list has no pages, and each job's checkpoints are looked up in storage.
_MOST_JOBS = 1000


class OpenAIModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = Field(description="The job's project.")
    name: str | None = Field(description="Not OpenAI's. The job's name.")

    @classmethod
    def of(cls, model: str, job: JobRecord) -> Self:
        created = int((job.ended_at or job.created_at).timestamp())
        return cls(id=model, created=created, owned_by=job.project, name=job.name)


class OpenAIModels(BaseModel):
    object: Literal["list"] = "list"
    data: list[OpenAIModel]


@router.get("")
def openai_list_models(backend: UsesBackend, caller: UsesCaller) -> OpenAIModels:
    """The project's aliases, then the models and the kept checkpoints of the newest 1,000 jobs that have any."""
    backend.store.require_whole()

    def has_any(job: JobRecord) -> bool:
        return job.spec.result == runs.MODEL and (job.status is Status.SUCCEEDED or job.checkpoint_step is not None)

    def models_of(job: JobRecord) -> list[OpenAIModel]:
        steps = [None] * (job.status is Status.SUCCEEDED) + backend.storage.outputs.checkpoint_steps(job)[::-1]
        return [OpenAIModel.of(Served(job, step).name, job) for step in steps]

    jobs = islice(filter(has_any, backend.store.newest_first(None, None, 200, project=caller.scope)), _MOST_JOBS)
    data = []
    for alias in backend.store.aliases(caller.project):
        with suppress(ChatError):  # Its job may be of a kind that makes no model.
            data.append(openai_retrieve_model(alias.name, backend, caller))
    return OpenAIModels(data=data + [model for models in side_by_side(models_of, jobs) for model in models])


@router.get("/{model}", responses=documented(404))
def openai_retrieve_model(model: str, backend: UsesBackend, caller: UsesCaller) -> OpenAIModel:
    return OpenAIModel.of(model, find_model(model, caller, backend).job)
