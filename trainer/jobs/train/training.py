"""The stage that holds the GPUs, on each rank: prepare, resume, train, and hand over to the export."""

import logging
import time
from pathlib import Path

import torch

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.files import remove_partials
from tuneyard.core.runs import Phase, RunRequest, WarningCode

from ...checkpoints.format import Checkpoint
from ...checkpoints.state import TrainingState, as_progress
from ...checkpoints.store import newest_sound_checkpoint
from ...export.handover import Handover
from ...export.writing import export_starting_checkpoints
from ...metrics.plots import Plotter, draw_plots
from ...metrics.profiling import Profiler
from ...metrics.records import Records
from ...preparation.prepared import PreparedRun, make_recipe
from ...runtime.gpus import has_bf16, why_slow
from ...runtime.ranks import Ranks
from ...runtime.reporting import Reporter
from ...runtime.transport import why_sockets
from ...training.checkpoint_writer import CheckpointWriter
from ...training.loop import Loop, is_finished
from .assembly import assemble
from .assessment import assess
from .precomputation import Precomputation
from .prepare import prepare_run

log = logging.getLogger(__name__)


def train(request: RunRequest, scratch: Path, reporter: Reporter) -> None:
    started = time.monotonic()
    output = request.output
    export_starting_checkpoints(request)
    ranks = Ranks.join(request.device, scratch)
    _report_hardware(request, ranks, reporter)
    with ranks.main_first():
        run = prepare_run(
            request, reporter, precision="bf16" if has_bf16(ranks.device) else "fp32", writes=ranks.is_main
        )

    if ranks.from_main(lambda: run.resolved.data_hash) != run.resolved.data_hash:
        message = "The nodes make different examples of the data. Give them the same files and release, and resume."
        raise RunError(ErrorCode.RESUME_MISMATCH, message)

    reporter.advance(Phase.LOADING)
    recipe = make_recipe(run)
    checkpoint = ranks.from_main(lambda: _resume_point(output, reporter))
    state = checkpoint.manifest.state if checkpoint else TrainingState()
    if checkpoint is not None:  # Each node may have its own copy.
        checkpoint = Checkpoint(runs.checkpoint_folder(output, state.step), checkpoint.manifest)
        recipe = recipe.going_on_from(checkpoint.manifest.recipe)
        if checkpoint.manifest.resolved.data_hash != run.resolved.data_hash:
            state.forget_evaluations()
    started -= state.run_seconds
    records = Records(output, writes=ranks.is_main)
    records.rewind(state)
    held_out = as_progress(state.last_eval, run.spec)
    reporter.advance(Phase.LOADING, step=state.step, loss=state.last_loss, reward=state.last_reward, **held_out)

    precomputation = Precomputation(recipe, output, request.cache.folder, ranks, reporter, records)
    if checkpoint is not None:
        precomputation.take_calibration_from(checkpoint)
    run = precomputation.complete(run)
    precomputation = precomputation.with_decisions()
    recipe = precomputation.recipe
    if not is_finished(run, state):
        _train(run, precomputation, checkpoint, state, started, request.writers)
    elif ranks.is_main:
        draw_plots(output)  # The attempt that took the last step may have died before it drew them.

    torch.distributed.destroy_process_group()  # One rank goes on alone.
    if ranks.is_main:
        assessment = assess(run, precomputation, state) if recipe.compression else None
        state.run_seconds = time.monotonic() - started
        Handover(
            recipe=recipe, resolved=run.resolved, state=state, planned_steps=run.plan.total_steps, assessment=assessment
        ).write(output, run.tokenizer)


def _report_hardware(request: RunRequest, ranks: Ranks, reporter: Reporter) -> None:
    """Collective."""
    transport = ranks.transport() if ranks.count > 1 else None
    if not ranks.is_main:
        return
    if handicap := why_slow(ranks.device):
        reporter.warn(WarningCode.KERNEL_FALLBACK, handicap)
    if transport is not None:
        log.info("NCCL connects the ranks by %s.", transport)
        if request.spec.resources.nodes > 1 and transport.links_by_sockets:
            message = f"The nodes exchange gradients over TCP, which can be slower than one node alone. {why_sockets()}"
            reporter.warn(WarningCode.SLOW_NETWORK, message)


def _resume_point(output: Path, reporter: Reporter) -> Checkpoint | None:
    for folder in (
        output,
        output / runs.CHECKPOINTS,
        output / runs.PLOTS,
        output / runs.PROFILE,
        *output.glob(f"{runs.PRECOMPUTED}/**/"),
    ):
        remove_partials(folder)
    checkpoint = newest_sound_checkpoint(output, reporter)
    if checkpoint is not None:
        log.info("Resuming after step %d.", checkpoint.manifest.state.step)
    return checkpoint


def _train(
    run: PreparedRun,
    precomputation: Precomputation,
    checkpoint: Checkpoint | None,
    state: TrainingState,
    started: float,
    writers: int,
) -> None:
    """Take `state` to the run's last step."""
    output, ranks, reporter = precomputation.output, precomputation.ranks, precomputation.reporter
    reporter.advance(Phase.LOADING)
    parts, recipe, records = assemble(run, checkpoint, precomputation), precomputation.recipe, precomputation.records
    Loop(
        run=run,
        objective=parts.objective,
        source=parts.objective.step_source(run, parts.loader),
        engine=parts.engine,
        loader=parts.loader,
        sampler=parts.sampler,
        answerer=parts.answerer,
        examiner=precomputation.examiner(run),
        checkpoints=CheckpointWriter(run, recipe, parts.config, parts.engine, output, records, reporter, writers),
        records=records,
        plotter=Plotter(output, draws=ranks.is_main),
        throughput=parts.throughput,
        profiler=Profiler(run.spec.profile, run.plan.total_steps, output, ranks),
        reporter=reporter,
        state=state,
        started=started,
        stop=precomputation.stop,
    ).train()
    parts.engine.close()
