import json
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.grids import full
from tests.support.plain_loop import assert_equals_plain_loop, load_plain
from tests.support.rows import merged
from tests.support.training import tiny_spec, train
from tests.trainer.compression.twins import (
    DISTILL,
    INT3,
    LORA,
    PROBE,
    PUBLISHED,
    SHARED,
    assert_equals_plain_twin,
    assert_same_logits,
    compile_with,
)
from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode

pytestmark = pytest.mark.slow

NO_STEPS = {"max_steps": 0}


@pytest.fixture(scope="module")
def compressed(models, data, tmp_path_factory):
    spec = tiny_spec(models("llama", num_hidden_layers=3), data, compression=SHARED)
    return train(spec, tmp_path_factory.mktemp("compressed") / "out")


@pytest.mark.parametrize(
    ("family", "changes", "variant"),
    [
        ("gpt2", {"reduction": 0.4}, {"num_hidden_layers": 3}),
        ("llama", {"reduction": 0.5, "layers_per_basis": 3}, {"num_hidden_layers": 4, "attention_bias": True}),
        full("llama", {"reduction": 0.15, "layers_per_basis": 4}, {"num_hidden_layers": 5}),
        full("mistral", {}, {}),
        ("opt", {"layers_per_basis": 1}, {}),
        full("qwen2", {}, {}),
        ("qwen3", {"reduction": 0.4}, {}),
    ],
    ids=str,
)
def test_each_family_equals_the_published_steps(models, rows, data, out, family, changes, variant):
    base = models(family, **variant)
    spec = tiny_spec(base, data, compression=SHARED | PUBLISHED | changes)
    run = train(spec | {"resources": {"gpus_per_node": 2, "zero_stage": 3}}, out)
    assert_equals_plain_twin(run, spec, rows)

    model, original, report = run.model(), load_plain(base), run.json(runs.COMPRESSION_REPORT)
    stored = sum(tensor.numel() for tensor in load_file(out / "model/model.safetensors").values())
    assert stored == model.num_parameters() == report["trained"]["parameters"] < original.num_parameters()
    assert model.config.model_type == f"basis_sharing_{family}"
    assert (
        AutoTokenizer.from_pretrained(out / "model")("a b")["input_ids"]
        == AutoTokenizer.from_pretrained(base)("a b")["input_ids"]
    )
    cached, uncached = (model.generate(PROBE[:, :5], max_new_tokens=5, use_cache=flag) for flag in (True, False))
    assert torch.equal(cached, uncached)


def test_each_basis_is_stored_once_at_the_rank_that_calibration_chose(compressed):
    stored, found = load_file(compressed.output / "model/model.safetensors"), {}
    projections = compressed.json("model/config.json")["basis_sharing"]["projections"]
    for path, each in projections.items():
        names = [f"model.layers.{block}.{path}" for block in range(0, 3, each["layers_per_basis"])]
        found[path] = [None if f"{name}.weight" in stored else stored.pop(f"{name}.basis").shape[1] for name in names]
    assert found == {path: each["ranks"] for path, each in projections.items()}
    assert not [name for name in stored if name.endswith(".basis")]
    assert any(None in ranks for ranks in found.values())
    assert any(len(set(ranks) - {None}) > 1 for ranks in found.values())


def test_the_report_has_the_speed_of_both(compressed):
    speed = compressed.json(runs.COMPRESSION_REPORT)["speed"]
    assert speed["original"] != speed["export"]
    assert min(*speed["original"].values(), *speed["export"].values()) > 0
    assert f"the export reads {speed['export']['prompt_tokens_per_second']:,.0f} tokens a second" in compressed.log


def _fail_to_time():
    from tuneyard.trainer.export import speed

    speed._seconds = None


def test_a_timing_that_fails_loses_no_export(models, data, out):
    spec = tiny_spec(models("llama"), data, compression=INT3 | {"clip": False}, training=NO_STEPS)
    report = train(spec, out, before=_fail_to_time).json(runs.COMPRESSION_REPORT)
    assert (report["speed"], "could not be measured (TypeError" in report["notes"][-1]) == (None, True)


def test_the_export_fails_loudly_until_the_models_are_imported(compressed):
    code = """if True:
        import sys
        from transformers import AutoModelForCausalLM
        try:
            AutoModelForCausalLM.from_pretrained(sys.argv[1])
        except ValueError as error:
            print("basis_sharing_llama" in str(error))
        import tuneyard.models
        print(AutoModelForCausalLM.from_pretrained(sys.argv[1]).num_parameters())
        print({"deepspeed", "peft", "tuneyard.trainer", "tuneyard.core"} & sys.modules.keys())
    """
    done = subprocess.run([sys.executable, "-c", code, compressed.output / "model"], capture_output=True, text=True)
    assert done.stdout.split() == ["True", str(compressed.model().num_parameters()), "set()"], done.stderr


