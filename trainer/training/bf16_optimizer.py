"""DeepSpeed's optimizer for ZeRO-1 in bf16, with fewer passes over the gradients. The results are the same."""

import math

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import Tensor

from .optimizers import clip, total_norm


class LeanBf16Optimizer(BF16_Optimizer):  # type: ignore[misc]
    """The fp32 sums are never cleared: each step's first gradient overwrites them."""

    @torch.no_grad()
    def _update_hp_grad(self, lp: Tensor, group_idx: int, param_idx: int, clear_lp_grads: bool) -> None:
        if lp.grad is not None:
            total, begun = self.fp32_groups_gradients[group_idx][param_idx], self.fp32_groups_has_gradients[group_idx]
            (total.add_ if begun[param_idx] else total.copy_)(lp.grad.reshape(-1))
            begun[param_idx] = True

    def clear_hp_grads(self) -> None:
        self.fp32_groups_has_gradients = [[False] * len(group) for group in self.fp32_groups_gradients]

    def _complete_sums(self) -> list[Tensor]:
        """A parameter that had no gradient still holds the last step's."""
        for totals, begun in zip(self.fp32_groups_gradients, self.fp32_groups_has_gradients, strict=True):
            for index in (index for index, has_begun in enumerate(begun) if not has_begun):
                totals[index].zero_()
                begun[index] = True
        return [total for totals in self.fp32_groups_gradients for total in totals]

    def get_grads_for_reduction(self) -> object:
        self._complete_sums()
        return super().get_grads_for_reduction()

    @torch.no_grad()
    def step(self) -> None:
        self._global_grad_norm = norm = total_norm(self._complete_sums())
        self.overflow = not math.isfinite(norm)
        if self.overflow:
            return
        clip(gradients := self.fp32_groups_gradient_flat_partition, norm, self.clip_grad)
        for weights, gradient in zip(self.fp32_groups_flat_partition, gradients, strict=True):
            weights.grad = gradient
        self.optimizer.step()
        self.update_lp_params()
