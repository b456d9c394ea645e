"""The training loop. It never asks which method it runs: a method is a loss, a weighting or a model transform."""

import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from tuneyard.core import runs
from tuneyard.core.runs import Phase
from tuneyard.trainer.batching.loader import Loader, example_weights
from tuneyard.trainer.batching.micro_batch import MicroBatch
from tuneyard.trainer.checkpoints.store import CheckpointWriter, diverged
from tuneyard.trainer.engine import Engine
from tuneyard.trainer.evaluation import evaluate
from tuneyard.trainer.losses.head import CORRECT, CROSS_ENTROPY, ENTROPY
from tuneyard.trainer.optimizers import learning_rate
from tuneyard.trainer.plots import draw_plots
from tuneyard.trainer.preparation import PreparedRun
from tuneyard.trainer.records import Records, Row
from tuneyard.trainer.reporting import Reporter
from tuneyard.trainer.sampling import Sampler
from tuneyard.trainer.state import TrainingState
from tuneyard.trainer.stopping import StopRequested, StopSignal
from tuneyard.trainer.totals import Totals

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PLOTS = 120


def is_last_step(run: PreparedRun, state: TrainingState) -> bool:
    early = run.spec.evaluation.early_stopping
    return state.step >= run.plan.total_steps or (
        early is not None and state.evaluations_without_gain >= early.patience
    )


def owes_evaluation(run: PreparedRun, state: TrainingState) -> bool:
    return (run.data.eval is not None or bool(run.spec.evaluation.prompts)) and state.evaluated_step < state.step


def is_finished(run: PreparedRun, state: TrainingState) -> bool:
    return is_last_step(run, state) and not owes_evaluation(run, state)


