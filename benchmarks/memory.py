"""The estimate of peak memory beside the real peak, and what each rank holds while a model loads.

python -m benchmarks.memory [--workload NAME]
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.bench import Result
from benchmarks.cases import CASES
from benchmarks.processes import train
from benchmarks.workloads import WORKLOADS, Workload, chosen_workload, workload_folder, workload_parser

ESTIMATED = ("full", "auto", "zero3", "checkpointing", "lora", "qlora", "distillation")
LOADING_RANKS = 4
# Every tensor is then given back when it is freed, so that resident memory is what tensors take.
EXACT_MALLOC = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "131072"}


def estimate_and_peak(workload: Workload, changes: dict[str, Any], output: Path) -> tuple[float, float]:
    rows = train(workload.spec(changes), output, workload.gpu_id, stop_after=2)
    result = Result("", rows, (output / "train.log").read_text())
    return result.estimate_gib, result.peak_gib


def peaks_while_loading(workload: Workload, output: Path) -> list[float]:
    """Each rank's, in GiB, with LoRA at stage 3."""
    peaks: dict[int, float] = {}

    def until_loaded(process_id: int) -> None:
        with suppress(psutil.Error, OSError):
            if "Resources:" in (output / "train.log").read_text():
                return
            for child in psutil.Process(process_id).children(recursive=True):
                if child.name().startswith("rank-"):
                    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()) or [0]
                    peaks[int(child.name().removeprefix("rank-"))] = int(kib) / 2**20

    resources = {"gpus_per_node": LOADING_RANKS, "zero_stage": 3}
    spec = workload.spec({"adapter": {}, "resources": resources, "training": {"batch_size": LOADING_RANKS}})
    train(spec, output, stop_after=1, watch=until_loaded)
    return [peaks[rank] for rank in range(LOADING_RANKS)]


def main() -> None:
    workload, toy, libraries = chosen_workload(workload_parser(__doc__).parse_args()), WORKLOADS["smoke"], 0.0
    os.environ.update(EXACT_MALLOC)
    if not workload.on_gpu:
        with workload_folder(toy) as folder:
            _, libraries = estimate_and_peak(toy, {}, folder / "run")
    print(f"{workload.description}. {libraries:.2f} GiB for the libraries is taken off each figure.\n")
    print("| Case | Estimate, GiB | Measured | Error |", "|---" * 4 + "|", sep="\n")
    with workload_folder(workload) as folder:
        for name in ESTIMATED:
            estimate, peak = estimate_and_peak(workload, CASES[name].ours, folder / name)
            peak -= libraries
            print(f"| {name} | {estimate:.2f} | {peak:.2f} | {estimate / peak - 1:+.0%} |", flush=True)
        if not workload.on_gpu:
            weights = (folder / "model/model.safetensors").stat().st_size / 2**30
            peaks = ", ".join(f"{peak - libraries:.2f}" for peak in peaks_while_loading(workload, folder / "loading"))
            print(f"\nLoading {weights:.2f} GiB of weights, the ranks' peaks were {peaks} GiB.")


if __name__ == "__main__":
    main()
