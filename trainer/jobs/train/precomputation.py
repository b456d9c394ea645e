"""The slow work before the first step: the teacher's data, the original's scores, and calibration.

Its results go under `groundwork/` piece by piece, so that a resumed run does only what is missing.
"""

import gc
import logging
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel

from tuneyard.core import runs
from tuneyard.core.errors import Work
from tuneyard.core.runs import Phase, Planned, Scores, WarningCode

from ...building.model import BuiltModel, Recipe, build_model
from ...building.placing import load_on_main, place
from ...checkpoints.format import Checkpoint
from ...compression.calibration import Calibrator, calibration_store
from ...compression.report import Measurement, Size, weight_bytes
from ...export.writing import load_model, weights_folder
from ...generation.generator import free_bytes
from ...generation.teacher_data import TeacherData
from ...grading.answering import Answerer
from ...grading.held_out import ORIGINAL, Examiner, with_grades
from ...metrics.records import Records
from ...modeling.adapter import linear_layers
from ...planning.planning import evaluation_capacity
from ...planning.remedies import fewer_tokens
from ...preparation.prepared import PreparedRun, teacher_recipe
from ...runtime.failures import doing
from ...runtime.ranks import Ranks
from ...runtime.reporting import Reporter
from ...runtime.result_store import ResultStore
from ...runtime.stopping import StopSignal
from ...training.evaluation import evaluate_model

log = logging.getLogger(__name__)

_SCORED_SAMPLE = 64


