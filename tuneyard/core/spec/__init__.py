"""The job spec. It imports without torch, so that the API and the CLI can validate it."""

from .base import BaseSpec, Stage
from .columns import Columns
from .compression import BasisSharing, Calibration, Compression, Quantize
from .data import BLOCK_LENGTH, Data, FromTeacher, HubDataset, Source
from .job import Spec
from .kinds import AnySpec, EvaluateSpec
from .methods import CrossEntropyLoss, DistillLoss, GemLoss, Lora, Loss, Weighting
from .model import ContextExtension, ModelOptions
from .resources import Resources
from .training import EarlyStopping, Profile, Training

__all__ = [
    "BLOCK_LENGTH",
    "AnySpec",
    "BaseSpec",
    "BasisSharing",
    "Calibration",
    "Columns",
    "Compression",
    "ContextExtension",
    "CrossEntropyLoss",
    "Data",
    "DistillLoss",
    "EarlyStopping",
    "EvaluateSpec",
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
    "Stage",
    "Training",
    "Weighting",
]
