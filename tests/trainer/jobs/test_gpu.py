"""The GPU path against the plain loop on the CPU. See docs/performance.md.

With REHEARSE_GPU_TESTS set, a machine with no GPU runs them on its CPU, which checks the tests themselves. They
then compile only if it is set to "compiled".
"""

import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.plain_loop import load_plain, plain_train
from tests.support.rows import merged, read_jsonl, write_jsonl
from tests.support.training import Run, tiny_spec
from tests.trainer.compression.twins import DISTILL, INT3, PUBLISHED, SHARED, plain_start
from tuneyard.core import runs
from tuneyard.core.hardware import visible_gpus
from tuneyard.trainer.forward import kernels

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


@pytest.mark.skipif(not GPUS, reason="these kernels have no form for a CPU")
@pytest.mark.parametrize("name", kernels.GPU_KERNELS)
@pytest.mark.parametrize("key_heads", [8, 2])
def test_each_kernel_equals_the_plain_path(name, key_heads):
    if name == "flash_attn":
        pytest.importorskip("flash_attn")
    config = SimpleNamespace(num_attention_heads=8, num_key_value_heads=key_heads, hidden_size=512, sliding_window=64)
    assert kernels.disagreement(kernels.GPU_KERNELS[name], config, torch.device("cuda"), torch.bfloat16) is None


@pytest.mark.parametrize(
    ("precision", "loss", "resources"),
    [
        ("fp32", {}, {"compile": False, "zero_stage": 2, "offload": True}),
        ("bf16", {}, {"compile": True, "trim_last_block": True}),
        ("bf16", {"type": "gem"}, {"compile": True, "zero_stage": 3, "gradient_checkpointing": True}),
        ("bf16", {}, {"compile": True, "gpus_per_node": 2}),
    ],
    ids=str,
)
def test_a_gpu_run_follows_the_plain_loop(models, rows, data, tmp_path, out, precision, loss, resources):
    if 0 < GPUS < resources.get("gpus_per_node", 1):
        pytest.skip("needs two GPUs")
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
