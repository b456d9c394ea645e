import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file

from tests.support.grids import full
from tests.support.plain_compression import layers_of, matrix, plain_quantize
from tests.support.plain_loop import load_plain, target_logits
from tests.support.rows import chat_rows, write_jsonl
from tests.support.training import tiny_spec, train
from tests.trainer.compression.twins import (
    DISTILL,
    INT3,
    LORA,
    PUBLISHED,
    assert_equals_plain_twin,
    assert_same_logits,
    compile_with,
    twin_spec,
)
from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode
from tuneyard.trainer.compression.quantized_layer import QuantizedLayer
from tuneyard.trainer.export.writing import export_checkpoint

pytestmark = pytest.mark.slow

NO_STEPS = {"max_steps": 0}


def is_packed(run):
    return "quantization_config" in run.json("model/config.json")


@pytest.mark.parametrize(
    ("family", "changes", "adapter", "packed"),
    [
        full("llama", {"format": "int2", "group_size": 8}, None, True),
        full("llama", {"format": "int4", "group_size": -1}, None, True),
        ("llama", {"format": "nf3"}, None, False),
        full("gpt2", {}, None, False),
        ("gpt2", PUBLISHED, None, False),
        ("llama", PUBLISHED, LORA, True),
        ("gpt2", {"clip": False}, LORA, False),
        ("qwen2", {}, LORA | {"targets": ["q_proj", "v_proj"]}, True),
        ("gemma2", {"format": "int2", "group_size": 8}, None, True),
        full("opt", {}, LORA, True),
        ("gpt_neox", {"format": "int4", "group_size": -1}, None, True),
        full("bloom", {}, None, True),
        *(full(family, PUBLISHED, None, True) for family in ("gemma2", "opt", "gpt_neox", "bloom")),
    ],
    ids=str,
)
def test_formats_and_families(models, rows, data, out, family, changes, adapter, packed):
    spec = twin_spec(models(family), data, compression=INT3 | changes, adapter=adapter)
    run = train(spec | {"resources": {"gpus_per_node": 2, "zero_stage": 3}}, out)
    assert_equals_plain_twin(run, spec, rows)
    assert is_packed(run) == packed
    assert any("full size" in note for note in run.json(runs.COMPRESSION_REPORT)["notes"]) != packed
    assert "\r" not in (out / runs.LOG).read_bytes().decode()


@pytest.mark.parametrize("bits", [full(2), 3, full(4)])
def test_the_file_size_shows_the_bits(models, data, out, bits):
    base = models("llama", hidden_size=256, intermediate_size=512)
    compression = {"type": "quantize", "format": f"int{bits}", "clip": False}
    report = train(tiny_spec(base, data, compression=compression, training=NO_STEPS), out).json(runs.COMPRESSION_REPORT)
    original = load_plain(base)
    weights = sum(layer.weight.numel() for layer in layers_of(original).values())
    # Each group of 128 also has an fp32 scale and a zero point.
    expected = 4 * (original.num_parameters() - weights) + weights * (bits + (32 + bits) / 128) / 8
    assert report["trained"]["bytes"] == (out / "model/model.safetensors").stat().st_size
    assert report["trained"]["bytes"] == pytest.approx(expected, rel=0.02)
    assert report["original"]["bytes"] == (base / "model.safetensors").stat().st_size


