import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rows import merged
from tuneyard.core.spec import Spec
from tuneyard.core.spec.parsing import SpecError, known_keys, parse_json, parse_spec, read_document

SMALLEST = {"model": "org/model", "data": {"train": "train.jsonl"}}


def problems(**changes):
    with pytest.raises(SpecError) as caught:
        parse_spec(merged(SMALLEST, changes))
    return caught.value.problems


def test_defaults_are_the_documented_ones():
    documented = {
        "version": 1,
        "data": {"eval": None, "eval_fraction": 0, "max_length": None, "max_examples": None, "shuffle": True},
        "loss": {"type": "cross_entropy", "weighting": "token"},
        "batching": "pack",
        "adapter": None,
        "compression": None,
        "training": {"epochs": "auto", "max_steps": None, "batch_size": "auto", "learning_rate": "auto"}
        | {"schedule": "cosine"}
        | {"warmup_ratio": 0.03, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0, "max_grad_norm": 1}
        | {"seed": 42, "precision": "auto"},
        "checkpoint": {"every_steps": None, "every_minutes": 15, "keep": 2, "export": "last"},
        "evaluation": {"every_steps": None, "prompts": []},
        "resources": {"gpus_per_node": 1, "nodes": 1, "zero_stage": "auto", "offload": "auto"}
        | {"gradient_checkpointing": "auto", "micro_batch_tokens": "auto"},
        "priority": 0,
        "max_attempts": 3,
        "metadata": {},
    }
    defaults = parse_spec(SMALLEST).model_dump()
    assert merged(defaults, documented) == defaults
    assert parse_spec(SMALLEST | {"adapter": {"type": "lora"}, "loss": {"type": "gem"}}).model_dump(
        include={"adapter", "loss"}
    ) == {
        "adapter": {"type": "lora", "rank": 8, "alpha": 32, "dropout": 0, "targets": "all", "base_bits": None},
        "loss": {"type": "gem", "weighting": "token", "beta": 0.7, "h": "logsigmoid"},
    }


@pytest.mark.parametrize(
    "documented",
    [
        {"compression": {"type": "quantize", "format": "int4", "group_size": "auto", "clip": True}},
        {"compression": {"type": "basis_sharing", "reduction": 0.2, "layers_per_basis": 2}},
        {"loss": {"type": "distill", "divergence": "cakld", "teacher": None, "weighting": "sequence_sum"}},
    ],
    ids=str,
)
def test_each_method_has_its_documented_defaults(documented):
    bare = {section: {"type": options["type"]} for section, options in documented.items()}
    defaults = parse_spec(SMALLEST | {"compression": {"type": "quantize"}} | bare).model_dump()
    assert merged(defaults, documented) == defaults


@pytest.mark.parametrize(
    ("changes", "field", "suggestion"),
    [
        ({"training": {"learnig_rate": 1}}, "training.learnig_rate", "training.learning_rate"),
        ({"learning_rate": 1}, "learning_rate", "training.learning_rate"),
        ({"training.epochs": 1}, "training.epochs", "training.epochs"),
        ({"training": {"Epoch": 1}}, "training.Epoch", "training.epochs"),
        ({"loss": {"type": "gem", "betta": 1}}, "loss.betta", "loss.beta"),
        ({"data": {"train": [{"dataset": "a/b", "splt": "x"}]}}, "data.train.0.splt", "data.train.split"),
        ({"num_train_epochs": 1}, "num_train_epochs", "training.epochs"),
        ({"training": {"num_train_epoch": 1}}, "training.num_train_epoch", "training.epochs"),
        ({"adapter": {"lora_r": 1}}, "adapter.lora_r", "adapter.rank"),
        ({"cutoff_len": 1}, "cutoff_len", "data.max_length"),
        ({"resources": {"stage": 1}}, "resources.stage", "resources.zero_stage"),
    ],
)
def test_an_unknown_key_names_the_nearest(changes, field, suggestion):
    (problem,) = problems(**changes)
    assert (problem.field, problem.suggestion) == (field, suggestion)
    assert suggestion in problem.message


@pytest.mark.parametrize(
    ("key", "advice"),
    [("micro_batch_size", "x accumulation steps x GPUs"), ("max_samples", "each source"), ("zzz", "unlike any")],
)
def test_no_key_is_suggested_that_would_give_the_value_another_meaning(key, advice):
    (problem,) = problems(training={key: 2})
    assert (problem.suggestion, advice in problem.message) == (None, True)


