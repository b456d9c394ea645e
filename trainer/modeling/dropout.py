"""Switching off the noise that a model adds while it trains."""

import re
from functools import partial

import torch
from transformers import PreTrainedConfig, PreTrainedModel

_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_prob|drop_path")


def remove_dropout(model: PreTrainedModel) -> None:
    """Its config changes too. Many layers keep a rate as a number, or read it from there, and drop by a function."""
    for module in model.modules():
        if "Dropout" in type(module).__name__ and hasattr(module, "p"):
            module.p = 0.0
        if any("jitter" in name for name in vars(module)):  # A router may use its rate in evaluation too.
            module.train = partial(_train_children, module)
            module.training = False
        configs = (each for each in vars(module).values() if isinstance(each, PreTrainedConfig))
        for holder in (module, *configs):
            for name, value in list(vars(holder).items()):
                if isinstance(value, float) and _RATE.search(name):
                    setattr(holder, name, 0.0)


def _train_children(module: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
    for child in module.children():
        child.train(mode)
    return module
