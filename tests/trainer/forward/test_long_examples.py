"""The parts of sequence parallelism that need no second rank, tiled MLPs, and the offload of activations."""

import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import make_model
from tests.support.rows import token_rows
from tuneyard.trainer.batching.micro_batch import collate, collate_shared
from tuneyard.trainer.batching.slicing import slice_of
from tuneyard.trainer.data.examples import Example
from tuneyard.trainer.forward.path import ForwardPath
from tuneyard.trainer.forward.probe import choose_path
from tuneyard.trainer.forward.saving_memory import offload_inputs, tile_mlps
from tuneyard.trainer.forward.split_probe import why_not_split
from tuneyard.trainer.modeling.config import Heads
from tuneyard.trainer.modeling.structure import blocks
from tuneyard.trainer.runtime.sequence_group import SequenceGroup

IDS = torch.arange(3, 103)[None]


@settings(max_examples=40)
@given(st.integers(0, 99), st.integers(1, 4), st.integers(2, 8), st.booleans())
def test_the_slices_hold_each_token_and_target_once(seed, count, size, shared):
    rows = token_rows(count, seed=seed, longest=12, vocabulary=3)
    examples = [Example(*(torch.tensor(row[name]).numpy() for name in ("input_ids", "labels"))) for row in rows]
    whole = (collate_shared if shared else partial(collate, packed=True))(examples, [1.0] * count, multiple=2 * size)
    slices = [slice_of(whole, SequenceGroup(index, size)) for index in range(size)]
    length = slices[0].input_ids.shape[1]
    assert torch.equal(torch.cat([each.position_ids for each in slices], dim=1), whole.position_ids)
    found = [
        (int(position) + each.group.index * length, int(target))
        for each in slices
        for position, target, weight in zip(each.positions, each.targets, each.weights, strict=True)
        if weight
    ]
    assert sorted(found) == sorted(zip(whole.positions.tolist(), whole.targets.tolist(), strict=True))
    assert sum(len(each.real_positions()) for each in slices) == sum(len(row["input_ids"]) for row in rows)


@given(st.integers(1, 16), st.integers(1, 16), st.integers(1, 16))
def test_a_ranks_keys_each_serve_queries_of_one_of_the_models_keys(keys, per_key, ranks):
    own = Heads(keys * per_key, keys, 8, 8).of_one_rank(ranks)
    assert own.queries * ranks >= keys * per_key > (own.queries - 1) * ranks
    assert own.queries % own.keys == 0 == per_key % (own.queries // own.keys)
    assert keys % ranks or own.keys == keys // ranks


@pytest.mark.parametrize("family", ["llama", "cohere", "mixtral", "gemma3", "gemma4"])
def test_models_whose_tokens_meet_only_in_attention_can_be_split(family):
    model = make_model(family)
    assert why_not_split(model, choose_path(model, pack=True, longest=40)) is None


def _plus_the_token_before(_module, _arguments, output):
    return output + 1e-9 * output.roll(1, dims=1)


def _plus_its_place(_module, _arguments, output):
    return output + torch.arange(output.shape[1])[:, None] * torch.linspace(-1, 1, output.shape[2])


@pytest.mark.parametrize(
    ("fault", "reason"), [(_plus_the_token_before, "outside attention"), (_plus_its_place, "its place in the slice")]
)
def test_what_a_slice_would_get_wrong_is_found(fault, reason):
    model = make_model("cohere")
    blocks(model)[0].mlp.register_forward_hook(fault)
    assert reason in why_not_split(model, ForwardPath("plain", packed=True, chunked_head=True))


def test_rotary_frequencies_that_follow_the_length_cannot_be_split():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 16}
    model = make_model("llama", rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4})
    assert why_not_split(model, choose_path(model, pack=True, longest=16)) is None
    assert "rotary frequencies" in why_not_split(model, choose_path(model, pack=True, longest=17))


def loss_and_gradients(model):
    loss = model(IDS, labels=IDS, use_cache=False).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_tiles_give_the_same_and_keep_nothing_as_wide_as_the_mlp(family):
    def widest_kept():
        widths = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: widths.add(each.shape[-2:]) or each, lambda x: x):
            blocks(model)[0].mlp(torch.ones(1, 96, 32, requires_grad=True))
        return max(shape[-1] for shape in widths if len(shape) == 2 and shape[0] in (12, 96))

    model = make_model(family).train()
    expected = loss_and_gradients(model)
    assert widest_kept() > 32
    tile_mlps(blocks(model))
    assert widest_kept() == 32
    torch.testing.assert_close(loss_and_gradients(model), expected)


@pytest.mark.parametrize("offloads", [False, True])
def test_offload_lets_go_of_each_blocks_input_and_gives_the_same(offloads):
    model, inputs = make_model("llama", num_hidden_layers=3).train(), []
    expected = loss_and_gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    offload_inputs(blocks(model) if offloads else [])
    for block in blocks(model)[1:]:
        block.register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage())))
    loss = model(IDS, labels=IDS, use_cache=False).loss
    assert [each() is None for each in inputs] == [offloads] * 2
    torch.testing.assert_close((loss, torch.autograd.grad(loss, list(model.parameters()))), expected)
