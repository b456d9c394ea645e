"""Training speed and peak memory of `tuneyard train` beside its peers, one after the other on this machine.

python -m benchmarks.speed [--workload NAME] [--cases full lora ...] [--chats FILE] [--profile FOLDER]
python -m benchmarks.speed --all
"""

import shutil
import sys
from pathlib import Path

from benchmarks.bench import Bench, versions
from benchmarks.cases import ALL_ON_CPU, ALL_ON_GPU, CASES
from benchmarks.processes import train
from benchmarks.workloads import CHAT_MODEL, STEPS, WORKLOADS, chosen_workload, workload_folder, workload_parser
from tuneyard.core.hardware import visible_gpus
from tuneyard.core.settings import usable_cores


def save_profile(bench: Bench, target: Path) -> None:
    """From a run of its own, since tracing slows it."""
    train(bench.workload.spec({"profile": {}}), bench.folder / "traced", bench.workload.gpu_id, STEPS)
    shutil.copytree(bench.folder / "traced/profile", target, dirs_exist_ok=True)


def run_cases(name: str, cases: list[str], chats: Path | None, profile: Path | None) -> bool:
    """Whether our trainer got through them all."""
    workload, has_finished = WORKLOADS[name], True
    with workload_folder(workload, chats) as folder:
        bench = Bench(name, workload, folder)
        hardware = visible_gpus()[0].model if workload.on_gpu else f"{usable_cores()} CPU cores"
        what = f"{CHAT_MODEL} on {chats.name}" if chats else workload.description
        print(f"\n{what}, up to {workload.longest:,} tokens an example, {workload.precision}, on {hardware}.\n")
        print("| Case | Tokens/s | Peak GiB | Against | Tokens/s | Peak GiB | Ratio |", "|---" * 7 + "|", sep="\n")
        for case in cases:
            ours, peer = bench.compare(CASES[case])
            cells = [
                f"{each.tokens_per_second:,.0f} | {each.peak_gib:.1f}" if each else "none | none"
                for each in (ours, peer)
            ]
            ratio = f"{ours.tokens_per_second / peer.tokens_per_second:.2f}" if ours and peer else "none"
            print(f"| {case} | {cells[0]} | {CASES[case].against} | {cells[1]} | {ratio} |", flush=True)
            has_finished &= ours is not None
        print(f"\n{versions()}")
        if profile is not None:
            save_profile(bench, profile)
    return has_finished


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--cases", choices=CASES, nargs="+", default=["full"])
    parser.add_argument("--chats", type=Path, help=f"train {CHAT_MODEL} on this file, not random tokens")
    parser.add_argument("--profile", type=Path, help="also trace two of our steps into this folder")
    parser.add_argument("--all", action="store_true", help="every workload and case that suits this machine")
    options = parser.parse_args()
    has_gpu = chosen_workload(options).on_gpu
    chosen = (ALL_ON_GPU if has_gpu else ALL_ON_CPU) if options.all else {options.workload: options.cases}
    finished = [run_cases(name, cases, options.chats, options.profile) for name, cases in chosen.items()]
    sys.exit(not all(finished))


if __name__ == "__main__":
    main()
