"""Running a trainer in a process of its own, to read its metrics."""

import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

Rows = list[dict[str, Any]]


class TrainerError(Exception):
    pass


def read_rows(path: Path) -> Rows:
    """Of a file that may still be growing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def read_steps(output: Path) -> Rows:
    return [row for row in read_rows(output / "metrics.jsonl") if row["kind"] == "train"]


def _descendants(process_id: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process_id).children(recursive=True)
    return []


def _kill(processes: list[psutil.Process]) -> None:
    """Returns once they have given their memory back."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)


def kill_family(child_id: int) -> None:
    """The child itself is left for its owner to wait for."""
    descendants = _descendants(child_id)
    os.kill(child_id, signal.SIGKILL)
    _kill(descendants)


@contextmanager
def started(arguments: list[object], output: Any, **variables: str) -> Iterator[subprocess.Popen[str]]:
    """`arguments` follow `python -m`. Whatever still runs at the end is killed."""
    command, environment = [sys.executable, "-m", *map(str, arguments)], os.environ | variables
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, errors="replace", **streams) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_family(process.pid)


@contextmanager
def alongside(function: Callable[..., None], *arguments: Any) -> Iterator[None]:
    """In a process of its own, which is waited for at the end."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    try:
        yield
        process.join()
    finally:
        if process.is_alive():
            kill_family(process.pid)
    if process.exitcode:
        raise TrainerError(f"{function.__name__} ended with status {process.exitcode}. Its error is printed above.")


def apart(function: Callable[..., None], *arguments: Any) -> None:
    """Its process gives its memory back before anything is measured."""
    with alongside(function, *arguments):
        pass


def run_trainer(
    arguments: list[object],
    output: Path,
    gpu_id: str = "",
    stop_after: int | None = None,
    watch: Callable[[int], None] = lambda _: None,
) -> Rows:
    """`stop_after` spares the rest of the run. `watch` is given the process's id."""
    output.mkdir(exist_ok=True)
    log, enough = output.with_suffix(".log"), stop_after or math.inf
    with log.open("wb") as file, started(arguments, file, CUDA_VISIBLE_DEVICES=gpu_id) as process:
        while process.poll() is None and len(read_steps(output)) < enough:
            watch(process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        descendants = _descendants(process.pid)
        for number in (signal.SIGTERM, signal.SIGINT):  # A second signal ends `tuneyard train` at once.
            process.send_signal(number)
        process.wait()
        _kill(descendants)  # A peer's data loaders would hold its GPU memory for some seconds more.
    if process.returncode and len(read_steps(output)) < enough:
        raise TrainerError(f"{arguments[0]} failed:\n{log.read_text()[-4000:]}")
    return read_steps(output)


def train(spec: dict[str, Any], output: Path, *options: Any, **named: Any) -> Rows:
    """Through `tuneyard train`. The spec's paths are relative to the folder that holds `output`."""
    path = output.with_suffix(".json")
    path.write_text(json.dumps(spec))
    return run_trainer(["tuneyard", "train", path, "--output", output], output, *options, **named)


def peak_gib(rows: Rows) -> float:
    return float(rows[-1]["peak_memory_bytes"]) / 2**30
