"""An adapter that was trained from a job loads from its download alone, and gives the trained model's logits."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM

from tests.support.grids import full
from tests.support.rows import merged
from tests.support.training import request_for, run_stage, tiny_spec
from tuneyard.client._transfers import point_adapter_at_its_base
from tuneyard.core import runs

pytestmark = pytest.mark.slow

JOB = "job:job-0123456789abcdef"
IDS = torch.arange(3, 35)[None]
LORA, QLORA = {"adapter": {}}, {"adapter": {"base_bits": 4}}
CHANGED = {"model": {"special_tokens": ["<|a|>"], "context": {"length": 512}, "arguments": {"rms_norm_eps": 0.01}}}
CALIBRATION = {"calibration": {"examples": 4}}


def trained(spec, base, output):
    request = request_for(spec, output)
    request.locations[spec["model"]["name"]] = base
    for stage in (request, request.to_export()):
        run = run_stage(stage)
        assert isinstance(run.outcome, runs.Finished), run.log
    return output


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("line", "step", "child"),
    [
        full([LORA | {"training": {"precision": "bf16"}}], "", LORA),
        ([QLORA], "", merged(QLORA, CHANGED)),
        ([{"compression": {"type": "quantize", "format": "int4", "clip": False}}], "@4", LORA),
        full([{}], "", LORA),
        full([{}], "@4", QLORA),
        full([LORA], "@4", LORA | {"model": {"special_tokens": ["<|a|>"]}}),
        full([{"compression": {"type": "quantize", "format": "nf3", "clip": False}}], "", LORA),
        full([{"compression": {"type": "basis_sharing"} | CALIBRATION}], "", LORA),
        full([{"compression": {"type": "basis_sharing"} | CALIBRATION}], "", QLORA),
        full([LORA, {}, QLORA], "", LORA),
    ],
)
def test_the_download_alone_gives_the_trained_logits(models, data, tmp_path, monkeypatch, line, step, child):
    import tuneyard.models  # noqa: F401

    def spec(name, changes):
        return merged(tiny_spec("", data) | {"model": {"name": name}}, changes)

    (service := tmp_path / "service").mkdir()
    name, base, ancestors = str(models("llama")), models("llama"), []
    for number, changes in enumerate(line):
        ancestors.append(load(base))
        parent = trained(spec(name, changes), base, service / str(number))
        name, base = JOB + step, runs.checkpoint_folder(parent, 4) if step else parent / "model"
    output = trained(spec(name, child), base, service / "child")
    expected, adapter = logits(load(output / "model")), tmp_path / "download/adapter"
    shutil.copytree(output / "adapter", adapter)
    shutil.rmtree(service)

    # As a tar archive from the dashboard has it: the name leads to its own folder, or nowhere.
    named = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    card = (adapter / "README.md").read_text()
    assert (f"`{named}`" in card, "base_model:" in card) == (True, False)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(load(adapter / named), adapter)), expected)
    monkeypatch.chdir(tmp_path)
    with pytest.raises((OSError, ValueError)):
        AutoPeftModelForCausalLM.from_pretrained(adapter)
    point_adapter_at_its_base(adapter)
    loaded = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    torch.testing.assert_close(logits(loaded), expected)

    for ancestor in ancestors if child == LORA and "basis" not in str(line) else ():
        wrong = logits(PeftModel.from_pretrained(ancestor, adapter))
        assert (wrong - expected).abs().max() > 1e-3, "the ancestors must differ for this test"


def test_the_card_of_a_parent_from_the_first_release_stays_behind(models, data, tmp_path):
    base = shutil.copytree(models("llama"), tmp_path / "parent")
    (base / "README.md").write_text('{"data": {"train": "/srv/payroll.csv"}}')
    spec = merged(tiny_spec("", data) | {"model": {"name": JOB}}, LORA | {"training": {"max_steps": 1}})
    files = [path for path in (trained(spec, base, tmp_path / "child") / "adapter").rglob("*") if path.is_file()]
    assert any(path.name == "model.safetensors" for path in files)
    assert not [path for path in files if b"payroll" in path.read_bytes()]
