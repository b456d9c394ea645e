import argparse
import random
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from benchmarks.chaos.faults import ENDING_THE_ATTEMPT, SPARING_THE_ATTEMPT, Fault, Scene
from benchmarks.chaos.judging import problems_of
from tests.support.cluster import Cluster, attempt_endings
from tests.support.models import ModelShelf
from tests.support.rows import merged, token_rows, write_jsonl
from tests.support.servers import wait_until
from tests.support.training import tiny_spec

WORKERS = 4
JOBS_AT_ONCE = 2
KINDS: dict[str, dict[str, Any]] = {
    "one-rank": {"training": {"max_steps": 900, "seed": 1}},
    "lora": {"training": {"max_steps": 800, "seed": 2}, "adapter": {"type": "lora", "dropout": 0.1}},
    "two-ranks": {"training": {"max_steps": 500, "seed": 3}, "resources": {"gpus_per_node": 2, "zero_stage": 2}},
    "two-nodes": {"training": {"max_steps": 300, "seed": 4}, "resources": {"nodes": 2, "zero_stage": 3}},
}


class Chaos:
    def __init__(self, cluster: Cluster, model: Path, seed: int) -> None:
        self.cluster = cluster
        self.seed = seed
        self.rng = random.Random(seed)
        data = cluster.client.upload(write_jsonl(cluster.folder / "train.jsonl", token_rows(64))).id
        common = {
            "data": {"shuffle": True, "eval_fraction": 0.1},
            "training": {"learning_rate": 3e-4},
            "checkpoint": {"every_steps": 10},
            "evaluation": {"every_steps": 50},
            "max_attempts": 100,
        }
        base = merged(tiny_spec(model, data), common)
        self.specs = {name: merged(base, own | {"name": name}) for name, own in KINDS.items()}
        self.twins: dict[str, str] = {}
        self.jobs: dict[str, str] = {}
        self.recoveries: dict[str, list[float]] = defaultdict(list)
        self.struck: Counter[str] = Counter()

    def run_twins(self) -> None:
        for name, spec in self.specs.items():
            self.twins[name] = self.cluster.client.submit(spec).id
        for job in map(self.cluster.client.wait, self.twins.values()):
            if (job.status, job.attempt) != ("succeeded", 1):
                raise SystemExit(f"The twin {job.name} did not run unbroken: {self.cluster.events(job.id)}")

    def _choose_scene(self, phases: tuple[str, ...]) -> Scene | None:
        client = self.cluster.client
        unfinished = [job for job in map(client.job, self.jobs) if not job.status.has_ended]
        if len(unfinished) < JOBS_AT_ONCE:
            name = list(KINDS)[len(self.jobs) % len(KINDS)]
            self.jobs[client.submit(self.specs[name]).id] = name
        for job in self.rng.sample(unfinished, len(unfinished)):
            if (
                job.phase in phases
                and (workers := self.cluster.workers_of(job))
                and (ranks := self.cluster.ranks(job.id))
            ):
                return Scene(self.cluster, self.rng, job, self.rng.choice(workers), ranks)
        return None

    def strike(self, fault: Fault) -> str:
        # Ranks spend most of their lives here starting up, so most faults wait for something better to hit.
        phases = ("training", "evaluating", "exporting", *["loading"] * (self.rng.random() < 0.25))
        time.sleep(self.rng.uniform(0, 2))
        scene = wait_until(lambda: self._choose_scene(phases), 600)
        began = time.time()
        fault(scene)
        self.cluster.wait_until_ready()
        self.struck[fault.__name__] += 1
        seconds = time.time() - scene.mended_at if scene.mended_at else self._seconds_to_restart(scene, began)
        if seconds is not None:
            self.recoveries[fault.__name__].append(seconds)
        took = "it had just finished" if seconds is None else f"{seconds:.1f} s"
        return f"{fault.__name__} on {scene.job.name}, {scene.job.phase} at step {scene.job.progress.step}: {took}"

    def _seconds_to_restart(self, scene: Scene, began: float) -> float | None:
        scene.wait_for_new_attempt()
        starts = (each for each in self.cluster.events(scene.job.id) if each.type == "started")
        return next((each.time.timestamp() - began for each in starts if each.attempt > scene.job.attempt), None)

    def deck(self, count: int) -> list[Fault]:
        """Every kind equally often, in an order that the seed alone decides."""
        kinds = ENDING_THE_ATTEMPT + SPARING_THE_ATTEMPT
        rng = random.Random(self.seed)
        return [fault for _ in range(0, count, len(kinds)) for fault in rng.sample(kinds, len(kinds))][:count]

    def judge(self) -> list[str]:
        client = self.cluster.client
        wait_until(lambda: all(client.job(job_id).status.has_ended for job_id in self.jobs), 900)
        wait_until(lambda: not self.cluster.ranks(), 60)
        problems = [
            f"{job_id} ({name}): {problem}"
            for job_id, name in self.jobs.items()
            for problem in problems_of(self.cluster, job_id, self.twins[name])
        ]
        if {job.id for job in client.jobs()} != {*self.jobs, *self.twins.values()}:
            problems.append("the service lists other jobs than were submitted")
        return problems

    def report(self) -> None:
        print("\nSeconds until the next attempt started, or for the last five until the API was ready after the fault:")
        print(f"{'fault':20}{'times':>6}{'median':>8}{'most':>8}")
        for name in (fault.__name__ for fault in ENDING_THE_ATTEMPT + SPARING_THE_ATTEMPT):
            seconds = self.recoveries[name]
            figures = f"{statistics.median(seconds):8.1f}{max(seconds):8.1f}" if seconds else ""
            print(f"{name:20}{self.struck[name]:6}{figures}")
        endings = Counter(each for job_id in self.jobs for each in attempt_endings(self.cluster.events(job_id)))
        print(f"\n{self.struck.total()} faults, {len(self.jobs)} jobs, {endings.total()} attempts: {dict(endings)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Real training jobs through random faults.")
    parser.add_argument("--faults", type=int, default=105)
    parser.add_argument("--seed", type=int, default=0, help="decides the order of faults; timing decides their victims")
    parser.add_argument("--lease-seconds", type=float, default=20)
    parser.add_argument("--stall-seconds", type=float, default=15)
    parser.add_argument("--folder", type=Path, help="a new folder in which to keep the logs and the jobs")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped too.
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary, "chaos")).absolute()
        folder.mkdir()
        model = ModelShelf(folder)("llama")
        settings = {"lease_seconds": options.lease_seconds, "stall_seconds": options.stall_seconds}
        with Cluster(folder, plants_faults=False, allowed_roots=model, **settings) as cluster:
            for _ in range(WORKERS):
                cluster.add_worker()
            chaos = Chaos(cluster, model, options.seed)
            chaos.run_twins()
            for number, fault in enumerate(chaos.deck(options.faults), 1):
                print(f"{number:4} {chaos.strike(fault)}", flush=True)
            problems = chaos.judge()
            chaos.report()
    if problems:
        raise SystemExit("\n".join(problems))
    minutes = (time.monotonic() - began) / 60
    print(
        f"None was lost, each was published once, and each equals its twin bit for bit. It took {minutes:.0f} minutes."
    )


main()
