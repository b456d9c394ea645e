"""Training speed and peak memory of `tuneyard train` beside TRL, one after the other on this machine.

python -m benchmarks.speed [--workload gpu|cpu|smoke] [--spec '{"resources": {"zero_stage": 3}}']
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.processes import run_trainer
from benchmarks.workloads import STEPS, TIMED_STEPS, WARM_UP_STEPS, WORKLOADS, Workload, write_workload
from tuneyard.core.hardware import visible_gpus
from tuneyard.core.settings import usable_cores


class Result(NamedTuple):
    tokens_per_second: float
    peak_gib: float


def measure(arguments: list[object], output: Path, gpu_id: str) -> Result:
    """Both trainers are timed by the wall clock from one step's end to the next, loading and logging included."""
    rows, peak_gib = run_trainer(arguments, output, gpu_id)
    rates = [row["tokens"] / (row["time"] - before["time"]) for before, row in pairwise(rows[WARM_UP_STEPS - 1 :])]
    assert len(rates) == TIMED_STEPS
    return Result(statistics.median(rates), peak_gib)


def our_spec(workload: Workload, changes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    resources = {"micro_batch_tokens": workload.micro_batch_tokens, "gradient_checkpointing": False}
    sections = {
        "data": {"train": "train.jsonl", "max_length": workload.longest},
        "training": {"max_steps": STEPS, "batch_size": workload.examples_per_step, "precision": workload.precision},
        "resources": resources | ({"zero_stage": 2} if workload.on_gpu else {}),
    }
    return {"model": "model"} | changes | {name: section | changes.get(name, {}) for name, section in sections.items()}


def main() -> None:
    gpus = visible_gpus()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpu" if gpus else "cpu")
    parser.add_argument(
        "--spec", type=json.loads, default={}, help="changes to our spec, as JSON; the peer stays as it is"
    )
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    if workload.on_gpu and not gpus:
        parser.error("this machine has no GPU; use --workload cpu")
    gpu_id = gpus[0].id if workload.on_gpu else ""

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # In a process of its own, which gives its memory back before the measurements.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_workload, workload, folder).result()
        (folder / "spec.json").write_text(json.dumps(our_spec(workload, options.spec)))
        ours = measure(
            ["tuneyard", "train", folder / "spec.json", "--output", folder / "ours"], folder / "ours", gpu_id
        )
        path = next(line for line in (folder / "ours/train.log").read_text().splitlines() if "Path:" in line)
        versions = json.loads((folder / "ours/resolved_spec.json").read_text())["versions"]
        peers = {
            setting: measure(
                ["benchmarks.trl_peer", options.workload, setting, folder, folder / setting], folder / setting, gpu_id
            )
            for setting in workload.peer_settings
        }

    hardware = gpus[0].model if workload.on_gpu else f"{usable_cores()} CPU cores"
    print(f"{workload.description}, {workload.precision}, on {hardware}. {path[path.index('Path:') :]}")
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    print(f"\n{'Trainer':40}{'Tokens/s':>10}{'Peak GiB':>10}")
    peer = "TRL with Liger" if workload.on_gpu else "TRL"
    labels = {
        setting: f"{peer}, {setting if setting == 'packed' else f'padded batches of {setting}'}" for setting in peers
    }
    for label, result in [("Tuneyard", ours), *((labels[setting], result) for setting, result in peers.items())]:
        print(f"{label:40}{result.tokens_per_second:10,.0f}{result.peak_gib:10.1f}")
    best = max(result.tokens_per_second for result in peers.values())
    print(f"\nRatio to the peer's best setting: {ours.tokens_per_second / best:.2f}")


if __name__ == "__main__":
    main()
