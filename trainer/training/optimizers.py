"""Optimizers and the learning rate schedule.

ZeRO hands an optimizer flat slices that change with the rank count, so only element-wise rules give the same
result on any hardware. That rules out Adafactor and block-quantized moments.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tuneyard.core.spec import Training

_SUMMED_AT_ONCE = 1 << 18


class Lion(torch.optim.Optimizer):
    """From "Symbolic Discovery of Optimization Algorithms" (arXiv 2302.06675)."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], at_once: int = 1 << 24) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas})
        self._at_once = at_once  # Keeps temporaries small beside a flat partition of billions of values.

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["exp_avg"] = torch.zeros_like(parameter)
                slices = (part.view(-1).split(self._at_once) for part in (parameter, parameter.grad, state["exp_avg"]))
                for weights, gradient, moment in zip(*slices, strict=True):
                    weights.mul_(1 - group["lr"] * group["weight_decay"])
                    weights.sub_(moment.lerp(gradient, 1 - beta1).sign_(), alpha=group["lr"])
                    moment.lerp_(gradient, 1 - beta2)


def build_optimizer(parameters: Iterable[torch.nn.Parameter], training: Training) -> torch.optim.Optimizer:
    """The learning rate is set before each step."""
    by_decay: dict[float, list[torch.nn.Parameter]] = {}
    for parameter in parameters:
        # Biases and norms are the vectors.
        by_decay.setdefault(training.weight_decay if parameter.ndim > 1 else 0.0, []).append(parameter)
    # The matrices come first, or ZeRO-1 would copy all their gradients to sum them in one call with the vectors'.
    groups = [{"params": by_decay[decay], "weight_decay": decay} for decay in sorted(by_decay, reverse=True)]
    betas = (training.betas[0], training.betas[1])
    if training.optimizer == "lion":
        return Lion(groups, betas)
    return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=training.eps, fused=True)


def total_norm(gradients: Sequence[torch.Tensor]) -> float:
    if gradients[0].is_cuda:
        return float(torch.nn.utils.get_total_norm(gradients))
    # A CPU adds one square after another, and would lose those of a large tensor's end.
    pieces = (piece for gradient in gradients for piece in gradient.view(-1).split(_SUMMED_AT_ONCE))
    return math.hypot(*(float(torch.linalg.vector_norm(piece)) for piece in pieces))


def clip(gradients: Sequence[torch.Tensor], norm: float, limit: float) -> None:
    """As ZeRO does. A limit of 0 is none."""
    if 0 < (share := limit / (norm + 1e-6)) < 1:
        torch._foreach_mul_(list(gradients), share)


def learning_rate_at(training: Training, step: int, total_steps: int) -> float:
    """Steps are counted from 1. It is never 0, so that no step is wasted."""
    peak = float(training.learning_rate)
    if (warmup := training.warmup_steps) is None:
        warmup = math.ceil(round(training.warmup_ratio * total_steps, 6))
    if step <= warmup:
        return peak * step / warmup
    elapsed = (step - 1 - warmup) / (total_steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return peak * factors[training.schedule]
