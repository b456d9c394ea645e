"""Each release's job records are read as today's."""

import json

import pytest

from tests.releases.stored import RELEASES
from tuneyard.core.jobs import JobRecord
from tuneyard.core.spec import Resources
from tuneyard.service.admission import was_made_from

ACCEPTED = [path.read_bytes() for release in RELEASES for path in sorted(release.glob("storage/jobs/*/job.json"))]


def test_a_record_takes_todays_format_and_a_later_one_is_refused():
    jobs = list(map(JobRecord.model_validate_json, ACCEPTED))
    assert {(job.format_version, len(job.warnings), job.spec.resources.device) for job in jobs} == {(2, 0, "auto")}
    with pytest.raises(ValueError, match="format_version"):
        JobRecord.model_validate(json.loads(ACCEPTED[0]) | {"format_version": 3})


def test_an_idempotency_key_still_knows_its_spec_after_a_resume_with_other_resources():
    # The paths in the other specs were rewritten after they were hashed.
    jobs = [job for job in map(JobRecord.model_validate_json, ACCEPTED) if job.parents]
    assert jobs
    for job in jobs:
        submitted, job.spec = job.spec, job.spec.model_copy(update={"resources": Resources(nodes=7)})
        on_cpu = submitted.model_copy(update={"resources": submitted.resources.model_copy(update={"device": "cpu"})})
        assert (was_made_from(job, submitted), was_made_from(job, on_cpu)) == (True, False)