def test_users_can_save_it_again_and_cast_it(compressed, tmp_path):
    compressed.model().save_pretrained(tmp_path)
    assert_same_logits(load_plain(tmp_path), compressed.model(), 0)
    assert compressed.model().bfloat16()(PROBE).logits.dtype == torch.bfloat16


def test_a_newer_format_is_not_guessed_at(compressed, tmp_path):
    folder = shutil.copytree(compressed.output / "model", tmp_path / "model")
    config = merged(compressed.json("model/config.json"), {"basis_sharing": {"format_version": 3}})
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="newer release"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("start", "stage"), [("model", 3), ("checkpoints/step-000004", 2)])
def test_it_is_the_model_of_a_later_job(compressed, rows, data, out, start, stage):
    spec = tiny_spec(compressed.output / start, data, resources={"gpus_per_node": 2, "zero_stage": stage})
    run = train(spec, out)
    assert_equals_plain_loop(run, compressed.output / "model", rows, spec)
    assert "Path: packed, plain attention kernel, chunked head" in run.log


def test_a_later_job_distils_into_it_with_an_adapter(compressed, models, rows, data, out):
    loss = DISTILL | {"teacher": str(models("llama", num_hidden_layers=3))}
    spec = tiny_spec(compressed.output / "model", data, loss=loss, adapter=LORA | {"targets": ["q_proj", "v_proj"]})
    run = train(spec, out)
    assert_equals_plain_twin(run, spec, rows)
    adapted = {name.split(".", 6)[-1] for name in load_file(out / "adapter/adapter_model.safetensors")}
    stored = {name.split(".", 4)[-1] for name in load_file(compressed.output / "model/model.safetensors")}
    layers = {name.removesuffix(".weight") for name in stored if re.fullmatch(r"[qv]_proj.*\.weight", name)}
    assert {"q_proj.coefficients", "v_proj"} <= layers
    assert adapted == {f"{layer}.lora_{side}.weight" for layer in layers for side in "AB"}


@pytest.mark.parametrize(("family", "adapter"), [("gpt2", LORA | {"targets": ["c_attn"]}), full("qwen2", None)])
def test_the_dense_export_is_the_original_architecture_with_the_same_logits(models, data, tmp_path, family, adapter):
    shared, dense = (
        train(tiny_spec(models(family), data, compression=SHARED | {"export": form}, adapter=adapter), tmp_path / form)
        for form in ("shared", "dense")
    )
    repeated = {"rope_theta": 10_000} if family == "qwen2" else {}
    assert dense.json("model/config.json") == json.loads((models(family) / "config.json").read_text()) | repeated
    assert_same_logits(dense.model(), shared.model(), 1e-5)
    report = dense.json(runs.COMPRESSION_REPORT)
    assert report["trained"]["parameters"] == report["original"]["parameters"]


@pytest.mark.parametrize("backend", ["aot_eager", full("inductor")])
def test_compiled_blocks(models, rows, data, out, backend):
    spec = tiny_spec(models("llama"), data, compression=SHARED, resources={"compile": True})
    run = train(spec, out, before=partial(compile_with, backend))
    assert "compiled blocks" in run.log
    assert_equals_plain_twin(run, spec, rows)


@pytest.mark.parametrize(
    ("family", "changes", "code", "cause"),
    [
        ("gemma2", {}, ErrorCode.MODEL_UNSUPPORTED, "does not support gemma2 models. Choose one of: gpt2, llama"),
        ("llama", {"layers_per_basis": 6}, ErrorCode.INVALID_SPEC, "the model's 5 layers"),
        ("llama", {"reduction": 0.05, "layers_per_basis": 4}, ErrorCode.INVALID_SPEC, "no smaller"),
        ("llama", {"reduction": 0.99}, ErrorCode.INVALID_SPEC, "leaves nothing of self_attn.q_proj"),
    ],
)
def test_what_cannot_be_factorised_is_refused_by_name(models, data, out, family, changes, code, cause):
    failure = train(
        tiny_spec(models(family, num_hidden_layers=5), data, compression=SHARED | changes), out, must_finish=False
    ).failure
    assert failure.code == code
    assert cause in failure.message


@pytest.mark.parametrize("start", ["model", "checkpoints/step-000004"])
@pytest.mark.parametrize(("compression", "cause"), [(SHARED, "basis_sharing_llama"), (INT3, "Quantize the original")])
def test_it_is_not_compressed_again(compressed, data, out, start, compression, cause):
    spec = tiny_spec(compressed.output / start, data, compression=compression)
    assert cause in train(spec, out, must_finish=False).failure.message
