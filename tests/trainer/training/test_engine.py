"""What DeepSpeed does on real ranks: the precision of its sums, and the memory that it allocates."""

import json
import os
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.allocations import Allocations
from tests.support.grids import full
from tests.support.training import tiny_spec, train
from tuneyard.core import runs
from tuneyard.trainer.checkpoints.format import Checkpoint

pytestmark = pytest.mark.slow


def first_gradients(model, data, out, **resources):
    """With no momentum and no clipping, the first moment is the gradient. Each example is a micro-batch."""
    training = {"precision": "bf16", "batch_size": 4, "max_steps": 1, "betas": [0, 0.9], "max_grad_norm": 0}
    train(tiny_spec(model, data, training=training, resources={"micro_batch_tokens": 1} | resources), out)
    checkpoint = Checkpoint.open(runs.checkpoint_folder(out, 1))
    return torch.cat([checkpoint.read(name, "exp_avg").flatten() for name in checkpoint.manifest.shapes])


@pytest.fixture(scope="module")
def gradients_of_one_rank(models, data, tmp_path_factory):
    return first_gradients(models("qwen3"), data, tmp_path_factory.mktemp("one") / "out", zero_stage=2)


@pytest.mark.parametrize(("ranks", "stage"), [full(1, 1), (2, 1), (2, 2), (2, 3)])
def test_bf16_gradients_are_summed_in_fp32(models, data, out, gradients_of_one_rank, ranks, stage):
    gradients = first_gradients(models("qwen3"), data, out, gpus_per_node=ranks, zero_stage=stage)
    assert (gradients != gradients.bfloat16()).float().mean() > 0.5
    # A sum in bf16 is off by about 2e-3.
    assert (gradients - gradients_of_one_rank).norm() < 1e-6 * gradients.norm()


def _measure_the_second_step(report):
    from tuneyard.trainer.jobs.train import settling
    from tuneyard.trainer.planning.memory import estimate_host_memory, estimate_memory
    from tuneyard.trainer.training.engine import Engine

    allocations, figures, plan, step = Allocations(), {}, settling.plan_execution, Engine.step

    def plan_as_for_a_large_model(wanted, job, budget):
        execution = replace(plan(wanted, job, budget), bucket=1 << 17)
        memory = estimate_memory(execution, job)
        held = memory.resident + estimate_host_memory(execution, job).offloaded / job.ranks
        figures.update(parameters=job.size.parameters, estimated=[held + memory.activations, held + memory.step])
        allocations.__enter__()
        return execution

    def measured_step(self, learning_rate):
        is_second, before = "measured" in figures, allocations.take_peak()
        norm = step(self, learning_rate)
        figures["measured"] = [before, allocations.take_peak()]
        if is_second:
            if os.environ["RANK"] == "0":
                report.write_text(json.dumps(figures))
            self.ranks.wait()
            os._exit(0)
        return norm

    settling.plan_execution, Engine.step = plan_as_for_a_large_model, measured_step


@pytest.mark.parametrize(
    ("ranks", "stage", "offload"),
    [(1, 1, "none"), full(2, 2, "none"), (2, 3, "none"), (1, 2, "optimizer"), full(1, 3, "all")],
)
def test_the_bytes_per_parameter_are_those_of_the_estimate(models, data, out, ranks, stage, offload):
    """On a CPU the device is the host, so this is their sum."""
    model = models("llama", hidden_size=384, intermediate_size=384)
    resources = {"gpus_per_node": ranks, "zero_stage": stage, "offload": offload}
    spec = tiny_spec(model, data, training={"precision": "bf16", "batch_size": ranks}, resources=resources)
    report = out.parent / "figures.json"
    run = train(spec, out, before=partial(_measure_the_second_step, report), must_finish=False)
    assert report.exists(), run.log
    figures = json.loads(report.read_text())
    estimated, measured = ([size / figures["parameters"] for size in figures[key]] for key in ("estimated", "measured"))
    assert estimated[0] == pytest.approx(measured[0], rel=0.12), "in a micro-batch"
    assert estimated[1] == pytest.approx(measured[1], rel=0.04), "in the optimizer step"


def _leave_a_weight_out_of_the_second_step(is_lean):
    from tuneyard.trainer.training import engine

    step = engine.Engine.step

    def step_then_switch(self, learning_rate):
        norm, weight = step(self, learning_rate), self.module.model.model.norm.weight
        weight.requires_grad_(not weight.requires_grad)
        return norm

    engine.Engine.step = step_then_switch
    if not is_lean:
        engine.LeanBf16Optimizer = engine.BF16_Optimizer


@pytest.mark.parametrize(("ranks", "limit"), [(1, 1.0), full(2, 1.0), full(1, 0)])
def test_stage_1_in_bf16_takes_the_steps_of_deepspeeds_own_optimizer(models, data, tmp_path, ranks, limit):
    training = {"precision": "bf16", "max_grad_norm": limit, "max_steps": 3}
    resources = {"gpus_per_node": ranks, "zero_stage": 1, "micro_batch_tokens": 48}
    spec = tiny_spec(models("llama"), data, training=training, resources=resources)
    lean, own = (
        train(spec, tmp_path / str(is_lean), before=partial(_leave_a_weight_out_of_the_second_step, is_lean))
        for is_lean in (True, False)
    )
    assert min(own.column("grad_norm")) > 1
    assert lean.column("grad_norm") == pytest.approx(own.column("grad_norm"), rel=1e-4)
    ours, theirs = (Checkpoint.open(runs.checkpoint_folder(run.output, 3)) for run in (lean, own))
    for name in theirs.manifest.shapes:
        wanted = theirs.read(name, "exp_avg")
        assert (ours.read(name, "exp_avg") - wanted).norm() <= 1e-3 * wanted.norm(), name
