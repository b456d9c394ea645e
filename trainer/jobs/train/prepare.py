"""The stage before the GPUs: resolve the run, check it against its folder and the machines, and fetch the weights."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.files import remove_folder, write_atomically
from tuneyard.core.jobs.migrations import holds_first_release_work
from tuneyard.core.launch.metering import Activity
from tuneyard.core.runs import Phase, RunRequest
from tuneyard.core.spec import Spec

from ...data.report.counts import DataReport
from ...modeling.source import download_weights
from ...objectives import build_objective
from ...planning.fitting import FitCheck
from ...preparation.prepared import PreparedRun, make_recipe
from ...preparation.resolved import ResolvedSpec, write_resolved
from ...preparation.resolving import resolve_run
from ...preparation.resuming import examples_changed, forget_old_examples, kept_encodings, why_other_data
from ...preparation.run_length import describe_choice
from ...runtime.limits import limiter
from ...runtime.reporting import Reporter

log = logging.getLogger(__name__)


def prepare_run(request: RunRequest, reporter: Reporter, *, precision: str | None, writes: bool) -> PreparedRun:
    """`precision` is what `auto` means on this hardware, or None where the run will train elsewhere.

    Of several ranks one `writes`, before the others start.
    """
    reporter.advance(Phase.PREPARING)
    output = request.output
    earlier = abandoned = ResolvedSpec.read(output)
    if writes and request.may_start_over and not (runs.has_results(output) or holds_first_release_work(output)):
        earlier = None
    if not writes:
        request = request.model_copy(update={"cache": request.cache.model_copy(update={"refresh": False})})

    def write_report(report: DataReport) -> None:
        # A refused resume must leave the earlier run's report as it was.
        if writes and earlier is None:
            _write_report(report, output)

    def show_progress(done: int, total: int | None) -> None:
        reporter.advance(Phase.PREPARING, phase_fraction=done / total if total else None)

    choices = (request.spec_as(Spec).training.precision, earlier and earlier.spec.training.precision, precision)
    chosen = next((choice for choice in choices if choice not in (None, "auto")), "auto")
    run = resolve_run(
        request,
        precision=str(chosen),
        earlier=earlier,
        encodings=kept_encodings(abandoned, output, resumes=earlier is not None),
        on_progress=show_progress,
        on_report=write_report,
    )
    if earlier is not None:
        run = _go_on(run, earlier, request, writes=writes)
    elif writes:
        _begin(run, abandoned, request)
    if writes:
        reporter.pass_on(run.warnings)
    if request.machines:
        # peft would make an adapter's weights in memory, and a large model's are gigabytes.
        with limiter.doing(Activity.PLANNING), torch.device("meta"):
            too_small = fit_check_of(run).too_small(request.machines) if writes else []
        run = replace(run, host_memory_mib=min(each.host_memory_mib for each in request.machines), too_small=too_small)
    batch_size, epochs = int(run.spec.training.batch_size), float(run.spec.training.epochs)
    reporter.advance(Phase.PREPARING, total_steps=run.plan.total_steps, batch_size=batch_size, epochs=epochs)
    for source in filter(None, (run.resolved.model, run.resolved.teacher)):
        download_weights(source)
    return run


def fit_check_of(run: PreparedRun) -> FitCheck:
    extra_models = build_objective(run.spec.loss).extra_models
    return FitCheck(run, make_recipe(run), [recipe_of(run) for recipe_of in extra_models.values()])


def _begin(run: PreparedRun, abandoned: ResolvedSpec | None, request: RunRequest) -> None:
    output, resolved = request.output, run.resolved
    if abandoned is None or resolved.differences(abandoned) or resolved.data_hash != abandoned.data_hash:
        remove_folder(output / runs.PRECOMPUTED)
        forget_old_examples(output)
    write_resolved(resolved, output)
    graded = [run.exam.describe()] if run.exam else []
    for note in (*run.notes, *describe_choice(request.spec_as(Spec).training, run.spec.training), *graded):
        log.info("%s", note)


def _go_on(run: PreparedRun, earlier: ResolvedSpec, request: RunRequest, *, writes: bool) -> PreparedRun:
    """The rank that `writes` judges the data. The others' examples are held to its own afterwards."""
    changes, has_other_examples = run.resolved.differences(earlier), run.resolved.data_hash != earlier.data_hash
    if has_other_examples and writes:
        changes += filter(None, [why_other_data(run.resolved, earlier, run.data.report, request)])
    if changes:
        remedy = "use a new output folder" if request.may_start_over else "submit a new job"
        message = f"This run cannot go on from what it started with: {'; '.join(changes)}. Undo that, or {remedy}."
        raise RunError(ErrorCode.RESUME_MISMATCH, message)
    past = {"first_format": earlier.first_format, "examples_changed": earlier.examples_changed or has_other_examples}
    resolved = run.resolved.model_copy(update=past)
    if writes:
        if has_other_examples:
            forget_old_examples(request.output)
        is_outdated = has_other_examples or resolved.content_hash != earlier.content_hash
        if is_outdated:
            _write_report(run.data.report, request.output)
        # Last, so that the above is done again after a crash, and before any work is done in the chosen precision.
        if is_outdated or earlier.spec.training.precision == "auto":
            write_resolved(resolved, request.output)
    warnings = run.warnings + ([examples_changed(run.spec)] if resolved.examples_changed else [])
    return replace(run, resolved=resolved, warnings=warnings)


def _write_report(report: DataReport, output: Path) -> None:
    write_atomically(output / runs.DATA_REPORT, report.model_dump_json(indent=2))
    for line in report.summary_lines():
        log.info("%s", line)
