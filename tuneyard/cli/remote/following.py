"""Staying with a job or a sweep until it ends."""

import time

import click

from tuneyard.client import Client, Job, Sweep, UnavailableError
from tuneyard.core.inputs.changeable import changeable_inputs
from tuneyard.core.spec.parsing import parse_spec
from tuneyard.core.text import printable

from ..terminal.display import describe_state, describe_warning
from ..terminal.progress import RunBar
from ..terminal.sweeps import describe_counts

# Where there is no terminal, a long run must not write a line for each step.
_SECONDS_BETWEEN_LINES = 10


def follow_job(client: Client, job_id: str) -> Job:
    last_state, last_line, due_at, warned = None, "", 0.0, 0
    try:
        with RunBar() as bar:
            for job in client.watch(job_id):
                for warning in job.warnings[warned:]:
                    bar.print_log(f"{describe_warning(warning.code, warning.message)}\n".encode())
                warned = len(job.warnings)
                line, state = describe_state(job), (job.status, job.phase, job.waiting)
                bar.show(line, job.progress)
                is_news = state != last_state or (line != last_line and time.monotonic() > due_at)
                if is_news and not (bar.is_shown or job.status.has_ended):
                    click.echo(line, err=True)
                    last_state, last_line, due_at = state, line, time.monotonic() + _SECONDS_BETWEEN_LINES
    except (KeyboardInterrupt, UnavailableError):
        click.echo(f"\nThe job is not stopped. To follow it again: tuneyard status {job_id} --follow", err=True)
        raise
    return job


def await_input_check(client: Client, job: Job) -> Job:
    """A rerun once it is prepared, if only a worker can tell whether its inputs are the same."""
    if not (names := changeable_inputs(parse_spec(job.spec)).values()):
        return job
    click.echo(printable(f"Waiting for a worker to check {', '.join(names)}. Ctrl-C leaves the job queued."), err=True)
    next((event for event in client.events(job.id) if event.type == "prepared"), None)
    return client.job(job.id)


def follow_sweep(client: Client, sweep_id: str) -> Sweep:
    last_line = ""
    try:
        for sweep in client.watch_sweep(sweep_id):
            if (line := describe_counts(sweep)) != last_line and not sweep.status.has_ended:
                click.echo(last_line := line, err=True)
    except (KeyboardInterrupt, UnavailableError):
        click.echo(f"\nThe sweep is not stopped. To follow it again: tuneyard sweeps show {sweep_id} -f", err=True)
        raise
    return sweep