@dataclass(frozen=True)
class Precomputation:
    recipe: Recipe
    output: Path
    cache: Path
    ranks: Ranks
    reporter: Reporter
    records: Records
    stop: StopSignal = field(default_factory=StopSignal)  # It takes effect once the loop has entered it.

    @property
    def notes(self) -> ResultStore:
        return ResultStore(self.output / runs.PRECOMPUTED)

    @property
    def calibration(self) -> ResultStore:
        return calibration_store(self.output)

    def progress(self, phase: Phase, fraction: float) -> None:
        self.reporter.advance(phase, phase_fraction=fraction)

    def examiner(self, run: PreparedRun) -> Examiner | None:
        return Examiner(run.exam, run.endpoints, self.output, self.reporter) if run.exam else None

    def load_frozen(self, recipe: Recipe) -> PreTrainedModel:
        return self._load(recipe).requires_grad_(False)

    def load_student(self, checkpoint: Checkpoint | None) -> BuiltModel:
        """As all that is loaded here, it has yet to be placed. Collective."""
        calibration = self.calibration if self.ranks.is_main else None  # Another node may not have it.
        load = partial(load_model, self.recipe, checkpoint, calibration, self.cache)
        return load_on_main(load, self.recipe, self._folder(self.recipe), self.ranks)

    @property
    def _original(self) -> Recipe:
        return self.recipe.model_copy(update={"adapter": None, "compression": None})

    def _folder(self, recipe: Recipe) -> Path:
        return weights_folder(recipe.source, recipe.options, self.cache)

    def _load(self, recipe: Recipe) -> PreTrainedModel:
        folder = self._folder(recipe)
        return load_on_main(partial(build_model, recipe, folder, None), recipe, folder, self.ranks).model.eval()

    def complete(self, run: PreparedRun) -> PreparedRun:
        """Do what is missing, and return the run with its final data. Collective."""
        if run.spec.data.from_teacher is not None:
            data = TeacherData(run, self.output, self.ranks)
            with doing(Work.GENERATION):
                run = data.complete(
                    lambda: place(self.load_frozen(teacher_recipe(run)), self.ranks),
                    partial(self.progress, Phase.GENERATING),
                )
            if self.ranks.is_main:
                self.reporter.pass_on(run.data.warnings)
        if run.spec.compression is not None:
            if self.ranks.from_main(lambda: self.notes.get_note("original") is None):
                self._measure_original(run)
            if run.spec.calibration and not self.ranks.from_main(self._is_calibrated):
                self._calibrate(run)
        gc.collect()
        torch.cuda.empty_cache()
        return run

    def take_calibration_from(self, checkpoint: Checkpoint) -> None:
        """An adapter fits the very weights that it was trained on. Calibrating again could round them another way."""
        if self.ranks.is_main and (carried := checkpoint.calibration) is not None:
            for name in carried.names() - self.calibration.names():
                self.calibration.put(name, carried.get(name))

    def with_decisions(self) -> Self:
        """With the recipe as calibration has completed it. Collective."""
        recipe = self.recipe
        decisions = recipe.decisions or self.ranks.from_main(
            lambda: recipe.compression_method().decisions(self.calibration)
        )
        return replace(self, recipe=recipe.model_copy(update={"decisions": decisions}))

    def original(self) -> Measurement:
        return Measurement.model_validate(self.notes.get_note("original"))

    def score(self, run: PreparedRun, model: PreTrainedModel, ranks: Ranks) -> Scores:
        """A model that is in no engine, on the evaluation data, or else on some training examples."""
        train, examples = run.data.train, run.data.eval
        if examples is None:
            examples = train.subset(train.sample(_SCORED_SAMPLE, run.spec.training.seed))
        tokens = evaluation_capacity(run.spec.resources, ranks.device.type == "cuda")
        used = run.spec.resources.model_copy(update={"micro_batch_tokens": tokens})
        fewer = fewer_tokens(tokens)
        smaller = {Work.EVALUATION: used.model_copy(update={"micro_batch_tokens": fewer})} if fewer else {}

        def before_micro_batch(fraction: float) -> None:
            if not fraction:  # The model itself has fitted, so smaller micro-batches can help.
                self.reporter.send(Planned(used=used, smaller=smaller))
            self.progress(Phase.EVALUATING, fraction)

        with doing(Work.EVALUATION):
            scores = evaluate_model(model, examples, run.spec, ranks, before_micro_batch)
        self.reporter.send(Planned(used=used, smaller={}))
        return scores

    def _measure_original(self, run: PreparedRun) -> None:
        model = self._load(self._original)
        size = Size(parameters=model.num_parameters(), bytes=weight_bytes(self._folder(self._original)))
        answerer = Answerer(
            model, run.tokenizer, self.ranks, run.host_bytes_per_rank, model.config._attn_implementation
        )
        scores = self.score(run, model, self.ranks)
        if examiner := self.examiner(run):
            scores = with_grades(scores, examiner.grade(answerer, ORIGINAL, partial(self.progress, Phase.EVALUATING)))
        if self.ranks.is_main:
            self.notes.put_note("original", Measurement.of(size, scores).model_dump())
        log.info("Before compression: loss %.4f  perplexity %.3f", scores.eval_loss, scores.eval_perplexity)

    def _is_calibrated(self) -> bool:
        pieces = self.notes.get_note("calibration")
        return pieces is not None and self.calibration.names() >= set(pieces)

    @doing(Work.CALIBRATION)
    def _calibrate(self, run: PreparedRun) -> None:
        assert run.spec.calibration is not None
        ids = run.calibration_ids(run.spec.calibration)
        tokens = sum(map(len, ids))
        log.info("Calibrating on %d examples, with %d tokens.", len(ids), tokens)
        model = place(self._load(self._original), self.ranks)
        if tokens < (widest := max(min(layer.weight.shape) for layer in linear_layers(model).values())):
            self.reporter.warn(
                WarningCode.COMPRESSION_LOSS,
                f"Calibration has {tokens:,} tokens. That is too few tokens to show what layers of width {widest} are "
                "given, so quality will suffer. Give more or longer examples in compression.calibration.",
            )
        free = min(self.ranks.gather(free_bytes(self.ranks.device, run.host_bytes_per_rank)))
        progress, began = partial(self.progress, Phase.CALIBRATING), time.monotonic()
        calibrator = Calibrator(model, ids, self.ranks, self.calibration, progress, free)
        self.recipe.compression_method().calibrate(calibrator)
        pieces = calibrator.finished()
        log.info("Calibration took %.1f s.", time.monotonic() - began)
        if self.ranks.is_main:
            self.notes.put_note("calibration", sorted(pieces))
