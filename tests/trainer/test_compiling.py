"""What a GPU would compile, traced on tensors without data: no graph may break, and no length may need a new one."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from tests.support.models import make_model
from tuneyard.core.spec import CrossEntropyLoss, GemLoss, Lora
from tuneyard.trainer.batching.micro_batch import collate, collate_shared
from tuneyard.trainer.compression import compression_method
from tuneyard.trainer.data import Example
from tuneyard.trainer.losses import build_loss
from tuneyard.trainer.losses.head import ChunkedHead, LogitTransform
from tuneyard.trainer.modeling import attention, kernels
from tuneyard.trainer.modeling.adapter import add_lora, linear_layers
from tuneyard.trainer.modeling.building import BuiltModel
from tuneyard.trainer.modeling.compiling import compile_blocks
from tuneyard.trainer.modeling.forward import blocks, model_inputs
from tuneyard.trainer.modeling.four_bit import pack_base
from tuneyard.trainer.modeling.fp8 import use_fp8

pytestmark = pytest.mark.slow

META = torch.device("meta")


@pytest.fixture
def graphs(monkeypatch, backend):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    torch._dynamo.reset()
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


def gpu_model(options):
    model = make_model("llama").to(META, torch.bfloat16).train()
    model.set_attn_implementation(attention.register("torch", kernels.torch_kernel))
    built = BuiltModel(model, None, False, compression_method(None), list(linear_layers(model)), [])
    if "qlora" in options:
        add_lora(model, Lora(), [])
        pack_base(built, META)
    if "fp8" in options:
        use_fp8(built, META, packed=True)
    if "checkpointing" in options:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    compile_blocks(blocks(model))
    return model


# A traced backward pass that recomputes attention would ask the device for its random state.
@pytest.mark.parametrize(
    ("options", "backend"), [("", "aot_eager"), ("shared fp8", "aot_eager"), ("qlora checkpointing", "eager")]
)
def test_all_blocks_and_lengths_share_one_graph(graphs, options):
    model = gpu_model(options)
    gather = collate_shared if "shared" in options else partial(collate, packed=True)
    for lengths in ([50, 70], [200, 40, 30], [300, 11, 12, 13, 99], [128], []):
        examples = [Example(*[np.arange(length) % (5 + length)] * 2) for length in lengths]
        batch = gather(examples, [1] * len(lengths), multiple=128)
        moved = {name: value.to(META) for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}
        model.base_model(**model_inputs(replace(batch, **moved)))[0].sum().backward()
    assert graphs() == 1


@pytest.mark.parametrize("backend", ["aot_eager"])
@pytest.mark.parametrize("loss", [CrossEntropyLoss(), GemLoss()], ids=["cross-entropy", "gem"])
def test_the_head_takes_one_graph_for_any_number_of_targets(graphs, loss):
    head = ChunkedHead(build_loss(loss), LogitTransform(), 64, compiled=True)
    weight = torch.empty(96, 16, dtype=torch.bfloat16, device=META, requires_grad=True)
    for count in (40, 65, 96, 200, 2):
        hidden, targets = weight.new_empty(count, 16), torch.empty(count, dtype=torch.int64, device=META)
        head(hidden, weight, None, targets, weight.new_empty(count, dtype=torch.float64), False)[0].backward()
    assert graphs() == 1
