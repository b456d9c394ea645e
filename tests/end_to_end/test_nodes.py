"""Jobs of several nodes, on real workers."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.cluster import Cluster, are_gone, attempt_endings, ranks_below
from tests.support.servers import wait_until
from tests.support.twins import assert_trained_as_the_plain_loop, long_spec

pytestmark = pytest.mark.slow


def test_a_job_of_two_nodes_starts_on_both_or_neither_and_restarts_as_one(models, tmp_path):
    with Cluster(tmp_path, allowed_roots=models("llama"), lease_seconds=6, cpu_slots=1) as cluster:
        client = cluster.client
        cluster.add_worker()
        spec = long_spec(client, models("llama"), tmp_path, "job", resources={"nodes": 2, "zero_stage": 3})
        cluster.fault("job", "brake").touch()
        job_id = client.submit(spec).id
        waiting = cluster.wait_for(job_id, lambda job: job.waiting and job.waiting.code == "too_large")
        assert (waiting.attempt, cluster.ranks()) == (0, [])

        cluster.add_worker()
        _, follower = cluster.workers_of(cluster.wait_for_steps(job_id, attempt=1))
        ranks = cluster.ranks()
        assert sorted(rank.name() for rank in ranks) == ["rank-0", "rank-1"]
        follower.kill()
        wait_until(lambda: are_gone(ranks))
        follower.start()

        _, follower = cluster.workers_of(cluster.wait_for_steps(job_id, attempt=2))
        assert follower.stop() == 0
        drained = cluster.wait_for(job_id, lambda job: job.status == "queued")
        assert (drained.checkpoint_step, cluster.ranks()) == (len(client.metrics(job_id)), [])

        cluster.fault("job", "brake").unlink()
        client.pause(job_id)
        client.resume(job_id, resources={"nodes": 1, "zero_stage": 1})
        assert_trained_as_the_plain_loop(client, job_id, models("llama"), spec, tmp_path)
        assert "2 x cpu, ZeRO stage 3" in client.logs(job_id).decode()
        assert attempt_endings(cluster.events(job_id)) == ["worker_lost", "drain", "succeeded"]


@pytest.fixture
def network():
    """Two namespaces on a bridge: the bridge's address here, and each one's name and address."""
    if shutil.which("ip") is None or os.geteuid() != 0:
        pytest.skip("making network namespaces needs root and iproute2")
    # 198.18.0.0/15 is set apart for tests of networks.
    name, subnet = f"ty{secrets.token_hex(3)}", f"198.18.{secrets.randbelow(256)}"
    hosts = {f"{name}n{number}": f"{subnet}.{number}" for number in (2, 3)}

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True)

    with ExitStack() as cleanup:
        try:
            ip(f"link add {name} type bridge")
            cleanup.callback(ip, f"link delete {name}")
            ip(f"address add {subnet}.1/24 dev {name}")
            ip(f"link set {name} up")
            for host, address in hosts.items():
                ip(f"netns add {host}")
                cleanup.callback(ip, f"netns delete {host}")
                ip(f"link add {host} type veth peer name eth0 netns {host}")
                cleanup.callback(ip, f"link delete {host}")
                ip(f"link set {host} master {name} up")
                ip(f"-n {host} address add {address}/24 dev eth0")
                ip(f"-n {host} link set eth0 up")
                ip(f"-n {host} link set lo up")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this machine cannot make network namespaces: {error.stderr.strip()}")
        yield f"{subnet}.1", hosts


def test_nodes_find_and_wait_for_each_other_across_network_namespaces(network, models, tmp_path):
    bridge, hosts = network
    with Cluster(tmp_path, allowed_roots=models("llama"), cpu_slots=1, stall_seconds=5) as cluster:
        client = cluster.client
        workers = [
            cluster.add_worker(relay_address=bridge, prefix=["ip", "netns", "exec", host], cache=tmp_path / host)
            for host in hosts
        ]
        assert [cluster.record_of(worker).address for worker in workers] == list(hosts.values())
        spec = long_spec(client, models("llama"), tmp_path, "job", resources={"nodes": 2}, training={"epochs": 5})
        # Node 1 waits for node 0 for longer than its own watchdog allows.
        cluster.fault("job", "crawl-seconds").write_text("8")
        cluster.fault("job", "crawl").touch()
        job_id = client.submit(spec).id
        cluster.wait_for(job_id, lambda job: job.attempt)
        ranks = [wait_until(lambda each=each: ranks_below(each.process.pid))[0] for each in workers]
        assert len({os.stat(f"/proc/{pid}/ns/net").st_ino for pid in (os.getpid(), *(each.pid for each in ranks))}) == 3  # noqa: PTH116
        assert assert_trained_as_the_plain_loop(client, job_id, models("llama"), spec, tmp_path).attempt == 1
