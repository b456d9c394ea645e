"""Exports to GGUF, by the real llama.cpp."""

import io
import json
import shutil
import signal
from functools import partial

import gguf
import pytest
import sentencepiece
import torch
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.grids import full
from tests.support.models import SPECIAL_TOKENS, TEMPLATE, load_published, make_model
from tests.support.rows import chat_rows, write_jsonl
from tests.support.training import request_for, run_stage, tiny_spec, train
from tuneyard.core import llama_cpp, runs
from tuneyard.core.errors import ErrorCode
from tuneyard.core.inputs.exportable import gguf_architectures
from tuneyard.core.spec import ModelOptions
from tuneyard.trainer.export.gguf import checking
from tuneyard.trainer.export.gguf.converting import import_converter
from tuneyard.trainer.export.gguf.pre_tokenizers import _RULES, SAMPLE, name_pre_tokenizer
from tuneyard.trainer.export.gguf.staging import stage
from tuneyard.trainer.modeling.loading import load_for_inference

pytestmark = pytest.mark.slow

SYSTEM = 'Say "aye" {{ or }} {% not %}\\n.\nÄ\'s\t🙂'
SHARED = {"type": "basis_sharing", "reduction": 0.3, "calibration": {"examples": 4}}


def quantized(kind):
    return {"type": "quantize", "format": kind, "group_size": 16, "clip": False}


def export(model, output, before=None, **to):
    spec = {"kind": "export", "name": "../My bot", "model": str(model), "to": {"type": "gguf"} | to}
    return run_stage(request_for(spec, output, runs.Stage.EXPORT), before=before)


def report_of(run):
    assert isinstance(run.outcome, runs.Finished), run.log
    return run.json("export.json")


def trained_bpe(*patterns):
    backend = Tokenizer(BPE())
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Trained without the rule, so that its merges cross every place at which the rules differ.
    backend.pre_tokenizer, backend.decoder = as_bytes, decoders.ByteLevel()
    options = {"special_tokens": SPECIAL_TOKENS, "initial_alphabet": as_bytes.alphabet(), "max_token_length": 4}
    backend.train_from_iterator([SAMPLE], trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, eos_token=SPECIAL_TOKENS[0])


def saved_with(tokenizer, folder):
    make_model("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_an_int3_adapter_with_a_new_token_becomes_a_file_that_predicts_alike(models, tmp_path, out):
    data = write_jsonl(tmp_path / "chats.jsonl", chat_rows(5))
    base = {"name": str(models("llama", max_position_embeddings=256)), "special_tokens": ["<|new|>"]}
    spec = tiny_spec("", data, compression=quantized("int3"), adapter={"type": "lora"}) | {"model": base}
    train(spec, tmp_path / "trained")
    run = export(tmp_path / "trained/model", out, quantization="q8_0", system=SYSTEM)
    report = report_of(run)
    assert (report["file"], report["system"]) == ("gguf/My-bot-Q8_0.gguf", SYSTEM)
    assert report["drift"] < 0.03
    assert [each.message for each in run.warnings if "says nothing" not in each.message] == []

    file = gguf.GGUFReader(out / report["file"])
    read = {name: field.contents() for name, field in file.fields.items()}
    tokens = read["tokenizer.ggml.tokens"]
    assert (tokens[read["tokenizer.ggml.eos_token_id"]], tokens[259]) == ("<|done|>", "<|new|>")
    kinds = {each.name: each.tensor_type.name for each in file.tensors}
    assert (kinds["blk.0.ffn_up.weight"], kinds["blk.0.ffn_down.weight"]) == ("Q8_0", "F16")  # Its rows have 48.
    assert str(tmp_path).encode() not in (out / report["file"]).read_bytes()
    assert "FROM ./My-bot-Q8_0.gguf\n" in (out / "gguf/Modelfile").read_text()
    assert not list((out.parent / "cache/work").iterdir())


@pytest.mark.parametrize(
    ("family", "compression"),
    [
        ("llama", quantized("int2")),
        ("qwen3", quantized("int4") | {"group_size": -1}),
        ("gpt2", SHARED),
        ("qwen2", SHARED),
        full("llama", quantized("int3")),
        full("llama", quantized("nf3")),
    ],
    ids=str,
)
def test_the_converter_is_given_a_compressed_models_own_values(models, data, tmp_path, out, family, compression):
    base = models(family, num_hidden_layers=3)
    train(tiny_spec(base, data, compression=compression, training={"max_steps": 0, "epochs": "auto"}), out)
    stage(out / "model", tmp_path / "staged", trust_remote_code=False)
    plain, ids = load_published(tmp_path / "staged"), torch.arange(20)[None]
    compressed = load_for_inference(out / "model", ModelOptions(name="model"), torch.float32)
    assert type(plain) is type(load_published(base))
    assert not hasattr(plain.config, "quantization_config")
    torch.testing.assert_close(plain(ids).logits, compressed(ids).logits)


def test_the_converter_sees_no_code_that_was_not_trusted(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    (folder / "own.py").touch()
    (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}}))
    stage(folder, tmp_path / "staged", trust_remote_code=False)
    assert not (tmp_path / "staged/own.py").exists()
    assert ["auto_map" in (each / "tokenizer_config.json").read_text() for each in (folder, tmp_path / "staged")] == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    "family",
    ["gpt2", *map(full, ["gpt_neox", "lfm2", "mistral3", "mixtral", "qwen3", "qwen3_moe", "qwen3_vl", "gpt_oss"])],
)
def test_other_families_predict_alike(models, out, family):
    # llama.cpp always normalises the router's weights, as the published models do.
    model = models(family, norm_topk_prob=True) if family == "qwen3_moe" else models(family)
    assert report_of(export(model, out, quantization="F32"))["drift"] < 0.02


