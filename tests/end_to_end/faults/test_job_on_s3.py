"""Real jobs of two nodes that share no disk, as their storage is a bucket."""

import pytest

from tests.support.cluster import Cluster, attempt_endings
from tests.support.rows import merged, write_jsonl
from tests.support.s3 import SECRET_KEY
from tests.support.servers import wait_until
from tests.support.training import Run, tiny_spec, train
from tests.support.twins import ROWS, assert_trained_as_the_plain_loop, long_spec
from tests.trainer.compression.twins import LORA, SHARED, assert_same_logits

pytestmark = pytest.mark.slow


def test_a_job_outlives_an_outage_redis_and_its_workers_disk(models, s3, line, tmp_path):
    root, inputs = s3.new_prefix(), s3.new_prefix()
    s3.put_folder(inputs / "model", models("llama"))
    s3.put(inputs / "rest.jsonl", write_jsonl(tmp_path / "rest.jsonl", ROWS[8:]).read_bytes())
    cluster = Cluster(tmp_path, allowed_buckets=inputs, lease_seconds=6)
    cluster.settings["storage"] = cluster.api.environment["TUNEYARD_STORAGE"] = str(root)
    with cluster:
        client = cluster.client
        for name in ("first", "second"):
            cluster.add_worker(cache=tmp_path / name, cpu_slots=1)
        sources = [client.upload(write_jsonl(tmp_path / "start.jsonl", ROWS[:8])).id, f"{inputs}/rest.jsonl"]
        changes = {"data": {"train": sources}, "checkpoint": {"every_steps": 5}}
        spec = long_spec(client, inputs / "model", tmp_path, "job", resources={"nodes": 2}, **changes)
        cluster.fault("job", "brake").touch()
        job_id = client.submit(spec).id
        leader, _ = cluster.workers_of(cluster.wait_for_steps(job_id, attempt=1))
        wait_until(lambda: client.metrics(job_id) and b"step 1/80" in client.logs(job_id))

        line.go_down()
        before = cluster.wait_for_steps(job_id, attempt=1, steps=3).checkpoint_step or 0
        line.mend()
        cluster.redis.lose_data()
        cluster.wait_until_ready()
        stored = cluster.wait_for(job_id, lambda job: (job.checkpoint_step or 0) > before).checkpoint_step
        leader.kill()
        cluster.fault("job", "brake").unlink()
        cluster.add_worker(cache=tmp_path / "third", cpu_slots=1)

        assert_trained_as_the_plain_loop(client, job_id, models("llama"), spec, tmp_path)
        assert attempt_endings(cluster.streamed_events(job_id)) == ["worker_lost", "succeeded"]
        log = client.logs(job_id).decode()
        assert int(log.partition("Resuming after step ")[2].partition(".")[0]) >= stored
        assert (log.count("step 1/80"), SECRET_KEY in log) == (1, False)
        objects = [key for key in s3.keys(root / f"jobs/{job_id}") if key.startswith("attempts/")]
        assert len(objects) == len(client.artifacts(job_id)) - 1
        assert (tmp_path / "download/train.node-1.log").exists()
        assert "attempts/2/model/model.safetensors" in objects
        client.delete(job_id)
        assert s3.keys(root / "jobs") == []


def test_two_nodes_calibrate_together_and_train_as_one_machine_does(models, s3, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    cluster = Cluster(tmp_path, allowed_roots=models("llama"))
    cluster.settings["storage"] = cluster.api.environment["TUNEYARD_STORAGE"] = str(s3.new_prefix())
    spec = tiny_spec(models("llama"), data, compression=SHARED, adapter=LORA)
    with cluster:
        client = cluster.client
        for name in ("first", "second"):
            cluster.add_worker(cache=tmp_path / name, cpu_slots=1)
        job = client.submit(merged(spec, {"data": {"train": client.upload(data).id}, "resources": {"nodes": 2}}))
        assert client.wait(job.id).status == "succeeded"
        client.download(job.id, tmp_path / "download")
    assert_same_logits(Run(tmp_path / "download", None).model(), train(spec, tmp_path / "alone").model())
