"""Sums over tokens of products of activations, and how far to trust them."""

import math

import torch
from torch import Tensor

# Far above the rounding in a float32 Gram matrix, however unequal its columns are.
_ROUNDING = 1e-3


def gram_of(values: Tensor) -> Tensor:
    """X'X for `[..., tokens, width]`, in at least float32."""
    precise, before = values.to(torch.promote_types(values.dtype, torch.float32)), torch.get_float32_matmul_precision()
    # The faster kernels round each factor to 8 bits or more, which leaves bf16 values as they are.
    torch.set_float32_matmul_precision("medium" if values.dtype == torch.bfloat16 else before)
    try:
        return precise.mT @ precise
    finally:
        torch.set_float32_matmul_precision(before)


def damping(diagonal: Tensor, tokens: int, strength: float) -> float:
    """What to add to a Gram matrix's diagonal, since its tokens show directions as unused that other text uses.

    Its error goes with the root of its width over its tokens. The unit is the median of the diagonal, as the mean can
    be one massive activation's.
    """
    used = diagonal[diagonal > 0]
    return strength * math.sqrt(len(diagonal) / tokens) * (float(used.median()) if len(used) else 1)


def damp(gram: Tensor, tokens: int, strength: float) -> Tensor:
    """In place. The result is positive definite."""
    diagonal = gram.diagonal()
    diagonal += _ROUNDING * diagonal + damping(diagonal, tokens, strength)
    return gram
