"""Real workers with too little memory, and the real planner."""

import pytest

from tests.support.cluster import Cluster
from tests.support.rows import token_rows, write_jsonl
from tests.support.training import tiny_spec

pytestmark = pytest.mark.slow


def test_a_job_is_refused_before_it_starts_and_then_kept_off_the_small_worker(models, tmp_path):
    model = models("llama", hidden_size=128)
    with Cluster(tmp_path, allowed_roots=model) as cluster:
        client = cluster.client
        cluster.add_worker(host_memory_gib=0.001, cpu_slots=2)
        data = client.upload(write_jsonl(tmp_path / "train.jsonl", token_rows(8))).id
        job = client.wait(client.submit(tiny_spec(model, data, name="job", training={"max_steps": 12})).id)
        assert (job.status, job.attempt, job.error.code) == ("failed", 0, "out_of_memory")

        # The tightest fit would be the small one.
        large = cluster.add_worker(cpu_slots=3)
        (brake := cluster.fault("job", "brake")).touch()
        client.resume(job.id)
        assert cluster.workers_of(cluster.wait_for_steps(job.id, attempt=1, steps=1)) == [large]
        client.pause(job.id)
        cluster.wait_for(job.id, lambda job: job.status == "paused")
        brake.unlink()
        client.resume(job.id, resources={"micro_batch_tokens": 64})
        job, events = client.wait(job.id), [event.type for event in cluster.events(job.id)]
        assert (job.status, job.attempt, events.count("prepared")) == ("succeeded", 2, 2)
        assert [row["step"] for row in client.metrics(job.id)] == list(range(1, 13))
