"""Gathering what the compression report says, on the main rank, once training is over."""

from dataclasses import dataclass, replace
from functools import partial

from tuneyard.core.runs import Phase, Scores
from tuneyard.trainer.checkpoints.format import Checkpoint
from tuneyard.trainer.compression.report import CompressionReport, Measurement, Size
from tuneyard.trainer.evaluation import evaluate_model
from tuneyard.trainer.export.writing import load_model
from tuneyard.trainer.groundwork import Groundwork, scored_examples
from tuneyard.trainer.preparation import PreparedRun


@dataclass(frozen=True)
class Assessment:
    run: PreparedRun
    step: int
    original: Measurement
    compressed: Scores
    trained: Scores

    @classmethod
    def take(
        cls,
        run: PreparedRun,
        groundwork: Groundwork,
        checkpoint: Checkpoint | None,
        initial: Scores | None,
        exported: Scores | None,
    ) -> "Assessment":
        """The scores are the loop's, or None for a run without evaluation data."""

        def score(at: Checkpoint | None) -> Scores:
            model = load_model(groundwork.recipe, at, groundwork.calibration, groundwork.cache).model
            alone = replace(groundwork.ranks, index=0, count=1)
            progress = partial(groundwork.progress, Phase.EXPORTING)
            return evaluate_model(model, scored_examples(run), run.spec, alone, progress)

        compressed = initial or score(None)
        trained = exported or (score(checkpoint) if checkpoint else compressed)
        return cls(run, checkpoint.manifest.state.step if checkpoint else 0, groundwork.original(), compressed, trained)

    def report(self, size: Size) -> CompressionReport:
        """`size` is the export's, which training does not change."""
        spec, notes = self.run.spec, list(self.run.notes)
        assert spec.compression is not None
        if self.run.data.eval is None:
            notes.append(
                "The scores are on training examples, which flatters the trained model. Set data.eval or "
                "data.eval_fraction for fair ones."
            )
        if spec.training.precision == "fp32" and self.original.bytes < 3 * self.original.parameters:
            notes.append(
                'The original is stored in 16 bits and the export in fp32. training.precision "bf16" makes it smaller.'
            )
        return CompressionReport(
            compression=spec.compression,
            scored_on="training_sample" if self.run.data.eval is None else "evaluation_data",
            exported_step=self.step,
            original=self.original,
            compressed=Measurement.of(size, self.compressed),
            trained=Measurement.of(size, self.trained),
            notes=notes,
        )
