"""The GPU path against the plain loop on the CPU. See docs/performance.md.

With REHEARSE_GPU_TESTS set, a machine with no GPU runs them on its CPU, which checks the tests themselves. They
then compile only if it is set to "compiled".
"""

import json
import math
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.plain_loop import load_plain, plain_train
from tests.support.plain_preferences import plain_preference_run, rows_for
from tests.support.rows import merged, read_jsonl, write_jsonl
from tests.support.training import Run, tiny_spec
from tests.trainer.compression.twins import DISTILL, INT3, PUBLISHED, SHARED, plain_start
from tests.trainer.objectives.grpo import test_runs as grpo
from tuneyard.core import runs
from tuneyard.core.hardware import visible_gpus

pytestmark = [pytest.mark.gpu(rehearsable=True), pytest.mark.slow]
GPUS = len(visible_gpus())


def train_on_gpu(spec, tmp_path, out, warned=()):
    if not GPUS and os.environ["REHEARSE_GPU_TESTS"] != "compiled":
        spec = merged(spec, {"resources": {"compile": False}})
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    command = [sys.executable, "-m", "tuneyard", "train", "--json", tmp_path / "spec.json", "--output", out]
    environment = os.environ | {"TUNEYARD_CACHE": str(tmp_path.parent / "gpu-cache")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    run = Run(out, None)
    # A run whose fast path fails goes on without it, and would follow the plain loop all the better.
    assert {each["code"] for each in json.loads(done.stdout)["warnings"]} - {"slow_network"} == set(warned), run.log
    assert (" x cuda" in run.log) == bool(GPUS)
    is_compiled = spec.get("resources", {}).get("compile", bool(GPUS))
    assert set(re.findall("compiled blocks|not compiled", run.log)) == {
        "compiled blocks" if is_compiled else "not compiled"
    }
    return run


@pytest.mark.parametrize(
    ("precision", "loss", "resources"),
    [
        ("fp32", {}, {"compile": False, "zero_stage": 2, "offload": True}),
        ("bf16", {}, {"compile": False, "zero_stage": 3, "offload": "all"}),
        (
            "bf16",
            {},
            {"compile": False, "gradient_checkpointing": True, "tiled_mlp": True, "offload_activations": True},
        ),
        ("bf16", {}, {"compile": True, "trim_last_block": True}),
        ("bf16", {"type": "gem"}, {"compile": True, "zero_stage": 3, "gradient_checkpointing": True}),
        ("bf16", {}, {"compile": True, "gpus_per_node": 2}),
        ("bf16", {}, {"compile": True, "attention": "triton", "gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_a_gpu_run_follows_the_plain_loop(models, rows, data, tmp_path, out, precision, loss, resources):
    if 0 < GPUS < resources.get("gpus_per_node", 1):
        pytest.skip("needs two GPUs")
    if "attention" in resources and not any(re.search("H[12]00", gpu.model) for gpu in visible_gpus()):
        pytest.skip("needs an H100 or H200")
    base = models("llama", head_dim=32)
    spec = tiny_spec(
        base, data, loss=loss, training={"precision": precision}, resources=resources | {"micro_batch_tokens": 48}
    )
    spec["evaluation"] = {"prompts": ["a"], "sampling": {"max_new_tokens": 4}}
    run, history = train_on_gpu(spec, tmp_path, out), plain_train(load_plain(base), rows, spec)
    assert ("plain attention kernel" in run.log) == (precision == "fp32" or not GPUS)
    for name in ("loss", "grad_norm"):
        assert run.column(name) == pytest.approx(history[name], rel=1e-4 if precision == "fp32" else 3e-2)


def test_fp8_with_shared_prefixes_follows_the_plain_loop(models, rows, tmp_path, out):
    rows = [{"input_ids": [*range(30, 50), *row["input_ids"]], "labels": [-100] * 20 + row["labels"]} for row in rows]
    base, data = models("llama", head_dim=32), write_jsonl(tmp_path / "train.jsonl", rows)
    spec = tiny_spec(base, data, training={"precision": "fp8"}, resources={"compile": True})
    run, history = train_on_gpu(spec, tmp_path, out), plain_train(load_plain(base), rows, spec)
    assert "with shared prefixes" in run.log
    assert "14 of 14 linear layers multiply in fp8." in run.log
    assert ("emulates" in run.log) == (not GPUS)
    for name, rounding in (("loss", 3e-2), ("grad_norm", 8e-2)):
        assert run.column(name) == pytest.approx(history[name], rel=rounding)


@pytest.mark.parametrize(
    ("adapter", "resources"),
    [(None, {"zero_stage": 2, "offload": True}), ({}, {"zero_stage": 3}), ({"base_bits": 4}, {})],
    ids=str,
)
def test_a_gpu_run_evaluates_and_resumes(models, data, held_out, tmp_path, out, adapter, resources):
    spec = tiny_spec(
        models("llama", head_dim=32), data, adapter=adapter, resources=resources, checkpoint={"every_steps": 2}
    )
    spec["data"]["eval"] = str(held_out)

    def curves():
        run = train_on_gpu(spec, tmp_path, out)
        return run.column("loss") + run.column("grad_norm") + run.column("eval_loss", "eval")

    unbroken = curves()
    shutil.rmtree(out / "checkpoints/step-000004")
    assert curves() == pytest.approx(unbroken, rel=2e-3)
    assert "Resuming after step 2" in Run(out, None).log


@pytest.mark.parametrize(
    ("compression", "precision"),
    [(INT3, "fp32"), (SHARED, "bf16"), (INT3 | PUBLISHED, "fp32"), (SHARED | PUBLISHED | {"reduction": 0.4}, "bf16")],
    ids=["gptq", "weighted", "clip", "basis"],
)
def test_a_gpu_run_generates_calibrates_and_distils(models, data, tmp_path, out, compression, precision):
    base = models("llama", head_dim=32)
    spec = tiny_spec(base, data, compression=compression, loss=DISTILL, training={"precision": precision})
    spec["data"]["from_teacher"] = {"max_new_tokens": 30}
    run = train_on_gpu(spec, tmp_path, out, warned=["rows_cut"])  # A random teacher seldom ends an answer.
    written = read_jsonl(out / runs.TEACHER_DATA)
    history = plain_train(plain_start(spec, written, out), written, spec, teacher=load_plain(base))
    assert run.column("loss") == pytest.approx(history["loss"], rel=1e-2 if precision == "fp32" else 5e-2)


@pytest.mark.parametrize(("loss", "precision", "compiles"), [("dpo", "bf16", True), ("kto", "fp32", False)])
def test_a_gpu_run_learns_from_preferences_as_the_plain_loop_does(models, tmp_path, out, loss, precision, compiles):
    base, rows = models("llama", head_dim=32), rows_for({"type": loss}, 16, 0)
    spec = tiny_spec(base, write_jsonl(tmp_path / "train.jsonl", rows), loss={"type": loss})
    spec = merged(spec, {"training": {"precision": precision}, "resources": {"compile": compiles}})
    run, (history, _) = train_on_gpu(spec, tmp_path, out), plain_preference_run(load_plain(base), rows, spec)
    assert run.column("loss")[0] == pytest.approx(math.log(2) if loss == "dpo" else 0.5, rel=1e-3)
    for name in ("loss", "grad_norm"):
        assert run.column(name) == pytest.approx(history[name], rel=1e-3 if precision == "fp32" else 5e-2)


def test_a_gpu_run_samples_and_learns_from_rewards_as_the_plain_loop_does(models, tmp_path, out):
    loss = {"type": "grpo", "rewards": grpo.REWARDS, "group_size": 3, "max_new_tokens": 6}
    base, data = models("llama", eos_token_id=grpo.STOPS), write_jsonl(tmp_path / "train.jsonl", grpo.ROWS)
    spec = tiny_spec(base, data, loss=loss, training={"batch_size": 3, "precision": "fp32"})
    spec["resources"] = {"compile": False}
    grpo.assert_equals_plain_loop(train_on_gpu(spec, tmp_path, out), spec)
