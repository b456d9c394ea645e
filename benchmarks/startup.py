"""Seconds from a worker's claim to the end of a job's first step, through the service: python -m benchmarks.startup

Each worker runs the same job several times, with an empty cache at first. So with --compile the first job compiles,
and the later ones show what the cache keeps. The step is one short example, so that it adds little itself.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.processes import apart
from benchmarks.workloads import WORKLOADS, write_model
from tests.support.cluster import Cluster
from tests.support.rows import write_jsonl
from tuneyard.core.hardware import visible_gpus
from tuneyard.core.settings import usable_cores


def seconds_to_first_step(cluster, spec):
    job_id = cluster.client.submit(spec).id
    cluster.wait_for(job_id, lambda job: job.progress.step)
    stepped = cluster.client.metrics(job_id)[0]["time"]
    cluster.client.cancel(job_id)
    cluster.client.wait(job_id)
    claimed = next(event.time for event in cluster.events(job_id) if event.type == "started")
    cluster.client.delete(job_id)
    return stepped - claimed.timestamp()


def main():
    gpus = visible_gpus()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="1b" if gpus else "cpu", help="the model's shape")
    parser.add_argument("--lora", action="store_true", help="train an adapter, so that a large shape fits")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=bool(gpus))
    parser.add_argument("--start", choices=["cold", "warm"], nargs="+", default=["cold", "warm"])
    parser.add_argument("--jobs", type=int, default=3, help="for each worker")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    environment = {
        "CUDA_VISIBLE_DEVICES": gpus[0].id if gpus else "",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(usable_cores())),
    }

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        apart(write_model, "llama", workload.shape, folder / "model", bool(gpus))
        print(f"{workload.description}, on {gpus[0].model if gpus else f'{usable_cores()} CPU cores'}.")
        with Cluster(folder, plants_faults=False, allowed_roots=folder / "model") as cluster:
            data = cluster.client.upload(write_jsonl(folder / "rows.jsonl", [{"input_ids": list(range(3, 35))}]))
            spec = {
                "model": str(folder / "model"),
                "data": {"train": data.id},
                "training": {"batch_size": 1, "max_steps": 10**6},
                "resources": {"compile": options.compile},
            } | ({"adapter": {"type": "lora"}} if options.lora else {})
            for start in options.start:
                worker = cluster.add_worker(warm_start=start == "warm", cache=folder / start, environment=environment)
                seconds = [seconds_to_first_step(cluster, spec) for _ in range(options.jobs)]
                idle = sum(process.memory_full_info().pss for process in worker.family()) >> 20
                print(f"{start}: {', '.join(f'{each:.1f} s' for each in seconds)}. The idle worker holds {idle} MiB.")
                worker.stop()


if __name__ == "__main__":
    main()
