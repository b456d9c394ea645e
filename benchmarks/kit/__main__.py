"""Test and measure this checkout on a GPU. With no GPU, rehearse the same stages at a tiny size.

.gpu-kit/run [STAGE ...] [--only ITEM ...] [--output FOLDER]      or, once installed: python -m benchmarks.kit ...
"""

import argparse
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.bench import versions
from benchmarks.kit import calibration, experiments, gpu_tests, longest, preferences, real_job, rewards, table
from benchmarks.kit.findings import Finding, Item, Report
from benchmarks.kit.forks import forking
from benchmarks.kit.setting import ROOT, Kit
from benchmarks.workloads import CHAT_MODEL
from tuneyard.core.hardware import NoGpuError, find_gpus
from tuneyard.core.settings import Settings, usable_cores

STAGES = {
    1: ("A real job, and the headline", [*real_job.ITEMS, *table.HEADLINE]),
    2: ("The GPU tests", gpu_tests.ITEMS),
    3: ("Ideas for speed, with and without", experiments.ITEMS),
    4: ("The other measures", [*table.ITEMS, *preferences.ITEMS, *rewards.ITEMS, *longest.ITEMS, *calibration.ITEMS]),
}
_MINUTES = 9.25  # With the start and the clearing up, under ten.


class OutOfTime(BaseException):
    """No handler of errors is to take it for one."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """The work is all in other processes, which end as the exception passes."""

    def expire(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_stage(kit: Kit, number: int, items: list[Item], seconds: float) -> None:
    began, unfinished = time.monotonic(), []
    kit.report.say(f"\n## Stage {number}. {STAGES[number][0]}\n")

    def add(item: Item, finding: Finding) -> None:
        kit.report.add(number, item.name, finding, is_rehearsal=kit.is_rehearsal)

    for item in items:
        left = began + seconds - time.monotonic()
        if left < seconds / 30:  # Too little for anything to get through.
            unfinished.append(item.name)
            continue
        limit = left if item is items[-1] else min(left, item.share * seconds)
        try:
            with time_limit(limit), closing(item.find(kit)) as findings:
                for finding in findings:
                    add(item, finding)
        except OutOfTime:
            unfinished.append(item.name)
            add(item, Finding("out of time", f"It was stopped after {limit:.0f} s."))
        except Exception as error:
            kit.report.log(traceback.format_exc())
            add(item, Finding("failed", f"{type(error).__name__}: {error}"[-600:]))
    kit.report.say(f"\nThe stage took {time.monotonic() - began:.0f} s.")
    if unfinished:
        kit.report.has_failed = True
        kit.report.say(f"It ran out of time. For the rest, run it with `{number} --only {' '.join(unfinished)}`.")


def parse_options() -> argparse.Namespace:
    names = {number: [item.name for item in items] for number, (_, items) in STAGES.items()}
    listing = "\n".join(f"{number}. {STAGES[number][0]}: {', '.join(each)}" for number, each in names.items())
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(".gpu-kit/run", description=__doc__, epilog=listing, formatter_class=layout)
    parser.add_argument("stages", metavar="STAGE", type=int, nargs="*", help="1 to 4; all, if none is given")
    parser.add_argument("--only", metavar="ITEM", nargs="+", help="run these items alone")
    parser.add_argument("--output", type=Path, default=ROOT / "runs/gpu-kit", help="where the results go")
    parser.add_argument("--work", type=Path, default=ROOT / "runs/gpu-kit-work", help="for models and caches")
    parser.add_argument("--minutes", type=float, default=_MINUTES, help="the time limit of each stage")
    parser.add_argument("--again", action="store_true", help="measure anew what was measured before on this code")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="in every run, or in none")
    parser.add_argument("--tokenizer", default=CHAT_MODEL, help="the real job's: a folder, or a model on the hub")
    parser.add_argument("--chats", type=Path, default=ROOT / "examples/demo/pirate.jsonl", help="the real job's")
    options = parser.parse_args()
    if set(options.stages) - set(STAGES):
        parser.error("the stages are 1, 2, 3 and 4")
    options.stages = options.stages or list(STAGES)
    known = [name for number in options.stages for name in names[number]]
    if unknown := [name for name in options.only or [] if name not in known]:
        parser.error(f"there is no item {unknown[0]}; choose from {', '.join(known)}")
    if not 0 < options.minutes < 1e6:
        parser.error("--minutes must be above 0")
    return options


def describe_machine(kit: Kit) -> str:
    cards = ", ".join(f"{gpu.model} ({gpu.memory_mib} MiB)" for gpu in kit.gpus) or "No GPU"
    memory, disk = Settings().host_memory_mib >> 10, shutil.disk_usage(kit.work).free >> 30
    machine = f"{cards}, {usable_cores()} cores, {memory} GiB of memory, {disk} GiB of disk free. {versions()}."
    if kit.is_rehearsal:
        return f"# A rehearsal on the CPU\n\n{machine}\n\nThe models are toys. No figure here says anything of a GPU."
    return f"# Tuneyard on a GPU\n\n{machine}"


def main() -> None:
    options = parse_options()
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    os.environ.update(TUNEYARD_CACHE=str(work / "cache"), TUNEYARD_COMPILE_CACHE=str(work / "compiled"))
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Ended by SIGTERM."))
    try:
        gpus = find_gpus("auto")
    except NoGpuError as error:
        sys.exit(f"{error} To rehearse on the CPU, set CUDA_VISIBLE_DEVICES to an empty value.")
    report = Report(options.output.resolve())
    with forking(gpus) as forks:
        kit = Kit(gpus, work, options.tokenizer, options.chats.resolve(), options.compile, report, forks)
        if options.again:
            shutil.rmtree(kit.measured, ignore_errors=True)
        report.say(describe_machine(kit))
        for number in options.stages:
            if items := [item for item in STAGES[number][1] if item.name in (options.only or [item.name])]:
                run_stage(kit, number, items, 60 * options.minutes)
    print(f"The results are in {report.folder}.")
    sys.exit(report.has_failed)


if __name__ == "__main__":
    main()
