"""Compression: a transform before training and an export after. The loop knows nothing of it."""

from tuneyard.core import spec
from tuneyard.trainer.compression.basis_sharing import BasisSharing
from tuneyard.trainer.compression.method import Method
from tuneyard.trainer.compression.quantization import Quantization

__all__ = ["Method", "compression_method"]


def compression_method(options: spec.Compression | None) -> Method:
    match options:
        case None:
            return Method()
        case spec.Quantize():
            return Quantization(options)
        case spec.BasisSharing():
            return BasisSharing(options)
