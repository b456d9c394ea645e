"""What a job's provenance needs beside its spec."""

from tuneyard.core.jobs.records import JobRecord
from tuneyard.core.jobs.reruns import REPEATED
from tuneyard.core.provenance import Origin, Recorded
from tuneyard.core.storage import Storage


def origin_of(job: JobRecord, storage: Storage) -> Origin:
    files = filter(None, map(storage.uploads.find, set(job.spec.file_names)))
    repeated = storage.job(job.id).read(REPEATED) if job.rerun_of else None
    return Origin(
        job=job.id,
        name=job.name,
        aliases=job.submitted_aliases,
        filenames={file.id: file.filename for file in files},
        rerun_of=job.rerun_of,
        repeats=None if repeated is None else Recorded.model_validate_json(repeated),
    )
