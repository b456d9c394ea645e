"""The job spec. It imports without torch, so that the API and the CLI can validate it."""

from tuneyard.core.spec.columns import Columns
from tuneyard.core.spec.compression import BasisSharing, Calibration, Compression, Quantize
from tuneyard.core.spec.data import BLOCK_LENGTH, Data, FromTeacher, HubDataset, Source
from tuneyard.core.spec.job import Spec
from tuneyard.core.spec.methods import CrossEntropyLoss, DistillLoss, GemLoss, Lora, Loss, Weighting
from tuneyard.core.spec.model import ContextExtension, ModelOptions
from tuneyard.core.spec.resources import Resources
from tuneyard.core.spec.training import EarlyStopping, Profile, Training

__all__ = [
    "BLOCK_LENGTH",
    "BasisSharing",
    "Calibration",
    "Columns",
    "Compression",
    "ContextExtension",
    "CrossEntropyLoss",
    "Data",
    "DistillLoss",
    "EarlyStopping",
    "FromTeacher",
    "GemLoss",
    "HubDataset",
    "Lora",
    "Loss",
    "ModelOptions",
    "Profile",
    "Quantize",
    "Resources",
    "Source",
    "Spec",
    "Training",
    "Weighting",
]