def test_a_packed_export_loads_and_generates_without_tuneyard(models, tmp_path, out):
    chats = write_jsonl(tmp_path / "chats.jsonl", chat_rows(5))
    evaluation = {"prompts": ["Is 3 odd?"], "sampling": {"max_new_tokens": 6}}
    train(tiny_spec(models("llama"), chats, compression=INT3, evaluation=evaluation), out)
    code = """if True:
        import json, sys
        from transformers import AutoModelForCausalLM, AutoTokenizer
        tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
        chat = [{"role": "user", "content": "Is 3 odd?"}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(**inputs, max_new_tokens=6)
        print(json.dumps(tokenizer.decode(ids[0, inputs["input_ids"].shape[1]:])))
        assert "tuneyard" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", code, out / "model"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == json.loads((out / runs.SAMPLES).read_text().splitlines()[-1])["response"]


@pytest.mark.parametrize("adapter", [None, LORA], ids=["full", "lora"])
def test_in_bf16_the_export_scores_as_the_trained_model_did(models, data, held_out, held_out_rows, out, adapter):
    spec = tiny_spec(models("llama"), data, compression=INT3, adapter=adapter, training={"precision": "bf16"})
    spec["data"]["eval"] = str(held_out)
    run = train(spec | {"resources": {"micro_batch_tokens": 1}}, out)
    model = type(run.model()).from_pretrained(out / "model", attn_implementation="sdpa")
    with torch.no_grad():
        logits, targets = map(torch.cat, zip(*(target_logits(model, row) for row in held_out_rows), strict=True))
    assert model.dtype == torch.bfloat16
    assert (
        f"would have {2 * load_plain(spec['model']).num_parameters():,} bytes"
        in run.json(runs.COMPRESSION_REPORT)["notes"][-1]
    )
    loss = torch.nn.functional.cross_entropy(logits.float(), targets).item()
    assert loss == pytest.approx(run.summary.final_eval.eval_loss, rel=1e-5)


@pytest.mark.parametrize("backend", ["aot_eager", full("inductor")])
def test_compiled_blocks_teacher_and_head(models, rows, data, out, backend):
    spec = twin_spec(
        models("llama"), data, compression=INT3, loss=DISTILL, resources={"compile": True, "zero_stage": 3}
    )
    run = train(spec, out, before=partial(compile_with, backend))
    assert "compiled blocks" in run.log
    assert_equals_plain_twin(run, spec, rows)


def test_the_compiler_rounds_bf16_weights_as_the_export_does():
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["0"], lora_alpha=13, init_lora_weights=False)
    adapted = inject_adapter_in_model(lora, torch.nn.Sequential(torch.nn.Linear(256, 64)))[0]
    layer = QuantizedLayer(adapted.bfloat16(), "int4", 128).eval()
    with torch.no_grad():
        assert torch.equal(torch.compile(lambda: layer.weight, fullgraph=True)(), layer.weight)


def test_a_checkpoint_exports_alone_and_starts_a_later_job_unrounded(models, data, tmp_path, out):
    run = train(tiny_spec(models("llama"), data, compression=INT3, adapter=LORA), out)
    checkpoint = runs.checkpoint_folder(out, 4).rename(tmp_path / "moved")
    (out / runs.PRECOMPUTED).rename(tmp_path / "gone")
    export_checkpoint(checkpoint, tmp_path, tmp_path / "cache", trust_remote_code=False)
    torch.testing.assert_close(
        *(load_file(each / "model/model.safetensors") for each in (tmp_path, out)), rtol=0, atol=0
    )

    again = train(
        tiny_spec(checkpoint, data, compression=INT3 | {"clip": False}, training=NO_STEPS), tmp_path / "again"
    )
    assert "before rounding" in again.log
    assert_same_logits(again.model(), run.model(), 0)


def test_plain_rounding_touches_every_linear_layer_but_the_head(models, data, out):
    base = models("gpt2", tie_word_embeddings=False)
    run = train(tiny_spec(base, data, compression=INT3 | {"clip": False}, training=NO_STEPS), out)
    expected = load_plain(base).requires_grad_(False)
    for weight in map(matrix, layers_of(expected).values()):
        weight.copy_(plain_quantize(weight, "int3", 16, training=False))
    torch.testing.assert_close(run.model().state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "size", "code", "causes"),
    [
        ("llama", 128, ErrorCode.INVALID_SPEC, ["32 inputs of model.layers.0", "one of 2, 4, 8, 16,", "-1"]),
        ("llama", 32, ErrorCode.INVALID_SPEC, ["48 inputs of model.layers.0.mlp.down_proj"]),
        ("mixtral", 16, ErrorCode.MODEL_UNSUPPORTED, ["mixtral", "experts"]),
        ("mamba", 2, ErrorCode.MODEL_UNSUPPORTED, ["mamba", "state-space"]),
        ("gemma3n_text", 16, ErrorCode.MODEL_UNSUPPORTED, ["share keys and values", "compression.clip"]),
    ],
)
def test_what_cannot_be_quantized_is_refused_before_any_work(models, data, out, family, size, code, causes):
    failure = train(
        tiny_spec(models(family), data, compression=INT3 | {"group_size": size}), out, must_finish=False
    ).failure
    assert failure.code == code
    assert [cause for cause in causes if cause not in failure.message] == []
    assert [path.name for path in out.iterdir()] == [runs.LOG]
