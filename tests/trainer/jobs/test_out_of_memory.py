"""Refusing what cannot fit, and telling what ran out."""

import errno
import os
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

from tests.support.models import VOCABULARY, make_model
from tests.support.rows import write_jsonl
from tests.support.training import tiny_spec, train
from tuneyard.core.errors import RunError, Shortage, Work
from tuneyard.core.hardware import Machine
from tuneyard.core.runs import RunRequest
from tuneyard.core.settings import CacheSettings
from tuneyard.core.spec import Stage
from tuneyard.core.spec.parsing import parse_spec
from tuneyard.trainer.generation.decoding import Request, SeededDraws
from tuneyard.trainer.generation.generator import Generator
from tuneyard.trainer.jobs.train.prepare import fit_check_of, prepare_run
from tuneyard.trainer.planning.forecast import forecast
from tuneyard.trainer.runtime.failures import describe_failure, doing
from tuneyard.trainer.runtime.reporting import Reporter


def h100(host_gib):
    return Machine(gpu="NVIDIA H100 80GB HBM3", gpu_memory_mib=81_559, host_memory_mib=host_gib << 10)


T4 = Machine(gpu="Tesla T4", gpu_memory_mib=15_360, host_memory_mib=24 << 10)


@pytest.fixture
def prepare(models, data, tmp_path):
    """An 8B model, whose weights cannot be read."""
    base = shutil.copytree(models("llama"), tmp_path / "base")
    (base / "model.safetensors").write_text("not weights")
    LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8).save_pretrained(base)

    def run(*machines, **changes):
        request = RunRequest(
            stage=Stage.PREPARE,
            spec=parse_spec(tiny_spec(base, data, **changes)),
            output=tmp_path,
            locations={str(path): path for path in (base, data, tmp_path / "long.jsonl")},
            cache=CacheSettings(folder=tmp_path / "cache", cores=1),
            machines=list(machines),
        )
        with Path(os.devnull).open("wb") as events:
            return prepare_run(request, Reporter(events.fileno(), is_main=False), precision=None, writes=True)

    return run


def test_preparation_names_the_machines_that_are_too_small_and_refuses_if_all_are(prepare):
    assert prepare(h100(48), h100(256), T4).too_small == [h100(48), T4]
    assert prepare(h100(48), T4, adapter={}).too_small == [T4]  # Without bf16, its host cannot hold the model.
    assert prepare().too_small == []
    with pytest.raises(RunError, match=r"No plan fits 1 x NVIDIA H100.* 48 GiB.* would fit: LoRA") as refusal:
        prepare(T4, h100(48))
    assert (refusal.value.code, Shortage.reported_in(refusal.value.failure)) == ("out_of_memory", None)


def test_calibration_needs_the_whole_model_on_a_gpu_and_no_optimizer(prepare):
    small = Machine(gpu="NVIDIA GeForce RTX 3060", gpu_memory_mib=12_288, host_memory_mib=48 << 10)
    only_compress = {"compression": {"type": "quantize"}, "training": {"max_steps": 0}}
    assert prepare(h100(48), small, **only_compress).too_small == [small]


@pytest.mark.parametrize(("kind", "short_gib"), [("quantize", 17.5), ("basis_sharing", 20)])
def test_an_8b_model_calibrates_on_one_h100_and_a_refusal_names_what_would_fit(prepare, tmp_path, kind, short_gib):
    rows = write_jsonl(tmp_path / "long.jsonl", [{"input_ids": [row, *[5] * 2047]} for row in range(256)])
    changes = {"compression": {"type": kind, "calibration": {"data": str(rows)}}, "training": {"max_steps": 0}}
    lines = forecast(fit_check_of(prepare(**changes)), "H100", 48)
    least = float(re.search(r"Calibration takes ([\d.]+) GiB a GPU", "\n".join(lines))[1])
    assert (short_gib < least < 30, "unlikely" in str(lines)) == (True, False)
    if kind == "quantize":
        with pytest.raises(RunError, match=r"on each GPU, which has 17.5.* No single change"):
            prepare(T4.model_copy(update={"gpu_memory_mib": int(short_gib * 1024)}), **changes)


def _allocate_too_much(*_, **__):
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("error", "of_gpu"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (MemoryError(), False),
        (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), False),
    ],
)
def test_a_shortage_names_the_memory_and_the_innermost_work(error, of_gpu):
    assert Shortage.reported_in(describe_failure(error)) == Shortage(of_gpu)
    with pytest.raises(RunError) as raised, doing(Work.GENERATION), doing(Work.LOADING):
        raise error
    assert Shortage.reported_in(describe_failure(raised.value)) == Shortage(of_gpu, Work.LOADING)


def _run_out_in(method):
    from transformers import GenerationMixin

    setattr({"step": torch.optim.AdamW, "generate": GenerationMixin}[method], method, _allocate_too_much)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "work"), [("step", Work.OPTIMIZER_STEP), ("generate", Work.SAMPLING)])
def test_a_run_reports_the_work_in_which_it_ran_out(models, data, out, method, work):
    spec = tiny_spec(models("llama"), data, evaluation={"prompts": ["a"], "sampling": {"max_new_tokens": 1}})
    run = train(spec, out, before=partial(_run_out_in, method), must_finish=False)
    assert Shortage.reported_in(run.failure) == Shortage(False, work)


def test_the_teacher_halves_its_batch_and_writes_the_same():
    model, most, batches = make_model("llama").eval(), [9], []
    requests = [Request([5 + index] * (1 + index % 3), 4, [index]) for index in range(9)]

    def hold_at_most(_module, arguments):
        batches.append(len(arguments[0]))
        if batches[-1] > most[0]:
            _allocate_too_much()

    def written():
        return Generator(model, SeededDraws(0.7, 1, VOCABULARY)).generate(requests, lambda _: None)

    model.generation_config.eos_token_id = 0
    model.get_input_embeddings().register_forward_pre_hook(hold_at_most)
    together = written()
    most[0], batches[:] = 3, []
    assert (written(), [size for size in batches if size > 3]) == (together, [9, 4])
    most[0] = 0
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        written()