@dataclass
class Loop:
    run: PreparedRun
    output: Path
    engine: Engine
    loader: Loader
    sampler: Sampler
    checkpoints: CheckpointWriter
    records: Records
    reporter: Reporter
    state: TrainingState
    started: float  # The monotonic time at which the run would have begun, had it never stopped.
    _stop: StopSignal = field(default_factory=StopSignal)
    _saved_at: float = field(default_factory=time.monotonic)
    _plotted_at: float = field(default_factory=time.monotonic)
    _plotting: Future[None] | None = None
    _prefetcher: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _plotter: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def train(self) -> None:
        with self._stop, self._prefetcher, self._plotter:
            try:
                upcoming = self._prefetcher.submit(self._micro_batches, self.state.step + 1)
                self._after_step(is_saved=True)
                self.reporter.advance(Phase.TRAINING, step=self.state.step)
                while not is_last_step(self.run, self.state):
                    began = time.perf_counter()
                    batches = upcoming.result()
                    upcoming = self._prefetcher.submit(self._micro_batches, self.state.step + 2)
                    self._step(batches, began)
                    self._after_step(is_saved=False)
            except StopRequested:
                self._save()
                log.info("Stopped after step %d.", self.state.step)
                raise

    def _micro_batches(self, step: int) -> list[MicroBatch]:
        examples, indices = self.run.data.train, self.run.plan.examples(step)
        weights = example_weights(examples.target_counts[indices], self.run.spec.loss.weighting)
        return list(self.loader.micro_batches(examples, indices, weights))

    def _step(self, batches: list[MicroBatch], began: float) -> None:
        step, training, ranks = self.state.step + 1, self.run.spec.training, self.engine.ranks
        indices = self.run.plan.examples(step)
        tokens = int(self.run.data.train.lengths[indices].sum())
        targets = int(self.run.data.train.target_counts[indices].sum())
        # Seeded by the step, dropout after a resume is that of an unbroken run.
        torch.manual_seed(int(np.random.SeedSequence([training.seed, step, ranks.index]).generate_state(1)[0]))

        totals = Totals(ranks)
        for batch in batches:
            on_device = batch.to(ranks.device)
            output = self.engine.forward(on_device)
            output = output._replace(
                router_loss=output.router_loss * (int(batch.example_shares.count_nonzero()) / targets)
            )
            self.engine.backward(output.loss + output.router_loss)
            totals.add(on_device, output)
        rate = learning_rate(training, step, self.run.plan.total_steps)
        grad_norm = self.engine.step(rate)
        sums = totals.over_ranks()
        if not math.isfinite(sums.loss + grad_norm):
            raise diverged(f"The {'gradient' if math.isfinite(sums.loss) else 'loss'} of step {step} is not finite")

        seconds = time.perf_counter() - began
        self.state.record_step(sums.loss, len(indices), tokens, targets, seconds)
        row: Row = {"kind": "train", "step": step, "epoch": step / self.run.plan.steps_per_epoch, "loss": sums.loss}
        row |= {"grad_norm": grad_norm, "learning_rate": rate, "accuracy": sums.statistics[CORRECT] / targets}
        if self.engine.module.loss.needs_diagnostics:
            row["cross_entropy"] = sums.statistics[CROSS_ENTROPY] / targets
            row["entropy"] = sums.statistics[ENTROPY] / targets
        if self.engine.module.router_coefficient:
            row["router_loss"] = sums.router_loss
        row |= {"examples": len(indices), "tokens": tokens, "supervised_tokens": targets}
        row |= {"tokens_per_second": tokens / seconds, "time": time.time()}
        if ranks.device.type == "cuda":
            row["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
        self.records.append(runs.METRICS, row)
        self.reporter.advance(Phase.TRAINING, step=step, loss=sums.loss, tokens_per_second=tokens / seconds)
        log.info(
            "step %d/%d  loss %.4f  grad norm %.3f  rate %.2e  %.0f tokens/s",
            *(step, self.run.plan.total_steps, sums.loss, grad_norm, rate, tokens / seconds),
        )

    def _after_step(self, *, is_saved: bool) -> None:
        """Evaluate, save and stop as due. This also runs before the first step, and before the first after a resume."""
        spec, state = self.run.spec, self.state
        evaluates = owes_evaluation(self.run, state) and self._is_due(spec.evaluation.every_steps)
        if evaluates:
            self._evaluate()
        is_best = (
            spec.checkpoint.export == "best" and state.best_eval is not None and state.best_eval.step == state.step
        )
        # Clocks and signals differ between ranks, so the ranks vote.
        is_overdue = time.monotonic() - self._saved_at >= 60 * (spec.checkpoint.every_minutes or math.inf)
        stops, is_overdue = self.engine.ranks.any_of(self._stop.received, is_overdue)
        if stops and not is_last_step(self.run, state):
            raise StopRequested
        if evaluates if is_saved else (is_best or is_overdue or self._is_due(spec.checkpoint.every_steps)):
            self._save()
        if evaluates or time.monotonic() - self._plotted_at >= _SECONDS_BETWEEN_PLOTS:
            self._plot_in_background()

    def _is_due(self, every_steps: int | None) -> bool:
        return self.state.step % (every_steps or self.run.plan.steps_per_epoch) == 0 or is_last_step(
            self.run, self.state
        )

    def _evaluate(self) -> None:
        def between(fraction: float | None = None) -> None:
            if self.engine.ranks.any(self._stop.received):
                raise StopRequested
            if fraction is not None:
                self.reporter.advance(Phase.EVALUATING, phase_fraction=fraction)

        step, held_out = self.state.step, self.run.data.eval
        self.reporter.advance(Phase.EVALUATING)
        self.engine.module.eval()
        scores = (
            None if held_out is None else evaluate(self.engine, self.loader, held_out, self.run.spec, step, between)
        )
        samples = list(self.sampler.samples(step, between))
        self.engine.module.train()

        # Recorded together, once nothing can interrupt: a resume repeats an evaluation whole or not at all.
        for sample in samples:
            self.records.append(runs.SAMPLES, sample)
        if scores is not None:
            self.state.record_evaluation(scores, self.run.spec.evaluation.early_stopping)
            self.records.append(runs.METRICS, {"kind": "eval", **scores.model_dump(), "time": time.time()})
            self.reporter.advance(Phase.EVALUATING, eval_loss=scores.eval_loss)
            log.info(
                "evaluation at step %d  loss %.4f  perplexity %.3f  accuracy %.4f",
                *(step, scores.eval_loss, scores.eval_perplexity, scores.eval_accuracy),
            )
        self.state.evaluated_step = step

    def _save(self) -> None:
        if self.state.step == 0:
            return
        self.state.run_seconds = time.monotonic() - self.started
        self.records.sync()
        self.checkpoints.save(self.state)
        self.reporter.checkpointed(self.state.step)
        self._saved_at = time.monotonic()

    def _plot_in_background(self) -> None:
        self._plotted_at = time.monotonic()
        if self.engine.ranks.is_main and (self._plotting is None or self._plotting.done()):
            if self._plotting is not None and (error := self._plotting.exception()):
                log.warning("The plots could not be drawn: %s", error)
            self._plotting = self._plotter.submit(draw_plots, self.output)
