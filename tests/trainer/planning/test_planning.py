"""A model's size, the `auto` choices, and what is tried after running out of memory."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tests.support.models import make_model
from tuneyard.core.errors import Work
from tuneyard.core.spec import Resources
from tuneyard.trainer.modeling.config import Heads
from tuneyard.trainer.planning.budget import MemoryBudget, need_of
from tuneyard.trainer.planning.gpus import CARDS, identify
from tuneyard.trainer.planning.memory import GIB, Workload, estimate_host_memory, estimate_memory
from tuneyard.trainer.planning.planning import ADJUSTABLE, all_plans, departs_from, on_auto, plan_execution
from tuneyard.trainer.planning.remedies import remedies
from tuneyard.trainer.planning.size import ModelSize, _size

H100 = MemoryBudget(CARDS["H100"].memory_mib << 20)
ONE_PLAN = {"gradient_checkpointing": False, "micro_batch_tokens": 4096}


def llama(layers, width, mlp, *, tied=False):
    heads, embedding = Heads(32, 8, width // 32, width // 32), (128_256 * width,)
    blocks = (width * width, width * width // 4, width * width // 4, width * width, *[width * mlp] * 3) * layers
    trained = embedding + blocks + (() if tied else embedding)
    shape = (layers, width, mlp, heads, 128_256)
    return ModelSize(sum(trained), trained, (), *shape, 2, sum(blocks), sum(blocks), trains_head=True)


def with_lora(size, *, four_bit=False):
    adapters = (size.in_blocks // 200 // size.layers,) * size.layers
    frozen = size.trained[:1] * 2 if four_bit else size.trained
    return replace(size, trained=adapters, frozen=frozen, trains_head=False, four_bit=size.in_blocks * four_bit)


ONE_B, EIGHT_B, SEVENTY_B = llama(16, 2048, 8192, tied=True), llama(32, 4096, 14_336), llama(80, 8192, 28_672)


def job(size, ranks=1, longest=4096, share_tokens=50_000):
    return Workload(size, ranks, 2, longest, max(share_tokens, longest))


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        (job(ONE_B), (1, "none", False)),
        (job(ONE_B, ranks=8), (2, "none", False)),
        (job(ONE_B, longest=65_536), (1, "none", True)),
        (job(with_lora(EIGHT_B)), (1, "none", False)),
        (job(EIGHT_B, ranks=8), (2, "none", False)),
        (job(EIGHT_B), (2, "optimizer", False)),
        (job(with_lora(SEVENTY_B), ranks=8), (3, "none", True)),
        (job(with_lora(SEVENTY_B, four_bit=True)), (1, "none", True)),
    ],
)
def test_auto_gives_up_speed_only_to_fit_80_gigabytes(described, expected):
    chosen = plan_execution(Resources(gpus_per_node=described.ranks), described, H100)
    assert (chosen.zero_stage, chosen.offload, chosen.gradient_checkpointing) == expected
    assert H100.fits(chosen, described)


@pytest.mark.parametrize(
    ("ranks", "longest", "expected"),
    [
        (8, 65_536, (1, False, False)),
        (8, 500_000, (8, False, False)),
        (8, 2_000_000, (8, True, True)),
    ],
)
def test_auto_splits_and_tiles_an_example_only_as_far_as_it_needs(ranks, longest, expected):
    described = job(EIGHT_B, ranks, longest)
    chosen = plan_execution(Resources(gpus_per_node=ranks), described, H100)
    assert (chosen.sequence_parallel, chosen.tiled_mlp, chosen.offload_activations) == expected
    assert H100.fits(chosen, described)
    assert chosen.compile is not chosen.tiled_mlp


def test_a_model_that_cannot_be_split_takes_the_other_steps():
    chosen = plan_execution(Resources(gpus_per_node=8), replace(job(EIGHT_B, 8, 200_000), can_split=False), H100)
    assert (chosen.sequence_parallel, chosen.tiled_mlp, chosen.offload_activations) == (1, True, True)


def test_a_group_stays_within_a_node_while_anything_else_helps():
    described = replace(job(EIGHT_B, 16, 1_500_000), nodes=2)
    chosen = plan_execution(Resources(gpus_per_node=8, nodes=2), described, H100)
    assert (chosen.sequence_parallel, chosen.offload_activations) == (8, True)


def test_a_micro_batch_is_as_large_as_fits_and_no_larger_than_a_step_can_fill():
    chosen = plan_execution(Resources(), job(ONE_B), H100)
    assert not H100.fits(replace(chosen, micro_batch_tokens=chosen.micro_batch_tokens * 3 // 2), job(ONE_B))
    assert plan_execution(Resources(), job(ONE_B, share_tokens=7000), H100).micro_batch_tokens == 8192


sizes = st.sampled_from([ONE_B, EIGHT_B, with_lora(EIGHT_B), replace(ONE_B, can_recompute=False)])
rooms = st.builds(MemoryBudget, st.none() | st.integers(8 * GIB, 200 * GIB), st.integers(8 * GIB, 400 * GIB))
choices = st.fixed_dictionaries(
    {},
    optional={
        "zero_stage": st.integers(1, 3),
        "offload": st.sampled_from(["none", "optimizer", True, False]),
        "gradient_checkpointing": st.booleans(),
        "micro_batch_tokens": st.integers(1, 99_999),
    },
)


@settings(max_examples=50)
@given(sizes, st.sampled_from([1, 2, 8]), rooms, choices)
def test_a_plan_is_what_was_asked_for_and_fits_wherever_either_is_possible(size, ranks, budget, wanted):
    resources, described = Resources(gpus_per_node=ranks, **wanted), job(size, ranks)
    chosen = plan_execution(resources, described, budget)
    as_asked, every = (all_plans(each, described, on_gpu=budget.on_gpu) for each in (resources, on_auto(resources)))
    if any(budget.might_fit(plan, described) for plan in as_asked):
        assert not departs_from(resources, chosen)
        assert chosen.zero_stage == wanted.get("zero_stage", chosen.zero_stage)
    assert budget.might_fit(chosen, described) == any(budget.might_fit(plan, described) for plan in as_asked + every)
    assert budget.fits(chosen, described) or not any(budget.fits(plan, described) for plan in as_asked)
    assert min(estimate_memory(chosen, described)) >= 0


@pytest.mark.parametrize(("host", "pinned", "fits"), [(400, True, True), (156, False, True), (140, False, False)])
def test_offload_gives_up_pinning_to_fit_the_host_and_is_tried_where_it_is_in_doubt(host, pinned, fits):
    budget = replace(H100, host=host * GIB)
    chosen = plan_execution(Resources(), job(EIGHT_B), budget)
    assert (chosen.offload, chosen.pinned, budget.fits(chosen, job(EIGHT_B))) == ("optimizer", pinned, fits)
    assert budget.might_fit(chosen, job(EIGHT_B))


def test_checkpoints_get_the_host_memory_that_is_spare():
    described = job(EIGHT_B, ranks=8)
    ample, scarce = (
        plan_execution(Resources(gpus_per_node=8), described, replace(H100, host=n * GIB)) for n in (256, 64)
    )
    assert ample.staging_bytes >= described.checkpoint_bytes > scarce.staging_bytes > 2 * GIB
    assert need_of(scarce, described).host < 0.9 * 64 * GIB


@pytest.mark.parametrize(("stage", "offload", "expected"), [(2, "optimizer", 18), (3, "optimizer", 20), (3, "all", 22)])
def test_offloads_bytes_per_parameter_and_what_pinning_adds(stage, offload, expected):
    described = job(llama(40, 4096, 14_336))  # Just over a power of two.
    plan, _ = all_plans(Resources(zero_stage=stage, offload=offload, **ONE_PLAN), described, on_gpu=True)
    pinned, pageable = (
        estimate_host_memory(each, described).offloaded / described.size.parameters
        for each in (plan, replace(plan, pinned=False, on_gpu=False))
    )
    assert pageable == pytest.approx(expected, abs=0.15)
    assert pinned > pageable + 3


def test_on_a_cpu_auto_shrinks_to_fit_and_never_offloads():
    described = job(ONE_B.with_values_of(4), longest=200)
    ample, scarce = (plan_execution(Resources(), described, MemoryBudget(None, host * GIB)) for host in (math.inf, 27))
    assert (ample.zero_stage, ample.gradient_checkpointing) == (1, False)
    assert (MemoryBudget(None, 27 * GIB).fits(scarce, described), scarce != ample, scarce.offload) == (
        True,
        True,
        "none",
    )


def ladder(described, budget, work, **resources):
    """What each restart changes, if the run keeps running out in that work."""
    wanted, steps = Resources(gpus_per_node=described.ranks, **resources), []
    while True:
        planned = remedies(wanted, plan_execution(wanted, described, budget), described, budget)
        assert not steps or planned.used == wanted, "a restart takes what it is given"
        if (wanted := planned.smaller.get(work)) is None:
            return steps
        assert Resources.model_validate(wanted.model_dump()) == wanted
        steps.append({key: new for key in ADJUSTABLE if (new := getattr(wanted, key)) != getattr(planned.used, key)})
        assert len(steps) < 20


TO_1024, TO_256 = {"micro_batch_tokens": 1024}, {"micro_batch_tokens": 256}
RECOMPUTE, STAGE_3 = {"gradient_checkpointing": True}, {"zero_stage": 3}
OFFLOAD_AT_2, OFFLOAD_ALL = {"zero_stage": 2, "offload": "optimizer"}, {"offload": "all"}


@pytest.mark.parametrize(
    ("size", "host", "work", "expected"),
    [
        (EIGHT_B, 999, Work.FORWARD_BACKWARD, [TO_1024, RECOMPUTE, STAGE_3, OFFLOAD_AT_2, STAGE_3, OFFLOAD_ALL]),
        (EIGHT_B, 48, Work.FORWARD_BACKWARD, [TO_1024, RECOMPUTE, STAGE_3]),
        (replace(EIGHT_B, can_recompute=False), 48, Work.FORWARD_BACKWARD, [TO_1024]),
        (EIGHT_B, 48, Work.OPTIMIZER_STEP, [STAGE_3]),
        (EIGHT_B, 48, Work.EVALUATION, [TO_1024, TO_256, STAGE_3]),
        (EIGHT_B, 48, Work.SAMPLING, [STAGE_3]),
        (EIGHT_B, 48, Work.LOADING, [STAGE_3]),
        (EIGHT_B, 999, Work.GENERATION, []),
    ],
)
def test_a_restart_takes_only_steps_that_help_the_work_and_that_the_model_and_host_allow(size, host, work, expected):
    budget = replace(H100, host=host * GIB)
    assert ladder(job(size, ranks=8, longest=1024), budget, work, micro_batch_tokens=4096) == expected


def test_restarts_split_a_long_example_ever_further():
    steps = ladder(job(EIGHT_B, ranks=8, longest=65_536), H100, Work.FORWARD_BACKWARD)
    assert [step["sequence_parallel"] for step in steps if "sequence_parallel" in step] == [2, 4, 8]


def test_offloading_an_adapters_optimizer_is_not_worth_a_restart():
    assert ladder(job(replace(with_lora(EIGHT_B), trained=(1 << 20,))), H100, Work.LOADING) == [STAGE_3 | OFFLOAD_ALL]


@settings(max_examples=30)
@given(sizes, st.sampled_from([1, 2, 8]), rooms, choices, st.sampled_from(Work))
def test_every_step_changes_something_and_the_ladder_ends(size, ranks, budget, wanted, work):
    assert all(ladder(job(size, ranks), budget, work, **wanted))


def test_a_model_without_gradient_checkpointing_is_planned_without_it():
    described = job(replace(ONE_B, can_recompute=False), longest=65_536)
    for wanted in (Resources(), Resources(gradient_checkpointing=True)):
        assert not plan_execution(wanted, described, H100).gradient_checkpointing


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_count_of_operations_is_pytorchs(family, frozen):
    model, tokens = make_model(family, hidden_size=128, intermediate_size=256).requires_grad_(not frozen), 24
    embedded = torch.randn(1, tokens, 128, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=embedded).logits.sum().backward()
    # Eager attention scores every pair, even those that it masks. Norms and biases are the rest.
    assert _size(model).operations(tokens, tokens, tokens**2) == pytest.approx(counter.get_total_flops(), rel=0.015)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("4090", "RTX-4090"),
        ("a10g", "A10G"),
        ("L40", None),
    ],
)
def test_a_gpu_is_known_by_the_drivers_name_or_a_persons(name, key):
    assert identify(name) == key


@pytest.mark.parametrize(("group", "share", "tokens"), [(0, "auto", 1024), (1500, "auto", 2048), (9000, False, 1024)])
def test_a_cpus_micro_batch_grows_to_hold_a_chats_examples(group, share, tokens):
    described = replace(job(ONE_B), group_tokens=group)
    assert all_plans(Resources(share_prefixes=share), described, on_gpu=False)[0].micro_batch_tokens == tokens
