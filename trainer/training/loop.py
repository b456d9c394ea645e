"""The training loop. It never asks which method it runs: that is an objective, a step source or a model transform."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import torch

from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode, RunError, diverged
from tuneyard.core.runs import Phase, Scores

from ..batching.loader import Loader, Step
from ..batching.micro_batch import MicroBatch
from ..batching.step_sources import StepSource
from ..checkpoints.state import TrainingState, as_progress
from ..export.merging import as_exported
from ..grading.answering import Answerer
from ..grading.held_out import Examiner, with_grades
from ..metrics.plots import Plotter
from ..metrics.profiling import Profiler
from ..metrics.records import Records, Row
from ..metrics.throughput import ThroughputMeter
from ..objectives.head import CORRECT
from ..objectives.objective import Objective
from ..objectives.scorer import Scorer
from ..objectives.totals import Sums, Totals
from ..preparation.prepared import PreparedRun
from ..runtime.reporting import Reporter
from ..runtime.stopping import StopRequested, StopSignal
from .checkpoint_writer import CheckpointWriter
from .engine import Engine
from .evaluation import evaluate
from .optimizers import learning_rate_at
from .sampling import Sampler

log = logging.getLogger(__name__)


def _is_last_step(run: PreparedRun, state: TrainingState) -> bool:
    early = run.spec.evaluation.early_stopping
    has_stalled = early is not None and state.evaluations_without_gain >= early.patience
    return has_stalled or state.step >= run.plan.total_steps


def _owes_evaluation(run: PreparedRun, state: TrainingState) -> bool:
    return (run.data.eval is not None or bool(run.spec.evaluation.prompts)) and state.evaluated_step < state.step


def is_finished(run: PreparedRun, state: TrainingState) -> bool:
    return _is_last_step(run, state) and not _owes_evaluation(run, state)


def _log_evaluation(scores: Scores) -> None:
    if scores.eval_loss is not None:
        log.info(
            "evaluation at step %d  loss %.4f  perplexity %.3f  token accuracy %.4f",
            *(scores.step, scores.eval_loss, scores.eval_perplexity, scores.eval_accuracy),
        )
    if scores.eval_preference_accuracy is not None:
        log.info("preference loss %.4f  accuracy %.4f", scores.eval_objective, scores.eval_preference_accuracy)


def _share_of_step(batch: MicroBatch, step: Step) -> float:
    """What a router's loss counts by, as it is a mean over one micro-batch, or over one slice of it."""
    of_tokens = int(batch.attention_mask.sum()) / int(batch.whole.attention_mask.sum())
    return 0 if batch.is_dummy else of_tokens * len(batch.whole.targets) / step.targets


class StepResult(NamedTuple):
    sums: Sums
    grad_norm: float
    learning_rate: float


