"""Jobs in a terminal."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from tuneyard.core.jobs import Job, Status
from tuneyard.core.runs import Phase
from tuneyard.core.text import printable
from tuneyard.core.workers import Worker


def _steps(job: Job) -> str:
    return "" if job.progress.total_steps is None else f"{job.progress.step}/{job.progress.total_steps}"


def _activity(job: Job) -> str:
    progress = job.progress
    parts = [job.status.value if job.phase is Phase.DONE or job.status is Status.PAUSED else job.phase.value]
    if progress.phase_fraction is not None:
        parts.append(f"{progress.phase_fraction:.0%}")
    if progress.loss is not None:
        parts.append(f"step {_steps(job)}  loss {progress.loss:.4f}")
    if progress.eval_loss is not None:
        parts.append(f"eval loss {progress.eval_loss:.4f}")
    if job.phase is Phase.TRAINING and progress.tokens_per_second is not None:
        parts.append(f"{progress.tokens_per_second:.0f} tokens/s")
    if job.waiting is not None:
        parts.append(job.waiting.message)
    return "  ".join(parts)


def describe_job(job: Job) -> str:
    lines = [f"{job.id} {job.name or ''}".strip(), f"  model: {job.spec.model_options.name}", f"  {_activity(job)}"]
    if job.attempt > 1:
        lines.append(f"  attempt {job.attempt}")
    if job.error is not None:
        lines += [f"  {line}" for line in f"{job.error.code}: {job.error.message}".splitlines()]
    return "\n".join(map(printable, lines))


def print_jobs(jobs: Iterable[Job]) -> None:
    table = Table(Column("Job", no_wrap=True, min_width=20), "Name", "Status", "Steps", "Created", box=None)
    for job in jobs:
        created = f"{job.created_at.astimezone():%Y-%m-%d %H:%M}"
        table.add_row(job.id, printable(job.name or ""), job.status, _steps(job), created)
    Console(markup=False, emoji=False).print(table)


def print_workers(workers: list[Worker]) -> None:
    table = Table(Column("Worker", no_wrap=True), "Pool", "Hardware", "Free", "Jobs", box=None)
    for worker in workers:
        hardware = ", ".join(dict.fromkeys(gpu.model for gpu in worker.gpus)) or "CPU"
        free = "set aside" if worker.set_aside else f"{worker.free_slots}/{worker.slots}"
        table.add_row(*map(printable, (worker.name, worker.pool, hardware, free, " ".join(worker.jobs))))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    for worker in workers:
        if worker.set_aside:
            console.print(printable(f"{worker.name}: {worker.set_aside.message}"))


def show_progress(states: Iterable[Job]) -> Job:
    """A bar in a terminal, and a line per change elsewhere. Returns the last state."""
    console = Console(stderr=True, highlight=False)
    columns = (BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, shown = bar.add_task("", total=None), None
        for job in states:
            bar.update(task, description=_activity(job), completed=job.progress.step, total=job.progress.total_steps)
            state = (job.status, job.phase, job.progress.step, job.waiting)
            if not console.is_terminal and job.phase is not Phase.DONE and state != shown:
                console.print(_activity(job))
                shown = state
    return job
