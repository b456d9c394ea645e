"""What each of the steps for long examples saves, on CPU ranks.

python -m benchmarks.sequence_parallel

A rank's activations are its peak resident memory on one long example, less its peak on a short one.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.bench import Result
from benchmarks.memory import EXACT_MALLOC
from benchmarks.processes import apart, train
from benchmarks.workloads import llama, write_model

SHAPE = llama(256, 896, 4, 4, 4, 512)  # With Llama-3.1-8B's ratio of MLP to width.
LONG, SHORT = 8192, 64
CASES: dict[str, dict[str, Any]] = {
    "Nothing recomputed": {"gradient_checkpointing": False},
    "Gradient checkpointing": {"gradient_checkpointing": True},
    "And tiled MLPs": {"gradient_checkpointing": True, "tiled_mlp": True},
}
DEGREES = (1, 2, 4)


def measure(folder: Path, length: int, resources: dict[str, Any]) -> Result:
    (folder / "train.jsonl").write_text(json.dumps({"input_ids": [3 + index % 499 for index in range(length)]}))
    spec = {"model": "model", "data": {"train": "train.jsonl"}, "training": {"epochs": 1}, "resources": resources}
    output = Path(tempfile.mkdtemp(dir=folder))
    rows = train(spec, output, stop_after=1)
    return Result("", rows, (output / "train.log").read_text())


def main() -> None:
    os.environ.update(EXACT_MALLOC)
    print("| MiB a rank, and the estimate | " + " | ".join(f"{degree} ranks" for degree in DEGREES) + " |")
    print("|---" * (1 + len(DEGREES)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        apart(write_model, "llama", SHAPE, (folder := Path(scratch)) / "model")
        layouts = [{"gpus_per_node": degree, "sequence_parallel": degree, "zero_stage": 2} for degree in DEGREES]
        idle = [measure(folder, SHORT, layout) for layout in layouts]
        for name, changes in CASES.items():
            results = ((measure(folder, LONG, each | changes), base) for each, base in zip(layouts, idle, strict=True))
            cells = (
                f"{1024 * (long.peak_gib - base.peak_gib):,.0f} ({1024 * (long.estimate_gib - base.estimate_gib):,.0f})"
                for long, base in results
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