def _stage_with(changes):
    from tuneyard.trainer.export.gguf import writing
    from tuneyard.trainer.export.older_readers import edit_json

    def staged_wrongly(folder, staged, **options):
        stage(folder, staged, **options)
        edit_json(staged / "config.json", lambda config: config.update(changes))

    writing.stage = staged_wrongly


def test_a_conversion_that_changes_the_model_is_not_published(models, out):
    lost = {"rope_parameters": {"rope_type": "default", "rope_theta": 2.0}}
    run = export(models("llama", initializer_range=0.3), out, before=partial(_stage_with, lost))
    assert (run.failure.code, "another model" in run.failure.message) == (ErrorCode.EXPORT_CHECK_FAILED, True)
    assert [path.name for path in out.iterdir()] == [runs.LOG]


def _stop_after_converting():
    from tuneyard.trainer.export.gguf import writing

    writing.quantize = lambda *_: signal.raise_signal(signal.SIGTERM)


def test_a_stopped_export_leaves_no_files(models, out):
    assert isinstance(export(models("llama"), out, before=_stop_after_converting).outcome, runs.Stopped)
    assert [path.name for path in (*out.iterdir(), *(out.parent / "cache/work").iterdir())] == [runs.LOG]


def test_a_quantization_that_changes_the_model_is_a_warning(models, out):
    model = models("llama", initializer_range=0.3, hidden_size=256, intermediate_size=256)
    run = export(model, out, quantization="Q2_K")
    assert report_of(run)["drift"] > 0.5
    assert any("Choose more bits" in each.message for each in run.warnings)


@pytest.mark.parametrize("rule", ["dbrx", *map(full, sorted(_RULES.keys() - {"dbrx"}))])
def test_a_tokenizer_that_the_converter_does_not_know_splits_text_alike(tmp_path, out, rule):
    assert [name_pre_tokenizer(trained_bpe(*patterns)) for patterns in _RULES.values()] == list(_RULES)
    report = report_of(export(saved_with(trained_bpe(*_RULES[rule]), tmp_path / "model"), out, quantization="F16"))
    assert gguf.GGUFReader(out / report["file"]).fields["tokenizer.ggml.pre"].contents() == rule


def test_a_tokenizer_with_a_rule_of_its_own_fails(tmp_path, out):
    failure = export(saved_with(trained_bpe(r"\S+"), tmp_path / "model"), out).failure
    assert (failure.code, "splits text by a rule" in failure.message) == (ErrorCode.MODEL_UNSUPPORTED, True)


def test_a_sentencepiece_model_keeps_its_added_tokens(tmp_path, out):
    (base := tmp_path / "base").mkdir()
    pieces, texts = io.BytesIO(), [SAMPLE, checking._TEXT]
    options = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=pieces, minloglevel=2, **options
    )
    (base / "tokenizer.model").write_bytes(pieces.getvalue())
    (base / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )
    saved_with(AutoTokenizer.from_pretrained(base), base)
    data = write_jsonl(tmp_path / "chats.jsonl", chat_rows(5))
    train(tiny_spec("", data) | {"model": {"name": str(base), "special_tokens": ["<|new|>"]}}, tmp_path / "trained")
    report = report_of(export(tmp_path / "trained/model", out, quantization="F32"))
    read = {name: field.contents() for name, field in gguf.GGUFReader(out / report["file"]).fields.items()}
    assert (read["tokenizer.ggml.tokens"][400], read["tokenizer.ggml.add_bos_token"]) == ("<|new|>", True)
    assert report["drift"] < 0.01
    assert "<s>" not in (out / "gguf/Modelfile").read_text()  # Ollama adds it.


def test_the_architectures_that_submission_accepts_are_the_converters():
    converter = import_converter(llama_cpp.default_folder())
    known = converter.ModelBase._model_classes[converter.ModelType.TEXT].keys()
    generating = {
        name for name in known if name.endswith(("CausalLM", "LMHeadModel", "Generation")) and "T5" not in name
    }
    assert (generating - gguf_architectures(), gguf_architectures() - known) == (set(), set())


def test_the_installer_replaces_no_folder_that_it_did_not_make(tmp_path):
    (own := tmp_path / "environment/notes.txt").parent.mkdir()
    own.touch()
    with pytest.raises(llama_cpp.InstallError, match="holds other files"):
        llama_cpp.install(own.parent)
    assert list(own.parent.iterdir()) == [own]
