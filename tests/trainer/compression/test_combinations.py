"""Every loss, weighting, adapter and compression together: each equals the plain loop, or is refused."""

import itertools

import pytest

from tests.support.grids import full, pairwise
from tests.support.training import tiny_spec, train
from tests.trainer.compression.twins import DISTILL, INT3, LORA, SHARED, assert_equals_plain_twin, twin_spec
from tuneyard.core.spec.parsing import SpecError, parse_spec

COMPRESSIONS = {"none": None, "quantize": INT3, "basis_sharing": SHARED}
LOSSES = {
    "cross_entropy": {"type": "cross_entropy"},
    "gem": {"type": "gem"},
    "cakld": DISTILL,
    "tlsd": {"type": "distill", "divergence": "tlsd"},
}
CELLS = list(itertools.product(COMPRESSIONS, LOSSES, ("default", "sequence"), ("full", "lora")))


def refusal(compression, loss, weighting, _):
    if (loss, weighting) == ("tlsd", "sequence"):
        return "loss.weighting: .* already make each example count the same"
    if compression == "none" and loss in ("cakld", "tlsd"):
        return "loss.teacher: .* its own teacher"
    return None


def spec_of(model, data, compression, loss, weighting, adapter):
    options = LOSSES[loss] | ({} if weighting == "default" else {"weighting": weighting})
    adapter = LORA if adapter == "lora" else None
    return twin_spec(model, data, compression=COMPRESSIONS[compression], loss=options, adapter=adapter)


@pytest.mark.parametrize("cell", [cell for cell in CELLS if refusal(*cell)], ids="-".join)
def test_a_cell_that_cannot_work_is_refused_with_the_reason(cell):
    with pytest.raises(SpecError, match=refusal(*cell)):
        parse_spec(spec_of("model", "data", *cell))


def test_adapter_dropout_cannot_pass_through_a_quantizer():
    with pytest.raises(SpecError, match=r"adapter\.dropout: .* as one weight"):
        parse_spec(tiny_spec("model", "data", compression=INT3, adapter={"dropout": 0.1}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compression", "loss", "weighting", "adapter"),
    pairwise(cell for cell in CELLS if cell[0] != "none" and not refusal(*cell)),
)
def test_a_cell_equals_the_plain_loop(models, rows, data, out, compression, loss, weighting, adapter):
    spec = spec_of(models("llama"), data, compression, loss, weighting, adapter)
    assert_equals_plain_twin(train(spec, out), spec, rows)


def _hardware():
    stages = [{"gpus_per_node": 2, "zero_stage": stage} for stage in (1, 2, 3)]
    # With the two below, each method meets each stage and each way to train.
    usual = [
        ("quantize", "lora", 0),
        ("quantize", "full", 2),
        ("basis_sharing", "full", 0),
        ("basis_sharing", "lora", 1),
    ]
    for compression, adapter, number in itertools.product(("quantize", "basis_sharing"), ("full", "lora"), range(3)):
        cell = (compression, adapter, stages[number])
        yield cell if (compression, adapter, number) in usual else full(*cell)
    all_offloaded = {"gpus_per_node": 3, "zero_stage": 3, "gradient_checkpointing": True, "offload": "all"}
    optimizer_offloaded = {"gpus_per_node": 2, "zero_stage": 2, "gradient_checkpointing": True, "offload": "optimizer"}
    yield "quantize", "full", optimizer_offloaded
    yield "basis_sharing", "full", all_offloaded
    yield full("quantize", "full", all_offloaded)
    yield full("basis_sharing", "full", optimizer_offloaded)


@pytest.mark.slow
@pytest.mark.parametrize(("compression", "adapter", "resources"), list(_hardware()), ids=str)
def test_ranks_and_stages_change_nothing(models, rows, data, out, compression, adapter, resources):
    spec = spec_of(models("llama"), data, compression, "cakld", "default", adapter)
    run = train(spec | {"resources": resources | {"micro_batch_tokens": 48}}, out)
    assert_equals_plain_twin(run, spec, rows)
    assert "Path: packed, plain attention kernel, chunked head" in run.log
    assert "The teacher's path: packed, plain attention kernel, chunked head" in run.log
