"""Preemption, the time limit, and workers that are set aside."""

import os

import pytest
from click.testing import CliRunner

from tests.support.cluster import Cluster, are_gone, attempt_endings, frozen
from tests.support.servers import wait_until
from tests.support.twins import assert_trained_as_the_plain_loop, long_spec
from tuneyard.cli import main

pytestmark = pytest.mark.slow


def test_higher_priority_preempts_through_a_checkpoint_and_the_time_limit_ends_a_job(models, tmp_path):
    with Cluster(tmp_path, allowed_roots=models("llama"), cpu_slots=1, preemption=True) as cluster:
        client = cluster.client
        cluster.add_worker(pool="batch")
        cluster.add_worker(cpu_slots=0)
        low = long_spec(client, models("llama"), tmp_path, "low", resources={"pool": "batch"}, max_attempts=1)
        low["checkpoint"] = {"every_steps": 1000}
        high = low | {"name": "high", "priority": 1, "resources": {"pool": "batch", "time_limit_minutes": 0.05}}
        for name in ("low", "high"):
            cluster.fault(name, "brake").touch()
        low_id = client.submit(low).id
        cluster.wait_for_steps(low_id, attempt=1)

        timed_out = client.wait(client.submit(high).id)
        assert (timed_out.error.code, timed_out.attempt) == ("time_limit_reached", 1)
        assert timed_out.running_seconds >= 3
        cluster.fault("low", "brake").unlink()
        assert_trained_as_the_plain_loop(client, low_id, models("llama"), low, tmp_path)
        events = cluster.events(low_id)
        assert attempt_endings(events) == ["preemption", "succeeded"]
        assert timed_out.id in next(event.message for event in events if event.type == "stop_requested")
        log = client.logs(low_id).decode()
        step = log.partition("Stopped after step ")[2].partition(".")[0]
        assert f"Resuming after step {int(step)}." in log


def test_cancel_ends_ranks_that_ignore_it_on_every_node(models, tmp_path):
    with Cluster(tmp_path, allowed_roots=models("llama"), cpu_slots=1, stop_grace_seconds=1) as cluster:
        client = cluster.client
        cluster.fault("job", "brake").touch()
        job_id = client.submit(long_spec(client, models("llama"), tmp_path, "job", resources={"nodes": 2})).id
        for _ in range(2):
            cluster.add_worker()
        cluster.wait_for(job_id, lambda job: job.attempt)
        ranks = wait_until(lambda: len(found := cluster.ranks()) == 2 and found)
        with frozen(ranks):
            client.cancel(job_id)
            job = cluster.wait_for(job_id, lambda job: job.status == "cancelled")
            assert (are_gone(ranks), job.attempt) == (True, 1)


def test_workers_that_cannot_do_the_work_are_set_aside_and_the_jobs_run_elsewhere(models, tmp_path):
    # It lists a GPU that no driver has.
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-none, 81559, NVIDIA H100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    with Cluster(tmp_path, allowed_roots=models("llama"), lease_seconds=6, cpu_slots=3) as cluster:
        client = cluster.client
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
        no_gpu = cluster.add_worker(environment=environment, pool="gpus")
        record = cluster.record_of(no_gpu)
        assert (record.gpus[0].model, record.gpus[0].memory_mib) == ("NVIDIA H100", 81559)
        assert (record.set_aside.code, "cuda:0" in record.set_aside.message) == ("self_test_failed", True)

        broken = cluster.add_worker(environment={"PLANTED_BROKEN_MACHINE": "1"})
        spec = long_spec(client, models("llama"), tmp_path, "job", training={"epochs": 1}, max_attempts=10)
        with frozen(broken.family()[1:]):  # Its pool, while the main process goes on announcing it.
            job_ids = [client.submit(spec).id for _ in range(3)]
            wait_until(lambda: (aside := cluster.record_of(broken).set_aside) and aside.code == "not_consuming")
            waiting = cluster.wait_for(job_ids[0], lambda job: job.waiting and job.waiting.code == "no_worker").waiting
            assert "set aside" in waiting.message

        for job_id in job_ids:
            cluster.wait_for(job_id, lambda job: job.waiting and job.waiting.code == "back_off")
            client.pause(job_id)
        assert cluster.record_of(broken).set_aside is None  # For all it shows, the jobs are at fault.
        sound = cluster.add_worker()
        for job_id in job_ids:
            client.resume(job_id)
        assert [client.wait(job_id).status for job_id in job_ids] == ["succeeded"] * 3
        assert cluster.record_of(broken).set_aside.code == "crashes_jobs"
        assert cluster.record_of(sound).set_aside is None
        listing = " ".join(CliRunner().invoke(main, ["workers"], env={"TUNEYARD_URL": cluster.url}).output.split())
        assert [text in listing for text in ("NVIDIA H100", "failed their self-test", "3/3")] == [True] * 3
