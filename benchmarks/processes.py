"""Running a trainer in a process of its own, to read its metrics and its peak memory."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def run_trainer(arguments: list[object], output: Path, gpu_id: str = "") -> tuple[list[dict[str, Any]], float]:
    """`arguments` follow `python -m`. The peak, in GiB, is PyTorch's on a GPU and the resident size on a CPU."""
    output.mkdir()
    log = output.with_suffix(".log")
    with log.open("wb") as file:
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu_id})
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{arguments[0]} failed:\n{log.read_text()[-4000:]}")
    rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return rows, rows[-1].get("peak_memory_bytes", usage.ru_maxrss * 1024) / 2**30
