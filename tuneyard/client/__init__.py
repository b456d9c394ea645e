"""A Python client for a Tuneyard service. These names are public; the modules below this one are not.

with Client() as client:
    file = client.upload("chats.jsonl")
    job = client.submit({"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": {"train": file.id}})
    if client.wait(job.id).status == "succeeded":
        client.download(job.id, "out")
"""

from tuneyard.core.export_report import GgufReport, HubReport
from tuneyard.core.jobs.aliases import Alias
from tuneyard.core.jobs.lineage import Children, Lineage, Relative
from tuneyard.core.jobs.projects import ApiKey, NewApiKey, Project
from tuneyard.core.jobs.records import Artifact, Status, StoredFile

from ._client import Client
from ._errors import AccessError, ClientError, ConflictError, InvalidRequestError, NotFoundError, UnavailableError
from ._results import Answer, Event, Job, Sweep, SweepSummary, Worker

__all__ = [
    "AccessError",
    "Alias",
    "Answer",
    "ApiKey",
    "Artifact",
    "Children",
    "Client",
    "ClientError",
    "ConflictError",
    "Event",
    "GgufReport",
    "HubReport",
    "InvalidRequestError",
    "Job",
    "Lineage",
    "NewApiKey",
    "NotFoundError",
    "Project",
    "Relative",
    "Status",
    "StoredFile",
    "Sweep",
    "SweepSummary",
    "UnavailableError",
    "Worker",
]
