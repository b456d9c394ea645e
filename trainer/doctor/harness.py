"""A small random model and examples, the plain twin that runs them on the CPU, and comparing a fast path with it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from tuneyard.core.launch.doctor_checks import Finding, Verdict
from tuneyard.core.spec import Spec
from tuneyard.reading.records import IGNORE_INDEX

from ..building.model import BuiltModel
from ..compression.method import Method
from ..data.examples import Example
from ..forward.install import install_paths
from ..forward.kernels import relative_error
from ..forward.path import ForwardPath
from ..modeling.adapter import linear_layers
from ..objectives.token_loss import TokenLoss
from ..runtime.gpus import has_bf16
from ..runtime.ranks import Ranks

# The loss, and each trained parameter's gradient, by name.
Values = dict[str, Tensor]

# Relative errors in norm. Each is about three times what rounding alone gives, or more.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.06}
_TINY = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
_TINY |= {"num_hidden_layers": 2, "vocab_size": 384}
_PREFIX = 12


@dataclass
class Harness:
    device: torch.device
    dtype: torch.dtype
    scratch: Path
    compiles: bool = False  # Whether jobs would, and compiling has been seen to work.

    @classmethod
    def on(cls, device_type: str, scratch: Path) -> Self:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if device_type == "cuda" else torch.device("cpu")
        return cls(device, torch.bfloat16 if has_bf16(device) else torch.float32, scratch)

    @cached_property
    def ranks(self) -> Ranks:
        """Collective."""
        return Ranks.join(self.device.type, self.scratch)

    @property
    def alone(self) -> Ranks:
        return Ranks(0, 1, self.device)

    def install_path(self, model: PreTrainedModel, *, batching: str = "pack", share: bool = False) -> ForwardPath:
        """As a job would choose it."""
        spec = Spec.model_validate({"model": "a/b", "data": {"train": "c"}, "batching": batching})
        return install_paths([model], spec, model.config.max_position_embeddings, self.alone, share=share)[0]


def random_model(dtype: torch.dtype, seed: int = 0, **shape: Any) -> BuiltModel:
    """On the host. Its weights are the same in either precision."""
    torch.manual_seed(seed)
    # Wide enough a spread that attention and the logits are far from uniform.
    config = LlamaConfig(**(shape or _TINY | {"initializer_range": 0.06}), tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return BuiltModel(model, None, False, Method(), list(linear_layers(model)), [])


def random_examples(lengths: Sequence[int] = (37, 140, 24, 61, 90, 15)) -> list[Example]:
    """They begin alike, and the first third of each is no target."""
    random, examples = np.random.default_rng(0), []
    prefix = random.integers(_TINY["vocab_size"], size=_PREFIX)
    for length in lengths:
        ids = np.concatenate([prefix, random.integers(_TINY["vocab_size"], size=length - _PREFIX)])
        examples.append(Example(ids, np.where(np.arange(length) < length // 3, IGNORE_INDEX, ids)))
    return examples


def target_weight(examples: Sequence[Example]) -> float:
    return 1 / sum(int((example.labels != IGNORE_INDEX).sum()) for example in examples)


def plain_loss(model: PreTrainedModel, loss: TokenLoss, teacher: PreTrainedModel | None = None) -> Tensor:
    """The twin: in fp32 on the CPU, an example at a time, with the model's own attention and all its logits."""
    examples, values = random_examples(), []
    for example in examples:
        ids, labels = torch.from_numpy(example.input_ids)[None], torch.from_numpy(example.labels[1:])
        kept = labels != IGNORE_INDEX
        logits, *others = (
            each(input_ids=ids, use_cache=False).logits[0, :-1][kept] for each in (model, teacher) if each
        )
        values.append(loss.per_target(logits, labels[kept], *(each.detach() for each in others)))
    return torch.cat(values).mean()


def values_of(model: PreTrainedModel, loss: Tensor) -> Values:
    """After the backward pass. A gradient that is missing counts as zero."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in trained.items()}
    return {"the loss": loss.detach()} | {f"the gradient of {name}": each for name, each in gradients.items()}


def labelled(label: str, values: Values) -> Values:
    return {f"{name} {label}": value for name, value in values.items()}


def compare(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float, note: str = "") -> Finding:
    errors = {name: relative_error(actual[name].cpu(), wanted.cpu()) for name, wanted in expected.items()}
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    figure = f"{errors[worst]:.1e} (limit {tolerance:.0e})"
    if errors[worst] <= tolerance:
        return Finding(verdict=Verdict.OK, detail=f"largest relative error {figure}{note and '; '}{note}")
    detail = f"{worst} differs from the plain path's by a relative error of {figure}{note and '; '}{note}"
    return Finding(verdict=Verdict.FAILED, detail=detail, stops_training=True)


def skipped(why: str) -> Finding:
    return Finding(verdict=Verdict.SKIPPED, detail=why)
