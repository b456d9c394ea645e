"""What a compression method can do to a run, in the order in which it is asked."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ..runtime.result_store import ResultStore
from .calibration import Calibrator
from .calibration.memory import CalibrationNeed, Widths


class Method:
    """As it stands, this is no compression."""

    def choose(self, skeleton: PreTrainedModel) -> dict[str, Any]:
        """What `auto` means for this model, by the keys of the method's options."""
        return {}

    def describe(self, skeleton: PreTrainedModel) -> list[str]:
        """What will be done to a model, given without weights. Raises `RunError` if it cannot be done."""
        return []

    def calibration_need(self, widths: Widths, lengths: list[int]) -> CalibrationNeed:
        """The least memory in which `calibrate` works, for examples of these lengths."""
        return CalibrationNeed()

    def calibrate(self, calibrator: Calibrator) -> None:
        """Study the original, and put in the calibrator's result store what `transform` needs. The model is used up."""

    def decisions(self, result_store: ResultStore) -> dict[str, Any]:
        """What calibration has decided about the model's shapes, as JSON. It is kept with each checkpoint."""
        return {}

    def follow(self, decisions: dict[str, Any]) -> None:
        """Take those shapes. Before there are any, `transform` is only asked for an estimate of the size."""

    def transform(self, model: PreTrainedModel, result_store: ResultStore | None) -> None:
        """Turn the original into what trains. Without a result store, a checkpoint is about to supply every weight."""

    def wrap(self, model: PreTrainedModel) -> None:
        """Add what acts on a layer and its adapter together."""

    def config(self, model: PreTrainedModel) -> PreTrainedConfig:
        """What a later job that starts from a checkpoint will be given."""
        return model.config

    def unwrap(self, model: PreTrainedModel) -> None:
        """Undo `wrap`, so that the adapter can be saved and merged."""

    def for_further_training(self, model: PreTrainedModel) -> "Method":
        """The method that exports a checkpoint when it is the start of a later job."""
        return self

    def save(self, model: PreTrainedModel, folder: Path) -> None:
        """Write the export, and leave `model` with the weights that loading it must give."""
        model.save_pretrained(folder)

    def loading_advice(self) -> list[str]:
        """For the model card: what loading the export takes, beyond transformers."""
        return []
