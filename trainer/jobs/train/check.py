"""`tuneyard check`: what a spec would train on, and for how long."""

import json
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from tuneyard.core.files import replacing
from tuneyard.core.runs import RunRequest
from tuneyard.core.spec import Spec
from tuneyard.core.text import printable

from ...data.describe import print_data
from ...data.report.preferences import answer_name
from ...planning.forecast import find_card, forecast, precision_on
from ...preparation.prepared import PreparedRun
from ...preparation.resolving import resolve_run
from ...preparation.run_length import describe_choice
from .prepare import fit_check_of


def check_run(
    request: RunRequest, gpu: str | None = None, host_gib: float | None = None, examples: Path | None = None
) -> None:
    asked = request.spec_as(Spec)
    card = None if gpu is None else find_card(gpu)
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Preparing the data", total=None)
        run = resolve_run(
            request,
            precision=asked.training.precision if card is None else precision_on(card, asked),
            on_progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
        if examples is not None:
            bar.update(task, description="Writing the examples")
            _write_examples(run, examples, lambda done, total: bar.update(task, completed=done, total=total))
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    print_data(console, run.data)
    if run.spec.data.from_teacher is not None:
        console.print("\nThese are prompts. The teacher's continuation will take the place of each one's last token.")
    elif not run.data.has_answers:
        console.print("\nThese are prompts. The model's own answers will take the place of each one's last token.")
    for note in (*run.notes, *([run.exam.describe()] if run.exam else [])):
        console.print(f"\n{note}")
    plan, training, unit = run.plan, run.spec.training, " pairs" * (run.spec.loss.feedback == "pairs")
    console.print(
        f"\nPlanned steps: {plan.total_steps:,} ({plan.steps_per_epoch:,} per epoch, in batches of "
        f"{plan.batch_size}{unit}), with a peak learning rate of {training.learning_rate:g}."
    )
    for line in describe_choice(asked.training, training):
        console.print(line)
    for warning in run.warnings:
        console.print(printable(f"Warning: {warning.message} [{warning.code}]"), style="yellow")
    if examples is not None:
        console.print(f"\nWrote {len(run.data.train):,} examples to {printable(str(examples))}")
    if card is not None or host_gib is not None:
        console.print("", *forecast(fit_check_of(run), card, host_gib), sep="\n")


def _write_examples(run: PreparedRun, path: Path, on_progress: Callable[[int, int], None]) -> None:
    data = run.data
    origins = zip(data.train.column("file"), data.train.column("line"), strict=True)
    with replacing(path) as output:
        for index, (file, line) in enumerate(origins):
            [(ids, labels)], source = data.train.take([index]), data.report.files[file].source
            row = {"input_ids": ids.tolist(), "labels": labels.tolist(), "source": source, "line": int(line)}
            if answer := answer_name(run.spec.loss.feedback, data.train, index):
                row["answer"] = answer
            output.write(f"{json.dumps(row)}\n".encode())
            on_progress(index + 1, len(data.train))
