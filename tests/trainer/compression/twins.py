"""Holding a run with compression or a teacher to the plain loop."""

import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import tuneyard.models  # noqa: F401
from tests.support import plain_compression as plain
from tests.support.plain_loop import load_plain, plain_train
from tests.support.rows import merged
from tests.support.training import tiny_spec, train
from tuneyard.core import runs
from tuneyard.trainer.checkpoints.format import Checkpoint
from tuneyard.trainer.runtime.result_store import ResultStore

INT3 = {"type": "quantize", "format": "int3", "group_size": 16}
SHARED = {"type": "basis_sharing", "reduction": 0.3}
PUBLISHED = {"recipe": "published"}
DISTILL = {"type": "distill", "gamma": 0.4}
LORA = {"rank": 4, "alpha": 8}
PROBE = torch.arange(3, 243, 7)[None]


@torch.no_grad()
def assert_same_logits(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.eval()(PROBE).logits, expected.eval()(PROBE).logits, atol=tolerance, rtol=0)


def compile_with(backend):
    """For `before`. "aot_eager" traces both passes as "inductor" does, but builds no kernels, which takes a minute."""
    torch.compile = partial(torch.compile, backend=backend)


def twin_spec(model, data, **changes):
    """With a checkpoint after each step, for `_follow`."""
    return tiny_spec(model, data, checkpoint={"every_steps": 1, "keep": 9}, **changes)


@torch.no_grad()
def _follow(run, model, step):
    """Compare the weights after a step, then take the run's: the last bit can decide which way one is rounded."""
    checkpoint = Checkpoint.open(runs.checkpoint_folder(run.output, step))
    endings = {
        "parametrizations.weight.original": "layer.weight",
        "parametrizations.weight.0.own.a": "layer.lora_A.default.weight",
        "parametrizations.weight.0.own.b": "layer.lora_B.default.weight",
        "bias": "layer.bias",
    }
    names = {
        f"{layer}.{ours}": f"{layer}.{theirs}" for layer in plain.layers_of(model) for ours, theirs in endings.items()
    }
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            stored = checkpoint.read(names.get(name, name))
            torch.testing.assert_close(stored, parameter, rtol=0, atol=1e-5)
            parameter.copy_(stored)


def first_adapter(spec, out):
    """Each layer's A before training, which is random. Nothing else is taken from a run."""
    train(merged(spec, {"training": {"max_steps": 0}}) | {"resources": {}}, out)
    saved = load_file(out / "adapter/adapter_model.safetensors")
    names = {key: key.removeprefix("base_model.model.").removesuffix(".lora_A.weight") for key in saved}
    return {name: saved[key] for key, name in names.items() if "lora_A" in key}


@torch.no_grad()
def _take_calibrated(model, found):
    """The default recipes have twins of their own. Here, a run is held to what it does with their results."""
    names, bases = found.names(), {}
    for name, layer in plain.layers_of(model).items():
        kind, piece = re.sub(r"\.\d+\.", ".", name), found.get(name) if name in names else {}
        if f"{name}.factors" in names:
            bases[kind] = torch.nn.Parameter(found.get(f"{name}.factors")["basis"].to(torch.float32, copy=True))
        if "weight" in piece:
            plain.matrix(layer).copy_(piece["weight"])
        elif piece:
            model.set_submodule(name, plain.PlainFactored(bases[kind], piece["coefficients"].float(), layer.bias))


def plain_start(spec, rows, out):
    model, options = load_plain(spec["model"]), spec.get("compression") or {}
    found = ResultStore(out / "groundwork/calibration")
    if options.get("recipe") != "published":
        _take_calibrated(model, found)
    elif options["type"] == "basis_sharing":
        percent = round(100 * options["reduction"])
        plain.plain_basis_sharing(model, rows, percent, options.get("layers_per_basis", 2), update=percent >= 40)
    elif options.get("clip", True):
        plain.plain_clip(model, rows, options["format"], options["group_size"], found.get)
    if adapter := spec.get("adapter"):
        plain.plain_lora(model, first_adapter(spec, out.with_name("untrained")), adapter["alpha"] / adapter["rank"])
    if options.get("type") == "quantize":
        plain.plain_quantize_layers(model, options["format"], options["group_size"])
    return model


def assert_equals_plain_twin(run, spec, rows):
    model = plain_start(spec, rows, run.output)
    teacher = load_plain(spec.get("loss", {}).get("teacher") or spec["model"])
    is_quantized = (spec.get("compression") or {}).get("type") == "quantize"
    follow = partial(_follow, run, model) if is_quantized else lambda step: None
    history = plain_train(model, rows, spec, teacher=teacher, after_step=follow)
    for name in ("loss", "grad_norm"):
        assert run.column(name) == pytest.approx(history[name], rel=1e-4), name
    assert_same_logits(run.model(), model)
