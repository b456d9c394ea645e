"""A job's labels, what it came from, what came from it, and running it again."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Response

from tuneyard.core.jobs.labels import Labels, relabel
from tuneyard.core.jobs.lineage import MOST_CHILDREN, Children, Lineage, Relative, UsedFile
from tuneyard.core.jobs.records import JobRecord, JobView, is_id, parse_job_reference
from tuneyard.core.spec.parsing import check_storable
from tuneyard.core.store.job_store import UnknownJobError

from ..backend.context import Backend, UsesBackend, UsesJob
from ..backend.rerunning import rerun
from ..http.errors import documented
from .files import UsesFile

router = APIRouter(tags=["lineage"], responses=documented(404))


@router.patch("/jobs/{job_id}", responses=documented(409))
def edit_job(job: UsesJob, labels: Labels, backend: UsesBackend) -> JobView:
    """Change a job's name, tags or notes, in any status. The answer comes once the change is on disk."""
    check_storable(labels.model_dump())
    edited = backend.store.apply(job.id, relabel, labels=labels)
    backend.store.save(job.id)
    return edited.public(*backend.store.reasons([job.id]))


@router.post("/jobs/{job_id}/rerun", status_code=201, responses=documented(409))
def rerun_job(
    job: UsesJob,
    backend: UsesBackend,
    response: Response,
    idempotency_key: Annotated[str | None, Header(description="Makes the request safe to repeat for a week.")] = None,
) -> JobView:
    """Queue a new job with this one's spec and hub commits.

    It is refused if an input is gone. If one has changed, the new job fails with `inputs_changed` as it is prepared.
    """
    again = rerun(job, idempotency_key, backend)
    response.headers["Location"] = f"/jobs/{again.id}"
    return again.public()


@router.get("/jobs/{job_id}/lineage")
def get_job_lineage(job: UsesJob, backend: UsesBackend) -> Lineage:
    """Its aliases, the jobs and the uploads that it names, and the jobs that name it."""
    links = _links(job)
    return Lineage(
        **dict(_children(job.id, backend)),
        aliases=backend.store.aliases_of(job.id),
        parents=[_parent(link, backend) for link in links if is_id("job", link.id)],
        files=[_file(link, backend) for link in links if is_id("file", link.id)],
    )


@router.get("/files/{file_id}/lineage")
def get_file_lineage(file: UsesFile, backend: UsesBackend) -> Children:
    """The jobs that name it."""
    backend.store.require_whole()
    return _children(file.id, backend)


def _links(job: JobRecord) -> list[Relative]:
    """To each job and each upload that it names."""
    links = [Relative(id=name, key=key) for key, name in job.spec.file_references if is_id("file", name)]
    for key, name in job.spec.model_references.items():
        if reference := parse_job_reference(name):
            parent, step = reference
            alias = job.submitted_aliases.get(key)
            links.append(Relative(id=parent, key=key, step=int(step.lstrip("0")) if step else None, alias=alias))
    return links


def _described(link: Relative, job: JobRecord) -> Relative:
    facts = {"id": job.id, "name": job.name, "kind": job.spec.kind, "status": job.status, "sweep": job.sweep}
    return link.model_copy(update=facts)


def _parent(link: Relative, backend: Backend) -> Relative:
    with suppress(UnknownJobError):
        return _described(link, backend.store.get(link.id))
    return link


def _file(link: Relative, backend: Backend) -> UsedFile:
    file = backend.storage.uploads.find(link.id)
    return UsedFile(id=link.id, key=link.key, **file.model_dump(include={"filename", "sha256"}) if file else {})


def _children(source_id: str, backend: Backend) -> Children:
    jobs, count = backend.store.children(source_id, MOST_CHILDREN)
    children = [_described(next(link for link in _links(job) if link.id == source_id), job) for job in jobs]
    return Children(children=children, child_count=count)