@pytest.mark.parametrize(
    ("changes", "field", "cause"),
    [
        ({"compression": {"type": "prune"}}, "compression.type", '"quantize" or "basis_sharing"'),
        ({"compression": {"format": "int4"}}, "compression.type", '"quantize" or "basis_sharing"'),
        ({"compression": {"type": "quantize", "group_size": 0}}, "compression.group_size", "-1 for whole rows"),
        ({"compression": {"type": "quantize", "reduction": 0.2}}, "compression.reduction", "compression.type"),
        ({"compression": {"type": "basis_sharing", "reduction": 20}}, "compression.reduction", "less than 1"),
        (
            {"compression": {"type": "quantize", "clip": False, "calibration": {"data": "c"}}},
            "compression.calibration.data",
            "would not be used",
        ),
        ({"loss": {"type": "ppo"}}, "loss.type", '"gem", "distill", "dpo"'),
        ({"loss": {"type": "distill", "teacher": "t", "divergence": "jsd", "gamma": 0.5}}, "loss.gamma", "cakld"),
        (
            {"loss": {"type": "distill", "teacher": {"name": "t", "special_tokens": ["<a>"]}}},
            "loss.teacher.special_tokens",
            "model.special_tokens",
        ),
        ({"data": {"from_teacher": {}, "text_mode": "blocks"}}, "data.from_teacher", "one prompt per row"),
        (
            {"data": {"from_teacher": {}, "eval_fraction": 0.2}, "evaluation": {"stride": 8}},
            "evaluation.stride",
            "data.eval",
        ),
        ({"model": "https://host/model"}, "model", "not supported"),
        ({"training": {"precision": "fp16"}}, "training.precision", "'bf16'"),
        ({"adapter": {"base_bits": 8}}, "adapter.base_bits", "4 or null"),
        ({"adapter": {"base_bits": 4}, "compression": {"type": "quantize"}}, "adapter.base_bits", "remove one"),
        ({"adapter": {"base_bits": 4}, "training": {"precision": "fp8"}}, "training.precision", "adapter.base_bits"),
        ({"compression": {"type": "quantize"}, "training": {"precision": "fp8"}}, "training.precision", "quantization"),
        ({"version": 2}, "version", "only version"),
        ({"training": {"epochs": True}}, "training.epochs", "number"),
        ({"training": {"batch_size": "8"}}, "training.batch_size", "whole number"),
        ({"training": {"learning_rate": 0}}, "training.learning_rate", "above 0"),
        ({"resources": {"zero_stage": 0}}, "resources.zero_stage", "1, 2 or 3"),
        ({"resources": {"zero_stage": 2, "offload": "all"}}, "resources.offload", "needs zero_stage 3"),
        ({"loss": {"beta": 0.5}}, "loss.beta", "loss.type"),
        ({"loss": {"type": "gem", "beta": 1.5}}, "loss.beta", "less than or equal to 1"),
        ({"checkpoint": {"export": "best"}}, "checkpoint.export", "evaluation data"),
        ({"evaluation": {"early_stopping": {}}}, "evaluation.early_stopping", "evaluation data"),
        ({"data": {"eval": "e", "eval_fraction": 0.1}}, "data.eval_fraction", "keep one"),
        ({"data": {"eval": "e", "max_length": 8}, "evaluation": {"stride": 9}}, "evaluation.stride", "skip text"),
        ({"batching": "sort", "data": {"shuffle": False}}, "batching", "data.shuffle"),
        ({"model": {"name": "a", "arguments": {"auto_map": {}}}}, "model.arguments.auto_map", "remove it"),
        ({"metadata": {"x": [float("nan")]}}, "metadata.x.0", "finite"),
        ({"name": "\ud800"}, "name", "surrogate"),
        ({"training": None}, "training", "an object"),
    ],
)
def test_a_bad_value_names_its_field_and_cause_once(changes, field, cause):
    (problem,) = problems(**changes)
    assert problem.field == field
    assert cause in problem.message


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"a": 1, "a": 2}', "twice"), (b'{"a": ', "line 1"), (b"[" * 100_000, "not valid JSON"), (b"\xff{", "JSON")],
)
def test_broken_json(content, cause):
    with pytest.raises(SpecError, match=cause):
        parse_json(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_and_json_files_mean_the_same(tmp_path, encoding):
    document = SMALLEST | {"name": "2031-01-02", "training": {"learning_rate": 2e-5}}
    text = (
        "name: 2031-01-02\r\nmodel: org/model\r\ndata: {train: train.jsonl}\r\ntraining:\r\n  learning_rate: 2e-5\r\n"
    )
    (tmp_path / "a.yaml").write_text(text, encoding)
    (tmp_path / "a.json").write_text(json.dumps(document), encoding)
    assert read_document(tmp_path / "a.yaml") == read_document(tmp_path / "a.json") == document


def test_a_whole_number_may_have_a_point():
    spec = parse_spec(SMALLEST | {"training": {"batch_size": 8.0, "max_steps": 1e3}, "metadata": {"kept": 1.0}})
    assert (spec.training.batch_size, spec.training.max_steps, repr(spec.metadata)) == (8, 1000, "{'kept': 1.0}")
    assert problems(training={"batch_size": 8.5})[0].field == "training.batch_size"


def test_a_repeated_yaml_key_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("training: {epochs: 2}\ntraining: {seed: 1}\n")
    with pytest.raises(SpecError, match="'training' appears twice"):
        parse_spec(read_document(tmp_path / "a.yaml"))


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["auto", "gem"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "name", "x"]), inner),
    max_leaves=4,
)


@given(st.sampled_from(known_keys()), _VALUES)
def test_any_value_is_refused_cleanly_or_survives_storage(path, value):
    for key in reversed(path):
        value = {key: value}
    try:
        spec = parse_spec(merged(SMALLEST, value))
    except SpecError as error:
        refusals = error.problems
    else:
        refusals = []
        assert Spec.model_validate_json(spec.model_dump_json()) == spec
    assert all(problem.field.startswith(path[0]) for problem in refusals)


def test_the_cli_service_and_worker_import_without_torch():
    code = "import sys, tuneyard.cli, tuneyard.service.app, tuneyard.worker.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
