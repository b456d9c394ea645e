"""Each check passes a sound machine, and reports a fault that is planted in its path."""

import pkgutil
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from tuneyard.core.launch.doctor_checks import CHECKS, PREREQUISITES, CheckRequest
from tuneyard.trainer.doctor import checks, fast_paths
from tuneyard.trainer.doctor.device import check_device
from tuneyard.trainer.doctor.harness import Harness
from tuneyard.trainer.forward import attention

pytestmark = pytest.mark.slow


@pytest.fixture
def harness(tmp_path):
    return Harness.on("cpu", tmp_path)


def run(name, harness):
    return checks.run_check(CheckRequest(check=name, passed=[]), harness)


class _WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: values.clone())
    backward = staticmethod(lambda ctx, upstream: -upstream)


def _spoil(monkeypatch, target, spoil):
    """`spoil` stands in for the function of that name, and is given it first."""
    owner, _, name = target.rpartition(".")
    sound = getattr(pkgutil.resolve_name(owner), name)
    monkeypatch.setattr(target, lambda *arguments, **options: spoil(sound, *arguments, **options))


def _wrong_gradient(sound, *arguments):
    return _WrongGradient.apply(sound(*arguments))


def _across_examples(sound, query, key, value, packing, options):
    as_one = replace(packing, lengths=packing.lengths.sum()[None], boundaries=packing.boundaries[[0, -1]])
    return sound(query, key, value, as_one, options)


def _wrong_head_gradient(sound, head, hidden, *others):
    return sound(head, _WrongGradient.apply(hidden), *others)


def _wrong_recomputation(_sound, function, hidden, *others, use_reentrant, **options):
    return function(_WrongGradient.apply(hidden), *others, **options)


_TRAINER, _HEAD = "tuneyard.trainer", "tuneyard.trainer.objectives.head.ChunkedHead.__call__"
_FAULTS = {
    "packing": (f"{_TRAINER}.forward.kernels.cpu_kernel", _across_examples),
    "padding": (f"{_TRAINER}.forward.attention._attend_padded", lambda sound, *given: sound(*given) * torch.nan),
    "shared prefixes": (
        f"{_TRAINER}.forward.attention._rows",
        lambda sound, tokens, places: sound(tokens, places.roll(1)),
    ),
    "trimmed last block": (f"{_TRAINER}.forward.last_block.TargetsOnly._forward", _wrong_gradient),
    "head: cross-entropy": (_HEAD, _wrong_head_gradient),
    "head: GEM": (_HEAD, _wrong_head_gradient),
    "head: distillation": (_HEAD, _wrong_head_gradient),
    "gradient checkpointing": ("transformers.modeling_utils.checkpoint", _wrong_recomputation),
    "fp8": ("torchao.float8.float8_linear.Float8Linear.forward", _wrong_gradient),
    "4-bit base": (f"{_TRAINER}.building.four_bit._unpack", lambda sound, *given: sound(*given).flip(-1)),
}


def test_each_name_has_its_check():
    assert {check.name for check in CHECKS if check not in PREREQUISITES} == set(checks._CHECKS)


def assert_passes_with_room_to_spare(finding):
    """A limit that rounding could reach would set sound workers aside."""
    error, limit = map(float, re.search(r"error (\S+) \(limit (\S+)\)", finding.detail).groups())
    assert (finding.verdict, error < 0.4 * limit) == ("ok", True), finding


def test_a_sound_path_passes_in_a_gpus_precision(harness):
    harness.dtype = torch.bfloat16
    assert_passes_with_room_to_spare(run("head: GEM", harness))


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "fp8")) for name in _FAULTS])
def test_a_sound_path_passes_and_a_planted_fault_is_found(harness, monkeypatch, name):
    assert_passes_with_room_to_spare(run(name, harness))
    _spoil(monkeypatch, *_FAULTS[name])
    found = run(name, harness)
    assert (found.verdict, found.stops_training) == ("failed", True), found
    assert "differs from the plain path's" in found.detail


def test_a_wrong_attention_kernel_fails_but_leaves_jobs_another(harness):
    assert fast_paths.compare_kernel(harness, "sound", attention.plain_kernel).verdict == "ok"
    found = fast_paths.compare_kernel(harness, "wrong", partial(_wrong_gradient, attention.plain_kernel))
    assert (found.verdict, found.stops_training) == ("failed", False)
    assert run("attention: torch", harness).verdict == "skipped"


def test_a_compiler_that_is_wrong_or_does_nothing_is_found(harness, monkeypatch):
    def miscompile(graph, _inputs):
        return lambda *inputs: [1.01 * each for each in graph(*inputs)]

    compile_ = torch.compile
    assert run("compiled blocks", harness).verdict == "skipped"
    try:
        for backend, verdict in (("eager", "ok"), (miscompile, "failed")):
            monkeypatch.setattr(torch, "compile", partial(compile_, backend=backend))
            torch.compiler.reset()
            assert run("compiler", harness).verdict == verdict
    finally:
        torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function: function)
    assert "nothing was compiled" in run("compiler", harness).detail


def test_miscompiled_blocks_are_found(harness, monkeypatch):
    def miscompile(function, **_):
        is_block = isinstance(getattr(function, "__self__", None), torch.nn.Module)
        return (lambda *given, **named: _WrongGradient.apply(function(*given, **named))) if is_block else function

    monkeypatch.setattr(torch, "compile", miscompile)
    assert checks.run_check(CheckRequest(check="compiled blocks", passed=["compiler"]), harness).verdict == "failed"


def test_a_device_that_multiplies_wrongly_is_found(monkeypatch):
    assert check_device("cpu", 0).verdict == "ok"
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, right: left.mm(right) + left.is_floating_point())
    assert check_device("cpu", 0).stops_training
