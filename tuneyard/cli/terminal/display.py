"""Jobs, files, keys, projects and workers, as text or as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import click

from tuneyard.core.text import printable

if TYPE_CHECKING:
    from pydantic import BaseModel

    from tuneyard.client import ApiKey, Job, Project, StoredFile, Worker
    from tuneyard.core.runs import Progress, Scores, Summary

Item = TypeVar("Item", bound="BaseModel")

_COLOURS = {"running": "cyan", "paused": "yellow", "succeeded": "green", "failed": "red"}
_WIDEST_NAME = 40


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=lambda model: model.model_dump(mode="json")))


def print_list(items: Iterable[Item], as_table: Callable[[list[Item]], None], as_json: bool, limit: int = 0) -> None:
    found = list(islice(items, limit + 1 if limit else None))
    (print_json if as_json else as_table)(found[: limit or None])
    if 0 < limit < len(found):
        click.echo(f"These are the newest {limit}. --limit 0 shows all.", err=True)


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def describe_progress(activity: str, progress: Progress) -> str:
    """`activity` is a phase, or the status of a job that is not at work."""
    parts = [activity if progress.phase_fraction is None else f"{activity} {progress.phase_fraction:.0%}"]
    if progress.loss is not None:
        parts.append(f"step {steps_done(progress)}  loss {progress.loss:.4f}")
    parts += _named({"reward": progress.reward, "eval reward": progress.eval_reward}) + _evaluated(progress)
    if activity == "training" and progress.tokens_per_second is not None:
        parts.append(f"{progress.tokens_per_second:,.0f} tokens/s")
    return "  ".join(parts)


def _evaluated(figures: Progress | Scores) -> list[str]:
    return _named({"eval loss": _eval_loss(figures), "preference accuracy": figures.eval_preference_accuracy})


def _named(figures: dict[str, float | None]) -> list[str]:
    return [f"{name} {value:.4f}" for name, value in figures.items() if value is not None]


def _eval_loss(figures: Progress | Scores) -> float | None:
    """On preferences, `eval_loss` is a cross-entropy, which has nothing to do with the training loss beside it."""
    return figures.eval_loss if figures.eval_preference_accuracy is None else figures.eval_objective


def describe_warning(code: str, message: str) -> str:
    return printable(f"Warning: {message} [{code}]")


def describe_state(job: Job) -> str:
    text = describe_progress(job.status if job.phase in ("waiting", "done") else job.phase, job.progress)
    return printable(f"{text}  {job.waiting.message}" if job.waiting else text)


def describe_job(job: Job) -> str:
    seconds = job.earlier_running_seconds + job.running_seconds
    facts = {
        "status": describe_state(job),
        "error": job.error and f"{job.error.message} [{job.error.code}]",
        "warnings": "\n".join(f"{each.message} [{each.code}]" for each in job.warnings),
        "model": _model(job),
        "created": when(job.created_at),
        "ran for": seconds and f"{duration(seconds)} ({job.gpu_seconds:,.0f} GPU-seconds)",
        "attempt": job.attempt > 1 and job.attempt,
        "workers": ", ".join(job.workers),
        "checkpoint": job.checkpoint_step and f"step {job.checkpoint_step}",
        "evaluated" if job.spec.get("kind") == "evaluate" else "exported": job.summary and _exported(job),
        "scores": job.summary and describe_scores(job.summary),
    }
    lines = [f"{job.id} {job.name or ''}".strip()]
    for label, value in facts.items():
        for number, line in enumerate(str(value).splitlines() if value else []):
            lines.append(f"  {'' if number else label:10}  {line}")
    return "\n".join(map(printable, lines))


def describe_scores(summary: Summary) -> str:
    """A line for each grader. The ranges are 95% intervals."""
    lines = []
    for name, score in summary.scores.items():
        failed = f", {score.failed:,} not graded" if score.failed else ""
        base = "" if score.base is None else f"; base {score.describe(base=True)}"
        lines.append(f"{name} {score.describe()} on {score.count:,} examples{failed}{base}")
    return "\n".join(lines)


def print_jobs(jobs: list[Job]) -> None:
    def row(job: Job) -> tuple[str | None, ...]:
        figures = steps_done(job.progress), _loss(job.progress.loss), _held_out_loss(job), _first_score(job)
        return job.id, short(job.name), job.status, *figures, job.project, when(job.created_at)

    headings = ["Job", "Name", "Status", "Steps", "Training loss", "Held-out loss", "Score", "Project", "Created"]
    print_table(headings, map(row, jobs))


def print_files(files: list[StoredFile]) -> None:
    from rich.filesize import decimal

    rows = ((each.id, short(each.filename), decimal(each.bytes), each.project, when(each.created_at)) for each in files)
    print_table(["File", "Name", "Size", "Project", "Created"], rows)


def print_keys(keys: list[ApiKey]) -> None:
    def kind(key: ApiKey) -> str:
        return "revoked" if key.revoked else "admin" if key.admin else "project"

    rows = ((key.id, short(key.name), key.project, kind(key), when(key.created_at)) for key in keys)
    print_table(["Key", "Name", "Project", "Access", "Created"], rows)


def print_projects(projects: list[Project]) -> None:
    def row(project: Project) -> tuple[object, ...]:
        most_bytes, most_jobs = project.max_stored_bytes, project.max_queued_jobs
        stored = f"{project.stored_bytes / 2**30:,.1f}" + ("" if most_bytes is None else f"/{most_bytes / 2**30:,.1f}")
        queued = f"{project.queued_jobs:,}" + ("" if most_jobs is None else f"/{most_jobs:,}")
        gpus = project.gpus_in_use, project.gpu_quota, project.max_priority, f"{project.gpu_seconds:,.0f}"
        return project.name, *gpus, stored, queued

    headings = ["Project", "GPUs in use", "GPU quota", "Highest priority", "GPU-seconds", "GiB stored", "Queued"]
    print_table(headings, map(row, projects))


def print_workers(workers: list[Worker]) -> None:
    def row(worker: Worker) -> tuple[str, ...]:
        hardware = ", ".join(dict.fromkeys(gpu.model for gpu in worker.gpus)) or "CPU"
        free = "set aside" if worker.set_aside else f"{worker.free_slots}/{worker.slots}"
        jobs = " ".join(worker.jobs) or ("of another project" if worker.busy else "")
        return worker.name, worker.pool, hardware, free, jobs

    print_table(["Worker", "Pool", "Hardware", "Free", "Jobs"], map(row, workers))
    for worker in workers:
        if worker.set_aside:
            click.echo(printable(f"{worker.name}: {worker.set_aside.message}"))


def print_table(headings: list[str], rows: Iterable[Iterable[object]]) -> None:
    """A row is one line however narrow the terminal is, so that `grep` finds it and its id can be copied."""
    from rich.cells import cell_len

    table = [headings, *([printable("" if value is None else str(value)) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = []
        for heading, text, width in zip(headings, row, widths, strict=True):
            colour = _COLOURS.get(text) if heading == "Status" else None
            cells.append(click.style(text, fg=colour, bold=row is headings) + " " * (width - cell_len(text)))
        click.echo("  ".join(cells).rstrip())


def _model(job: Job) -> str:
    model = job.spec["model"]
    return str(model["name"] if isinstance(model, dict) else model)


def _exported(job: Job) -> str:
    assert job.summary is not None
    step = "" if job.spec.get("kind") == "evaluate" else f"step {job.summary.exported_step}"
    scores = job.summary.exported_eval
    return "  ".join([step, *(_evaluated(scores) if scores else [])]).strip()


def _first_score(job: Job) -> str:
    scores = [(name, score.model) for name, score in job.summary.scores.items()] if job.summary else []
    so_far = job.progress  # Once there is an export, its held-out figures are the export's.
    scores += [("preference accuracy", so_far.eval_preference_accuracy), ("reward", so_far.eval_reward)]
    scores += [("training reward", so_far.reward)]
    return next((f"{score:.3f} {name}" for name, score in scores if score is not None), "")


def steps_done(progress: Progress) -> str:
    return "" if progress.total_steps is None else f"{progress.step}/{progress.total_steps}"


def _loss(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def _held_out_loss(job: Job) -> str:
    """Once there is an export it is the export's, which need not be the last step's."""
    if job.summary is None:
        return _loss(_eval_loss(job.progress))
    if (scores := job.summary.exported_eval) is None or scores.eval_loss is None:
        return ""
    step = job.summary.exported_step
    return _loss(_eval_loss(scores)) + ("" if step == job.summary.steps else f" (step {step})")


def short(name: str | None) -> str | None:
    return f"{name[: _WIDEST_NAME - 3]}..." if name and len(name) > _WIDEST_NAME else name


def when(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"
