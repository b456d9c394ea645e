"""Changes to what DeepSpeed does."""

from functools import partial
from typing import Any

import deepspeed
import torch

from benchmarks.ideas import effects, instead_of


def set_options(options: dict[str, Any]) -> None:
    @instead_of(deepspeed, "initialize")
    def _(initialize: Any, config: dict[str, Any], **named: Any) -> Any:
        before = config["zero_optimization"]
        effects["set_options"] += before | options != before
        return initialize(config=config | {"zero_optimization": before | options}, **named)


def leave_out() -> None:
    """On one rank ZeRO partitions nothing, yet it buckets and flattens the gradients, and takes norms one by one."""
    instead_of(deepspeed, "initialize")(lambda _initialize, **named: (_OneRank(**named),))


class _OneRank:
    """As much of DeepSpeed's engine as a step needs: fp32 weights and gradient sums beside the model's own."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, config: dict[str, Any]) -> None:
        self._model, self.optimizer, self._limit = model, optimizer, config["gradient_clipping"]
        self._weights: list[torch.Tensor] = []
        self._masters: list[torch.Tensor] = []
        self._begun: set[int] = set()
        for group in optimizer.param_groups:
            self._weights += group["params"]
            group["params"] = [weight.detach().to(torch.float32, copy=True) for weight in group["params"]]
            self._masters += group["params"]
        for weight, master in zip(self._weights, self._masters, strict=True):
            master.grad = torch.empty_like(master)
            weight.register_post_accumulate_grad_hook(partial(self._accumulate, master.grad))

    def _accumulate(self, total: torch.Tensor, weight: torch.Tensor) -> None:
        (total.add_ if id(total) in self._begun else total.copy_)(weight.grad)
        self._begun.add(id(total))
        weight.grad = None

    def __call__(self, *arguments: Any) -> Any:
        return self._model(*arguments)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    @torch.no_grad()
    def step(self) -> None:
        effects["leave_out"] += 1
        self._norm = torch.nn.utils.get_total_norm([master.grad for master in self._masters])
        # Fused AdamW divides by this as it reads the gradients, so clipping takes no pass of its own.
        self.optimizer.grad_scale = (self._norm / self._limit).clamp_min(1)
        self.optimizer.step()
        torch._foreach_copy_(self._weights, self._masters)
        self._begun.clear()

    def get_global_grad_norm(self) -> torch.Tensor:
        return self._norm

    def destroy(self) -> None:
        pass
