"""A run's last stage, in one process on the CPU: the export, the compression report and the summary."""

import logging
import time
from functools import partial
from pathlib import Path

import torch

from tuneyard.core import runs
from tuneyard.core.files import remove_partials, write_atomically
from tuneyard.core.runs import GraderScore, JobWarning, Phase, RunRequest, Summary, WarningCode
from tuneyard.core.spec import ModelOptions

from ...building.model import DTYPES, Recipe
from ...checkpoints.state import as_progress, shortfall
from ...compression.calibration import calibration_store
from ...compression.report import Speed, Speeds
from ...export.handover import Handover, scores_at
from ...export.model_card import ModelCard
from ...export.speed import measure_speed
from ...export.writing import export_model, load_model, release_memory, weights_folder
from ...grading.held_out import ORIGINAL, read_graded
from ...grading.results import write_results
from ...metrics.plots import draw_plots
from ...preparation.tracing import public_name
from ...runtime.failures import first_line
from ...runtime.reporting import Reporter

log = logging.getLogger(__name__)


def finish_run(request: RunRequest, reporter: Reporter) -> Summary:
    began, output = time.monotonic(), request.output
    handover = Handover.read(output)
    state, assessment = handover.state, handover.assessment
    scores = scores_at(state, handover.step)  # A finished job goes on showing this figure.
    figures = {"loss": state.last_loss, "reward": state.last_reward} | as_progress(scores, handover.resolved.spec)
    reporter.advance(Phase.EXPORTING, step=state.step, total_steps=handover.planned_steps, **figures)
    _report_on_training(handover, reporter)
    remove_partials(output)
    if not (output / runs.PLOTS).exists():  # A new attempt's folder starts without them.
        draw_plots(output)

    base_grades = read_graded(output, ORIGINAL if handover.recipe.compression else 0)
    graded = write_results(read_graded(output, handover.step), base_grades, output, reporter)
    if scores is not None and scores.graded and not graded:
        message = f"The graded answers of step {handover.step} were lost. A job of the kind evaluate gives them again."
        reporter.warn(WarningCode.GRADING, message)

    recipe, checkpoint = _on_this_machine(handover.recipe, request), handover.checkpoint(output)
    load = partial(load_model, recipe, checkpoint, calibration_store(output), request.cache.folder)
    base = weights_folder(recipe.source, recipe.options, request.cache.folder)
    resolved = handover.resolved
    if resolved.trace is not None:  # The job may have been renamed while it trained.
        resolved.trace.name = public_name(request)
    card = ModelCard(resolved, state, handover.step, assessment, graded)
    size = export_model(recipe, base, load, checkpoint, handover.tokenizer(output), card, output)
    if assessment is not None:
        report = assessment.report(size)
        report.speed = _speeds(recipe, base, output, report.notes)
        write_atomically(output / runs.COMPRESSION_REPORT, report.model_dump_json(indent=2))
        timed = [report.speed.sentence()] if report.speed else []
        log.info("What compression cost:\n%s", "\n".join([*report.table(), *timed, *report.notes]))
        if loss := report.grave_loss():
            reporter.warn(WarningCode.COMPRESSION_LOSS, loss)
    summary = _summarise(handover, time.monotonic() - began, graded, reporter.warnings)
    write_atomically(output / runs.SUMMARY, summary.model_dump_json(indent=2))
    log.info("Exported step %d to %s/, which passed its reload check.", handover.step, runs.MODEL)
    log.info(
        "Done: %d steps, %d examples and %d tokens in %.0f s.",
        *(summary.steps, summary.examples, summary.tokens, summary.run_seconds),
    )
    return summary


def _speeds(recipe: Recipe, base: Path, output: Path, notes: list[str]) -> Speeds | None:
    """The export is complete and checked by now, and is not given up for want of a timing."""

    def timed(folder: Path, options: ModelOptions) -> Speed:
        release_memory()
        return measure_speed(folder, options, DTYPES[recipe.precision])

    as_exported = ModelOptions(name=runs.MODEL, trust_remote_code=recipe.options.trust_remote_code)
    try:
        original, export = timed(base, recipe.options), timed(output / runs.MODEL, as_exported)
    except Exception as error:
        notes.append(f"The models' speed could not be measured ({first_line(error)}).")
        return None
    return Speeds(threads=torch.get_num_threads(), original=original, export=export)


def _on_this_machine(recipe: Recipe, request: RunRequest) -> Recipe:
    """The base model may lie elsewhere than it did for training. Loading holds it to the same content."""
    folder = request.locations.get(recipe.options.name, recipe.source.folder)
    return recipe.model_copy(update={"source": recipe.source.model_copy(update={"folder": folder})})


def _report_on_training(handover: Handover, reporter: Reporter) -> None:
    state, scores = handover.state, scores_at(handover.state, handover.step)
    if state.step < handover.planned_steps:
        log.info("Stopped early: %d evaluations in a row brought no gain.", state.evaluations_without_gain)
    if scores is None or state.initial_eval is None or handover.resolved.spec.is_judged_by_grader:
        return
    spec = handover.resolved.spec
    before, after = getattr(state.initial_eval, spec.metric), getattr(scores, spec.metric)
    if shortfall(scores, spec) > shortfall(state.initial_eval, spec):
        message = (
            f"The exported model's {spec.metric} is {after:.4g}, which is {'higher' if after > before else 'lower'} "
            f"than before training ({before:.4g}). "
            "Lower training.learning_rate or training.epochs, or give more data."
        )
        reporter.warn(WarningCode.HELD_OUT_LOSS_ROSE, message)


def _summarise(
    handover: Handover, export_seconds: float, graded: dict[str, GraderScore], warnings: list[JobWarning]
) -> Summary:
    state = handover.state
    return Summary(
        steps=state.step,
        planned_steps=handover.planned_steps,
        stopped_early=state.step < handover.planned_steps,
        exported_step=handover.step,
        first_loss=state.first_loss,
        final_loss=state.last_loss,
        initial_eval=state.initial_eval,
        final_eval=state.last_eval,
        exported_eval=scores_at(state, handover.step),
        scores=graded,
        examples=state.examples,
        tokens=state.tokens,
        supervised_tokens=state.supervised_tokens,
        train_seconds=state.train_seconds,
        run_seconds=state.run_seconds + export_seconds,
        warnings=warnings,
    )
