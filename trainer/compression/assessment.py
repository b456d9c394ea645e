"""Gathering what the compression report says, on the main rank, while the run still has its GPUs."""

from dataclasses import replace

from tuneyard.core import runs
from tuneyard.core.runs import Scores
from tuneyard.trainer.checkpoints.format import Checkpoint
from tuneyard.trainer.compression.report import Assessment, ScoredOn
from tuneyard.trainer.export.handover import handover_shelf, scores_at
from tuneyard.trainer.export.merging import as_exported
from tuneyard.trainer.export.writing import load_model, release_memory
from tuneyard.trainer.groundwork import Groundwork
from tuneyard.trainer.modeling.building import DTYPES
from tuneyard.trainer.modeling.four_bit import round_base
from tuneyard.trainer.preparation import PreparedRun
from tuneyard.trainer.state import TrainingState

_CAVEATS = {
    "training_sample": "The scores are on training examples, which flatters the trained model. Set data.eval.",
    "teacher_samples": "The scores are on the teacher's own samples, which flatters it. Set data.eval.",
}


def assess(run: PreparedRun, groundwork: Groundwork, state: TrainingState) -> Assessment:
    spec, precision, original = run.spec, groundwork.recipe.precision, groundwork.original()
    assert spec.compression is not None
    scored_on: ScoredOn = "evaluation_data"
    if run.data.eval is None:
        scored_on = "training_sample"
    elif spec.data.from_teacher is not None and spec.data.eval_fraction:
        scored_on = "teacher_samples"
    notes = [*run.notes, *filter(None, [_CAVEATS.get(scored_on)])]
    comparable = original.parameters * DTYPES[precision].itemsize
    if not 0.75 < original.bytes / comparable < 1.5:
        notes.append(
            f"The original is stored in another precision than the export's {precision}, in which it would have "
            f"{comparable:,} bytes. training.precision decides the export's."
        )
    step = state.exported_step(spec)
    return Assessment(
        compression=spec.compression,
        precision=precision,
        scored_on=scored_on,
        exported_step=step,
        original=original,
        compressed=scores_at(state, 0) or _score_once(run, groundwork, 0),
        trained=scores_at(state, step) or _score_once(run, groundwork, step),
        notes=notes,
    )


def _score_once(run: PreparedRun, groundwork: Groundwork, step: int) -> Scores:
    """For a run without evaluation data, whose loop has scored nothing."""
    shelf, name = handover_shelf(groundwork.output), f"scores-{step}"
    if shelf.get_note(name) is None:
        release_memory()
        checkpoint = Checkpoint.open(runs.checkpoint_folder(groundwork.output, step)) if step else None
        built = load_model(groundwork.recipe, checkpoint, groundwork.calibration, groundwork.cache)
        round_base(built, groundwork.recipe)
        alone = replace(groundwork.ranks, index=0, count=1)
        with as_exported(built.model):
            shelf.put_note(name, groundwork.score(run, built.model, alone).model_dump())
    return Scores.model_validate(shelf.get_note(name))
