"""The job whose model a `serve` job holds, and the model that it started from."""

import json

from .. import runs
from ..jobs.records import JobRecord, parse_job_reference
from ..runs import StartingModel
from ..spec import ModelOptions
from ..storage import Storage


def served_job_id(server: JobRecord) -> str:
    reference = parse_job_reference(server.spec.model_options.name)
    assert reference is not None
    return reference[0]


def starting_model(job: JobRecord, storage: Storage) -> StartingModel:
    """As it was published, and at the commit that the job was pinned to."""
    named, source = job.spec.model_options, {}
    if (file := storage.outputs.open(job, runs.RESOLVED_SPEC)) is not None:
        with file.content:
            try:
                source = json.load(file.content)["model"]
            except (ValueError, LookupError):
                return StartingModel(
                    options=named, problem=f"The job's {runs.RESOLVED_SPEC}, which names it, is damaged."
                )
    revision = source.get("commit") or named.revision
    options = ModelOptions(name=named.name, revision=revision, trust_remote_code=named.trust_remote_code)
    return StartingModel(options=options, content_hash=source.get("content_hash"))
