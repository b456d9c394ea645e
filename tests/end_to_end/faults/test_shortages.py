"""Running out of memory, disk and time to stop."""

import pytest
import yaml

from tests.support.cluster import Cluster, are_gone, attempt_endings, planting
from tests.support.plain_loop import assert_equals_plain_loop
from tests.support.rows import token_rows, write_jsonl
from tests.support.servers import FORKED, Command, wait_until
from tests.support.training import Run, tiny_spec
from tests.support.twins import ROWS, assert_trained_as_the_plain_loop, long_spec

pytestmark = pytest.mark.slow


def test_out_of_memory_starts_the_job_again_smaller(models, tmp_path):
    with Cluster(tmp_path, allowed_roots=models("llama")) as cluster:
        client = cluster.client
        cluster.add_worker()
        spec = long_spec(client, models("llama"), tmp_path, "job", training={"epochs": 2}, max_attempts=1)
        cluster.fault("job", "greedy").touch()
        job = assert_trained_as_the_plain_loop(client, client.submit(spec).id, models("llama"), spec, tmp_path)
        assert job.spec["resources"]["micro_batch_tokens"] == "auto"
        assert job.reduced_resources.items() >= {"micro_batch_tokens": 256, "gradient_checkpointing": True}.items()
        events = cluster.events(job.id)
        assert attempt_endings(events) == ["out_of_memory", "out_of_memory", "succeeded"]
        first, second = (event.message for event in events if event.reason == "out_of_memory")
        assert ("micro_batch_tokens 256" in first, "gradient_checkpointing true" in second) == (True, True)
        assert "gradient checkpointing on, micro-batches of 256 tokens" in client.logs(job.id).decode()


def test_train_too_starts_again_smaller(models, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    spec = tiny_spec(models("llama"), "rows.jsonl", name="run", resources={"micro_batch_tokens": 100})
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    (tmp_path / "run.greedy").touch()
    command = Command(["train", "spec.yaml", "--output", "out"], tmp_path, FORKED)
    command.environment |= planting(tmp_path)
    with command:
        assert command.wait() == 0
    assert "starts again with gradient_checkpointing true" in command.output


def test_a_restart_splits_a_long_example_between_the_ranks(models, tmp_path):
    base, rows = models("llama", max_position_embeddings=2048), token_rows(4, longest=2000)
    write_jsonl(tmp_path / "rows.jsonl", rows)
    resources = {"gpus_per_node": 2, "micro_batch_tokens": 256, "gradient_checkpointing": True}
    changes = {"training": {"batch_size": 1}, "checkpoint": {"every_steps": 1}, "resources": resources}
    spec = tiny_spec(base, "rows.jsonl", name="run", **changes)
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    (tmp_path / "run.too-long").touch()
    command = Command(["train", "spec.yaml", "--output", "out"], tmp_path, FORKED)
    command.environment |= planting(tmp_path)
    with command:
        assert command.wait() == 0, command.output
    before, _, after = command.output.partition("starts again with sequence_parallel 2")
    assert ("each shared by" in before, "each shared by 2 ranks" in after, "Resuming" in after) == (False, True, True)
    assert_equals_plain_loop(Run(tmp_path / "out", None), base, rows, spec)


@pytest.mark.parametrize(
    ("resources", "status", "cause"),
    [({"time_limit_minutes": 0.001}, 3, "[time_limit_reached]"), ({"nodes": 2}, 1, "need the service")],
)
def test_train_keeps_to_its_time_and_its_one_machine(models, tmp_path, resources, status, cause):
    spec = tiny_spec(models("llama"), write_jsonl(tmp_path / "rows.jsonl", ROWS), resources=resources)
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    with Command(["train", "spec.yaml", "--output", "out"], tmp_path, FORKED) as command:
        assert (command.wait(), cause in command.output) == (status, True)


def test_a_full_disk_makes_a_job_wait_and_a_stop_that_runs_out_of_time_leaves_the_checkpoint_before(
    disk, models, tmp_path
):
    with Cluster(tmp_path, allowed_roots=models("llama"), storage=disk.path, stop_grace_seconds=1) as cluster:
        client, worker = cluster.client, cluster.add_worker()
        spec = long_spec(client, models("llama"), tmp_path, "job", max_attempts=1)
        cluster.fault("job", "brake").touch()
        job_id = client.submit(spec).id
        cluster.wait_for(job_id, lambda job: job.checkpoint_step)

        full = cluster.wait_for(job_id, lambda job: disk.fill() or job.waiting)
        assert (full.waiting.code, full.attempt, "Storage is full" in full.waiting.message) == ("outage", 1, True)
        assert cluster.record_of(worker).set_aside.code == "storage_fault"
        disk.free()

        cluster.wait_for_steps(job_id, attempt=2)
        assert f"Resuming after step {full.checkpoint_step}." in client.logs(job_id).decode()
        ranks = cluster.ranks()
        cluster.fault("job", "hang").touch()
        wait_until(lambda: not cluster.fault("job", "hang").exists())
        assert (worker.stop(), are_gone(ranks)) == (0, True)

        cluster.fault("job", "brake").unlink()
        worker.start()
        assert_trained_as_the_plain_loop(client, job_id, models("llama"), spec, tmp_path)
        assert attempt_endings(cluster.events(job_id)) == ["disk_full", "drain", "succeeded"]
        assert "Stopped after step" not in client.logs(job_id).decode()
