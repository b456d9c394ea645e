"""What a GPU would compile, on tensors without data: no graph may break, and no length may need a new one.

Reading such a tensor raises, so these also show that nothing in a micro-batch waits for the device.
"""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.imagined_gpu import imagined_gpu
from tuneyard.core.spec import CrossEntropyLoss, DistillLoss, DpoLoss, GemLoss, Lora
from tuneyard.trainer.batching.micro_batch import collate, collate_shared
from tuneyard.trainer.building.four_bit import pack_base
from tuneyard.trainer.building.fp8 import use_fp8
from tuneyard.trainer.building.model import BuiltModel
from tuneyard.trainer.compression import compression_method
from tuneyard.trainer.data.examples import Example
from tuneyard.trainer.forward import attention, kernels
from tuneyard.trainer.forward.compiling import compile_blocks
from tuneyard.trainer.forward.path import ForwardPath
from tuneyard.trainer.modeling.adapter import add_lora, linear_layers
from tuneyard.trainer.modeling.structure import LogitTransform
from tuneyard.trainer.objectives import build_objective
from tuneyard.trainer.objectives.head import ChunkedHead
from tuneyard.trainer.objectives.module import TrainingModule
from tuneyard.trainer.objectives.preferences.pairs import PairLoss
from tuneyard.trainer.objectives.sequence_head import SequenceHead
from tuneyard.trainer.objectives.totals import Totals
from tuneyard.trainer.runtime.ranks import Ranks

pytestmark = pytest.mark.slow

META = torch.device("meta")
# Inductor's choices go by size, so these are an 8B model's.
WIDTH, VOCABULARY = 4096, 128_256
# Left alone, it would make one graph for under 1,280 tokens, one for under 8,192 and one for more.
MICRO_BATCHES = ([2000, 2000], [300], [9000, 7000, 300], [], [128], [30_000, 30_000])


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


def gpu_module(options):
    shape = {"hidden_size": WIDTH, "intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8}
    family = "qwen3" if "qwen3" in options else "llama"
    config = AutoConfig.for_model(family, num_hidden_layers=3, vocab_size=VOCABULARY, **shape)
    with META:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    kernel = "triton" if "triton" in options else "torch"
    model.set_attn_implementation(attention.register(kernel, kernels.GPU_KERNELS[kernel]()))
    built = BuiltModel(model, None, False, compression_method(None), list(linear_layers(model)), [])
    if "lora" in options:
        add_lora(model, Lora(), [])
    if "qlora" in options:
        pack_base(built, META)
    if "fp8" in options:
        use_fp8(built, META, packed=True)
    if "checkpointing" in options:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    path = ForwardPath(kernel, packed=True, chunked_head=True, trims_last_block="trimmed" in options)
    return TrainingModule(model, path, build_objective(CrossEntropyLoss()).loss, 4096, compiled=True).train()


def graphs_after_each_micro_batch(options, graphs):
    module, totals = gpu_module(options), Totals(Ranks(0, 1, META))
    gather = collate_shared if "shared" in options else partial(collate, packed=True)
    for lengths in MICRO_BATCHES:
        ids = [np.arange(length) + index * (np.arange(length) > 20) for index, length in enumerate(lengths)]
        examples = [Example(each, np.where(each > len(each) // 3, each, -100)) for each in ids]
        batch = gather(examples, [1] * len(lengths), multiple=128)
        batch = replace(batch, **{name: each.to(META) for name, each in vars(batch).items() if torch.is_tensor(each)})
        output = module(batch)
        output.loss.backward()
        totals.add(batch, output)
        yield graphs()


def logits_made(sources):
    """The type of each tensor of that size which the compiled code allocates. One is the logits' gradient."""
    return re.findall(rf"empty_strided_cuda\(\(\w+, {VOCABULARY}\).*torch\.(\w+)", "".join(sources))


def test_inductor_takes_one_graph_for_the_blocks_one_for_the_trimmed_last_and_one_for_the_head(graphs):
    with imagined_gpu() as sources:
        assert set(graphs_after_each_micro_batch("trimmed", graphs)) == {3}
    assert logits_made(sources) == ["bfloat16"]


@pytest.mark.full
@pytest.mark.parametrize("options", ["qwen3 shared fp8", "qlora", "triton"])
def test_inductor_takes_no_more_graphs_with_the_other_fast_paths(graphs, options):
    with imagined_gpu():
        assert set(graphs_after_each_micro_batch(options, graphs)) == {2}


# A traced backward pass that recomputes attention would ask the device for its random state.
@pytest.mark.parametrize("options", ["shared fp8", "qlora checkpointing", "triton checkpointing"])
def test_the_other_fast_paths_are_traced_whole_and_once(monkeypatch, graphs, options):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    assert set(graphs_after_each_micro_batch(options, graphs)) == {2}


@pytest.mark.parametrize(
    ("loss", "transform"),
    [(GemLoss(), LogitTransform(soft_cap=30)), (DistillLoss(gamma=0.5), LogitTransform())],
    ids=["gem", "distill"],
)
def test_inductor_takes_one_graph_for_the_head_and_never_widens_its_logits(graphs, loss, transform):
    weight = torch.empty(VOCABULARY, WIDTH, dtype=torch.bfloat16, device=META, requires_grad=True)
    with imagined_gpu() as sources:
        head = ChunkedHead(build_objective(loss).loss, transform, 4096, compiled=True)
        for count in (3000, 2, 65, 4096, 20_000):
            hidden, weights = weight.new_empty(count, WIDTH), weight.new_empty(count, dtype=torch.float64)
            teacher = weight.new_empty(count, VOCABULARY).__getitem__ if loss.type == "distill" else None
            head(hidden, weight, None, weights.long(), weights, True, teacher)[0].backward()
    assert (graphs(), logits_made(sources)) == (1, ["bfloat16"])


@pytest.mark.full
def test_a_pairs_head_never_waits_for_the_device_or_widens_its_logits(graphs):
    weight = torch.empty(VOCABULARY, WIDTH, dtype=torch.bfloat16, device=META, requires_grad=True)
    with imagined_gpu() as sources:
        compile_blocks([])  # For its settings, which every compiled run has.
        head = SequenceHead(LogitTransform(), 4096, compiled=True)
        for lengths in ([2000, 1000], [3, 2], [9000, 700, 40, 50]):
            batch = collate([Example(*[np.arange(length)] * 2) for length in lengths], [0] * len(lengths), packed=True)
            batch = replace(
                batch, **{name: each.to(META) for name, each in vars(batch).items() if torch.is_tensor(each)}
            )
            columns = torch.empty(len(lengths), dtype=torch.float64, device=META)
            loss = PairLoss(DpoLoss(sft_weight=1), columns.long(), columns)
            head(weight.new_empty(len(batch.targets), WIDTH), weight, None, loss, batch, False)[0].backward()
    assert (graphs(), logits_made(sources)) == (1, ["bfloat16"])
