"""The job spec. It imports without torch, so that the API and the CLI can validate it."""

from .base import BaseSpec, Stage
from .columns import Columns
from .compression import BasisSharing, Calibration, Compression, Quantize
from .data import BLOCK_LENGTH, Data, FromTeacher, HubDataset, Source
from .destinations import ToGguf, ToHub
from .job import Spec
from .kinds import AnySpec, EvaluateSpec, ExportSpec
from .methods import (
    CrossEntropyLoss,
    DistillLoss,
    DpoLoss,
    GemLoss,
    GrpoLoss,
    KtoLoss,
    Lora,
    Loss,
    OrpoLoss,
    PreferenceLoss,
    SimpoLoss,
    Weighting,
)
from .model import ContextExtension, ModelOptions
from .resources import Resources
from .serving import ServeSpec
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
    "DpoLoss",
    "EarlyStopping",
    "EvaluateSpec",
    "ExportSpec",
    "FromTeacher",
    "GemLoss",
    "GrpoLoss",
    "HubDataset",
    "KtoLoss",
    "Lora",
    "Loss",
    "ModelOptions",
    "OrpoLoss",
    "PreferenceLoss",
    "Profile",
    "Quantize",
    "Resources",
    "ServeSpec",
    "SimpoLoss",
    "Source",
    "Spec",
    "Stage",
    "ToGguf",
    "ToHub",
    "Training",
    "Weighting",
]
