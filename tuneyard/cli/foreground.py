"""A run in the terminal, with no service."""

import os
import signal
import time

import click

from tuneyard.cli.display import describe_progress
from tuneyard.cli.progress import RunBar
from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, Failure
from tuneyard.core.hardware import Gpu, Machine, NoGpuError, find_gpus
from tuneyard.core.launch import RankGroup
from tuneyard.core.runs import Advanced, Failed, Outcome, RunRequest, Stopped
from tuneyard.core.settings import Settings
from tuneyard.core.spec import Resources
from tuneyard.core.spec_parsing import SpecError
from tuneyard.worker.tracking import Tracking


def run_in_foreground(request: RunRequest) -> Outcome:
    """A first Ctrl-C stops with a checkpoint, and a second at once. Out of memory starts again smaller."""
    resources = request.spec.resources
    if resources.nodes > 1:
        raise SpecError.at("resources.nodes", "several nodes need the service; submit the spec, or use 1")
    settings = Settings()
    gpus = _gpus_for(resources, settings)
    gpu_ids, machine = [gpu.id for gpu in gpus], Machine.of(gpus, settings.host_memory_mib)
    interrupts: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: interrupts.append(received))
    deadline = time.monotonic() + 60 * (resources.time_limit_minutes or float("inf"))
    request = request.model_copy(
        update={"device": "cuda" if gpu_ids else "cpu", "machines": [machine], "stall_seconds": settings.stall_seconds}
    )
    while isinstance(outcome := _run(request, gpu_ids, interrupts, deadline), Failed) and outcome.smaller:
        request = request.model_copy(update={"spec": request.spec.model_copy(update={"resources": outcome.smaller})})
    if isinstance(outcome, Stopped) and not interrupts and time.monotonic() >= deadline:
        message = f"The run has had its {resources.time_limit_minutes:g} minutes. Run the same command to go on."
        return Failed(failure=Failure(code=ErrorCode.TIME_LIMIT_REACHED, message=message))
    return outcome


def _gpus_for(resources: Resources, settings: Settings) -> list[Gpu]:
    try:
        gpus = find_gpus(settings.device if resources.device == "auto" else resources.device)
    except NoGpuError as error:
        raise click.ClickException(f"{error} To train on the CPU, add --set resources.device=cpu.") from error
    if 0 < len(gpus) < resources.gpus_per_node:
        raise SpecError.at("resources.gpus_per_node", f"this machine has {len(gpus)} GPUs; ask for no more")
    return gpus[: resources.gpus_per_node]


def _run(request: RunRequest, gpu_ids: list[str], interrupts: list[int], deadline: float) -> Outcome:
    """Show the log as it grows."""
    grace = Settings().stop_grace_seconds
    with (
        (request.output / runs.LOG).open("ab+") as log,
        RankGroup(request, os.environ, gpu_ids) as ranks,
        Tracking(None, request.output),
        RunBar() as bar,
    ):
        while ranks.running:
            if interrupts or time.monotonic() >= deadline:
                ranks.stop(0 if len(interrupts) > 1 else grace)
            for update in ranks.poll(0.1):
                if isinstance(update, Advanced):
                    bar.show(describe_progress(update.phase, update.progress), update.progress)
            bar.print_log(log.read())
        outcome = ranks.outcome()
        if isinstance(outcome, Failed) and outcome.smaller:
            bar.print_log(log.read())
        return outcome