@dataclass
class Loop:
    run: PreparedRun
    objective: Objective
    source: StepSource
    engine: Engine
    loader: Loader
    sampler: Sampler
    answerer: Answerer
    examiner: Examiner | None
    checkpoints: CheckpointWriter
    records: Records
    plotter: Plotter
    throughput: ThroughputMeter
    profiler: Profiler
    reporter: Reporter
    state: TrainingState
    started: float  # The monotonic time at which the run would have begun, had it never stopped.
    stop: StopSignal
    _saved_at: float = field(default_factory=time.monotonic)

    def train(self) -> None:
        with self.stop, self.plotter, self.profiler, self.checkpoints, ThreadPoolExecutor(1) as prefetcher:
            try:
                upcoming = self._upcoming(self.state.step + 1, prefetcher)
                # Before training, or after a stop that cut an evaluation short.
                if self._evaluate_if_due():
                    self._save()
                self.reporter.advance(Phase.TRAINING, step=self.state.step)
                while not _is_last_step(self.run, self.state):
                    self._stop_if_asked()
                    with self.profiler.step(self.state.step + 1):
                        began = time.perf_counter()
                        step = upcoming()
                        upcoming = self._upcoming(step.number + 1, prefetcher)
                        self._record(step, self._optimize(step), time.perf_counter() - began)
                    has_evaluated = self._evaluate_if_due()
                    self._save_if_due()
                    self.plotter.redraw(now=has_evaluated)
                self._finish_saving()
            except (StopRequested, RunError) as error:
                # These two are raised on all ranks, between steps.
                if isinstance(error, RunError) and error.code is not ErrorCode.GRADER_UNREACHABLE:
                    raise
                self._save()
                self._finish_saving()
                log.info("Stopped after step %d.", self.state.step)
                raise

    def _upcoming(self, number: int, prefetcher: ThreadPoolExecutor) -> Callable[[], Step]:
        def load() -> Step:
            return self.loader.step(number, self.source.batch(number), self.objective.weighting)

        def load_with_model() -> Step:
            self.engine.module.eval()
            step = load()
            self.engine.module.train()
            return step

        return prefetcher.submit(load).result if self.source.can_prefetch else load_with_model

    def _optimize(self, step: Step) -> StepResult:
        training, ranks = self.run.spec.training, self.engine.ranks
        # Seeded by the step, dropout after a resume is that of an unbroken run.
        torch.manual_seed(int(np.random.SeedSequence([training.seed, step.number, ranks.index]).generate_state(1)[0]))
        totals = Totals(ranks)
        sequence_loss = self.objective.sequence_loss(step.batch, Scorer(self.engine.forward, self.loader, ranks))
        for batch in step.micro_batches:
            on_device = batch.to(ranks.device)
            output = self.engine.forward(on_device, sequence_loss)
            if self.engine.module.router_coefficient:
                output = output._replace(router_loss=output.router_loss * _share_of_step(batch, step))
            self.engine.backward(output.loss + output.router_loss)
            totals.add(on_device, output)
        learning_rate = learning_rate_at(training, step.number, self.run.plan.total_steps)
        grad_norm = self.engine.step(learning_rate)
        sums = totals.over_ranks()
        for name, value in (("loss", sums.loss), ("gradient", grad_norm)):
            if not math.isfinite(value):
                raise diverged(f"The {name} of step {step.number} is not finite")
        return StepResult(sums, grad_norm, learning_rate)

    def _record(self, step: Step, update: StepResult, seconds: float) -> None:
        sums = update.sums
        means = [total / max(1, step.counted_targets) for total in sums.statistics]
        readings = self.throughput.read(step, sums.computed_tokens, seconds)
        speed, left = readings["tokens_per_second"], readings["seconds_left"]
        self.state.record_step(sums.loss, step.examples, step.tokens, step.targets, seconds)
        row: Row = {
            "kind": "train",
            "step": step.number,
            "epoch": step.number / self.run.plan.steps_per_epoch,
            "loss": sums.loss,
            "grad_norm": update.grad_norm,
            "learning_rate": update.learning_rate,
            "accuracy": means[CORRECT],
            "examples": step.examples,
            "tokens": step.tokens,
            "supervised_tokens": step.targets,
            "computed_tokens": sums.computed_tokens,
            **readings,
            "time": time.time(),
            **self.objective.metrics(means),
            **sums.figures,
        }
        if self.engine.module.router_coefficient:
            row["router_loss"] = sums.router_loss
        self.records.append(runs.METRICS, row)
        self.state.record_reward(row.get("reward"))
        figures = {"loss": sums.loss, "reward": row.get("reward"), "tokens_per_second": speed, "seconds_left": left}
        self.reporter.advance(Phase.TRAINING, step=step.number, **figures)
        judged = f"loss {sums.loss:.4f}" + (f"  reward {row['reward']:.4f}" if "reward" in row else "")
        log.info(
            "step %d/%d  %s  grad norm %.3f  learning rate %.2e  %.0f tokens/s  MFU %.0f%%  %s left",
            *(step.number, self.run.plan.total_steps, judged, update.grad_norm, update.learning_rate, speed),
            *(100 * readings["mfu"], timedelta(seconds=round(left))),
        )

    def _is_due(self, every_steps: int | None) -> bool:
        interval = every_steps or self.run.plan.steps_per_epoch
        return self.state.step % interval == 0 or _is_last_step(self.run, self.state)

    def _stop_if_asked(self) -> None:
        # Signals, like clocks, differ between ranks, so the ranks vote.
        if self.engine.ranks.any(self.stop.received):
            raise StopRequested

    def _evaluate_if_due(self) -> bool:
        is_due = _owes_evaluation(self.run, self.state) and self._is_due(self.run.spec.evaluation.every_steps)
        if is_due:
            self._evaluate()
        return is_due

    def _evaluate(self) -> None:
        def between(fraction: float) -> None:
            self._stop_if_asked()
            self.reporter.advance(Phase.EVALUATING, phase_fraction=fraction)

        step, scores = self.state.step, None
        self.reporter.advance(Phase.EVALUATING)
        self.engine.module.eval()
        with as_exported(self.engine.module.model):
            if (held_out := self.run.data.eval) is not None:
                forward, ranks, spec = self.engine.forward, self.engine.ranks, self.run.spec
                scores = Scores(step=step)
                if self.run.data.has_answers:
                    scores = evaluate(forward, self.objective, ranks, self.loader, held_out, spec, step, between)
                if self.examiner is not None and self._needs_grades(scores):
                    scores = with_grades(scores, self.examiner.grade(self.answerer, step, self._while_grading))
            samples = list(self.sampler.samples(step, self._stop_if_asked))
        self.engine.module.train()

        # Recorded together, once nothing can interrupt: a resume repeats an evaluation whole or not at all.
        for sample in samples:
            self.records.append(runs.SAMPLES, sample)
        if scores is not None:
            self.state.record_evaluation(scores, self.run.spec)
            row = {"kind": "eval", **scores.model_dump(exclude_none=True), "time": time.time()}
            self.records.append(runs.METRICS, row)
            self.reporter.advance(Phase.EVALUATING, **as_progress(scores, self.run.spec))
            _log_evaluation(scores)
        self.state.evaluated_step = step

    def _needs_grades(self, scores: Scores) -> bool:
        """Answering costs more than a loss does. So only the base, and a step that may be exported, are graded."""
        if self.run.spec.is_judged_by_grader or scores.step == 0:
            return True
        after = self.state.model_copy()
        after.record_evaluation(scores, self.run.spec)
        is_best = self.run.spec.checkpoint.export == "best" and after.best_eval is scores
        return is_best or _is_last_step(self.run, after)

    def _while_grading(self, fraction: float) -> None:
        """Not collective."""
        self.stop.raise_if_received()
        self.reporter.advance(Phase.EVALUATING, phase_fraction=fraction)

    def _save_if_due(self) -> None:
        self.checkpoints.check()
        options, best = self.run.spec.checkpoint, self.state.best_eval
        is_best = options.export == "best" and best is not None and best.step == self.state.step
        is_overdue = time.monotonic() - self._saved_at >= 60 * (options.every_minutes or math.inf)
        if is_best or self._is_due(options.every_steps) or self.engine.ranks.any(is_overdue):
            self._save()

    def _save(self) -> None:
        if self.state.step == 0:
            return
        self.state.run_seconds = time.monotonic() - self.started
        self.checkpoints.save(self.state)
        self._saved_at = time.monotonic()

    def _finish_saving(self) -> None:
        self.checkpoints.wait()
        self.engine.ranks.wait()  # The main rank may be serving what the others have yet to read.
