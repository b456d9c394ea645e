"""The last block's MLP at the targets' positions alone, against the whole model."""

import random

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.models import make_model
from tests.support.rows import token_rows
from tests.support.training import tiny_spec, train
from tuneyard.core.spec import CrossEntropyLoss
from tuneyard.trainer.batching.micro_batch import collate, collate_shared
from tuneyard.trainer.data.examples import Example
from tuneyard.trainer.forward import attention
from tuneyard.trainer.forward.last_block import is_worth_trimming
from tuneyard.trainer.forward.path import ForwardPath
from tuneyard.trainer.forward.probe import has_token_wise_mlps
from tuneyard.trainer.objectives import build_objective
from tuneyard.trainer.objectives.module import TrainingModule


def batch_of(layout, seed=0, multiple=1):
    """The examples begin alike, with targets in what they share."""
    start = [7, 8, 9]
    rows = token_rows(4, seed=seed)
    examples = [Example(np.array(start + row["input_ids"]), np.array(start + row["labels"])) for row in rows]
    if layout == "shared":
        return collate_shared(examples, [1.0] * 4, multiple=multiple)
    return collate(examples, [1.0] * 4, packed=layout == "packed", multiple=multiple)


def module_of(family, *, trims):
    model = make_model(family).double()
    model.set_attn_implementation(attention.register("plain", attention.plain_kernel))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    path = ForwardPath("plain", packed=True, chunked_head=True, trims_last_block=trims)
    return TrainingModule(model, path, build_objective(CrossEntropyLoss()).loss, 16, compiled=False).train()


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("llama", "shared"), ("qwen2", "padded"), ("qwen3", "packed"), ("mistral", "shared"), ("gemma2", "packed")),
        *(("granite", "padded"), ("phi", "shared"), ("gpt2", "packed"), ("gpt_neox", "padded")),
    ],
)
def test_it_gives_the_same_loss_and_gradient(family, layout):
    def results(trims):
        module = module_of(family, trims=trims)
        assert has_token_wise_mlps(module.model)
        loss = module(batch_of(layout, multiple=8)).loss
        return loss, torch.autograd.grad(loss, list(module.model.parameters()))

    torch.testing.assert_close(results(True), results(False), rtol=1e-9, atol=1e-9)


def test_it_saves_exactly_the_mlp_of_the_other_positions_and_only_while_training():
    batch = batch_of("packed")

    def operations(module):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            module(batch)
        return counter.get_total_flops()

    whole, trimmed = module_of("llama", trims=False), module_of("llama", trims=True)
    others = batch.input_ids.numel() - len(batch.positions)
    assert operations(whole) - operations(trimmed) == others * 3 * 2 * 32 * 48 > 0
    assert operations(whole.eval()) == operations(trimmed.eval())


@pytest.mark.parametrize("layout", ["packed", "shared"])
def test_each_predicting_position_is_listed_once_and_they_fill_the_multiple(layout):
    for seed in range(20):
        multiple = random.Random(seed).choice([1, 16, 128])
        batch = batch_of(layout, seed, multiple)
        listed, needed = batch.predicting.tolist(), set(batch.positions.tolist())
        assert listed == sorted(needed | set(listed))
        assert len(listed) == len(needed) + -len(needed) % multiple
        assert listed[-1] < batch.input_ids.numel()


@pytest.mark.parametrize("family", ["opt", "mixtral", "mamba"])
def test_other_families_are_left_whole(family):
    assert not has_token_wise_mlps(make_model(family))


def test_a_compiled_job_takes_another_graph_only_if_it_is_long():
    one_b = 2048 * 8192
    assert [is_worth_trimming(tokens, 0.35, one_b, compiled=True) for tokens in (1e6, 1e8)] == [False, True]
    assert [is_worth_trimming(1e6, share, one_b, compiled=False) for share in (0.01, 0.35)] == [False, True]


@pytest.mark.slow
def test_a_run_trims_by_default_and_answers_prompts_with_the_whole_model(models, data, tmp_path):
    evaluation = {"prompts": ["a"], "sampling": {"max_new_tokens": 6}}
    trimmed, whole = (
        train(tiny_spec(models("llama"), data, evaluation=evaluation, resources=each), tmp_path / str(len(each)))
        for each in ({}, {"trim_last_block": False})
    )
    assert ["trimmed last block" in run.log for run in (trimmed, whole)] == [True, False]
    assert trimmed.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=1e-5)
    assert (trimmed.output / "samples.jsonl").read_text() == (whole.output / "samples.jsonl").read_text()
