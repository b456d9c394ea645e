"""Whole runs in which ranks share each example equal the plain loop."""

import signal
from functools import partial

import pytest

from tests.support.grids import full
from tests.support.plain_loop import assert_equals_plain_loop, load_plain, plain_train
from tests.support.plain_preferences import rows_for
from tests.support.rows import merged, token_rows, write_jsonl
from tests.support.training import signal_when, tiny_spec, train
from tests.trainer.compression.twins import INT3, LORA, assert_equals_plain_twin, compile_with, twin_spec
from tests.trainer.objectives.grpo import test_runs as grpo
from tests.trainer.objectives.preferences.test_preference_runs import DPO, KTO, assert_equals_plain
from tuneyard.core.errors import ErrorCode
from tuneyard.core.runs import Phase, Stopped

pytestmark = pytest.mark.slow

GEM = {"type": "gem", "weighting": "sequence"}
SAVERS = {"gradient_checkpointing": True, "tiled_mlp": True, "offload_activations": True}
# Neither 2 nor 4 ranks divide these.
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 4, "hidden_size": 36}


def on(ranks, degree, stage, **others):
    """In micro-batches of a few examples."""
    sizes = {"gpus_per_node": ranks, "sequence_parallel": degree, "micro_batch_tokens": 48 // degree}
    return sizes | {"zero_stage": stage} | others


@pytest.mark.parametrize(
    ("family", "shape", "resources", "changes"),
    [
        ("mistral", NINE_HEADS, on(4, 4, 3, **SAVERS), {"loss": GEM}),
        ("gemma2", {}, on(4, 2, 2), {"adapter": LORA, "loss": {"weighting": "sequence_sum"}}),
        ("llama", {}, on(2, 2, 1, tiled_mlp=True), {"compression": INT3}),
        full("gpt2", {}, on(2, 2, 3, **SAVERS), {}),
        full("llama", {"num_attention_heads": 2}, on(4, 4, 1), {}),
        full("qwen2", {}, on(3, 3, 2, offload="optimizer"), {"adapter": LORA}),
        full("qwen3_moe", {}, on(2, 2, 3), {}),
        full("cohere", {}, on(2, 2, 2, offload_activations=True), {}),
    ],
    ids=str,
)
def test_token_losses(models, rows, data, out, family, shape, resources, changes):
    spec = twin_spec(models(family, **shape), data, resources=resources, **changes)
    run = train(spec, out)
    assert f"each shared by {resources['sequence_parallel']} ranks" in run.log
    assert run.json("resolved_spec.json")["spec"]["resources"].items() >= resources.items()
    assert_equals_plain_twin(run, spec, rows)


def test_an_extended_context_trains_as_on_one_rank(models, tmp_path):
    rows = token_rows(6, longest=500)
    assert max(len(row["input_ids"]) for row in rows) > 2 * 128
    spec = tiny_spec(models("llama"), write_jsonl(tmp_path / "rows.jsonl", rows), training={"batch_size": 2})
    spec["model"] = {"name": spec["model"], "context": {"length": 512}}
    run = train(spec | {"resources": on(2, 2, 3)}, tmp_path / "split")
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
    assert_equals_plain_loop(run, models("llama"), rows, spec, max_position_embeddings=512, rope_parameters=rope)


def test_distillation_from_a_teacher_with_other_heads(models, rows, data, out):
    loss = {"type": "distill", "divergence": "tlsd", "teacher": str(models("mistral", **NINE_HEADS))}
    spec = tiny_spec(models("llama"), data, loss=loss, resources=on(2, 2, 3))
    assert_equals_plain_twin(train(spec, out), spec, rows)


def test_every_figure_is_that_of_one_rank(models, held_out, tmp_path):
    """With shared prefixes, and with the gamma that the teacher measures."""
    rows = [{name: [7] * 9 + ids for name, ids in row.items()} for row in token_rows(11)]
    loss = {"type": "distill", "teacher": str(models("gpt2"))}
    spec = tiny_spec(models("llama"), write_jsonl(tmp_path / "rows.jsonl", rows), loss=loss)
    spec = merged(spec, {"data": {"eval": str(held_out)}, "evaluation": {"graders": []}})
    alone, split = (
        train(spec | {"resources": on(ranks, ranks, 2, share_prefixes=True, micro_batch_tokens=999)}, tmp_path / name)
        for name, ranks in (("alone", 1), ("split", 2))
    )
    assert split.json("groundwork/gamma.json") == pytest.approx(alone.json("groundwork/gamma.json"), rel=1e-6)
    assert sum(split.column("computed_tokens")) < sum(split.column("tokens"))
    measured = {"kind", "time", "tokens_per_second", "mfu", "peak_memory_bytes", "seconds_left"}
    for kind in ("train", "eval"):
        for ours, expected in zip(split.rows(kind), alone.rows(kind), strict=True):
            names = sorted(expected.keys() - measured)
            assert [ours[name] for name in names] == pytest.approx([expected[name] for name in names], rel=1e-4), names


@pytest.mark.parametrize(("loss", "resources"), [(DPO, on(4, 4, 2)), full(KTO, on(4, 2, 3))], ids=str)
def test_preferences(models, tmp_path, out, loss, resources):
    rows, held_out = rows_for(loss, 11, 0), rows_for(loss, 5, seed=1)
    spec = tiny_spec(models("llama"), write_jsonl(tmp_path / "train.jsonl", rows), loss=loss, resources=resources)
    evaluation = {"data": {"eval": str(write_jsonl(tmp_path / "eval.jsonl", held_out))}, "evaluation": {"graders": []}}
    spec = merged(spec, evaluation)
    assert_equals_plain(train(spec, out), load_plain(spec["model"]), spec, rows, held_out)


@pytest.mark.full
def test_rewards(models, tmp_path, out):
    loss = {"type": "grpo", "rewards": grpo.REWARDS, "group_size": 3, "max_new_tokens": 6}
    spec = tiny_spec(
        models("llama", eos_token_id=grpo.STOPS),
        write_jsonl(tmp_path / "prompts.jsonl", grpo.ROWS),
        loss=loss | {"variant": "gspo", "beta": 0.3},
        training={"batch_size": 3},
        resources=on(2, 2, 3),
    )
    grpo.assert_equals_plain_loop(train(spec, out), spec)


@pytest.mark.full
def test_a_routers_loss_stays_finite_where_a_slice_is_all_padding(models, rows, data, out):
    spec = tiny_spec(models("mixtral"), data, resources=on(4, 4, 2, micro_batch_tokens=1))
    run = train(spec, out)
    assert run.column("loss")[0] == pytest.approx(plain_train(load_plain(spec["model"]), rows, spec)["loss"][0])
    assert all(0.1 < each < 1 for each in run.column("router_loss"))


@pytest.mark.full
def test_compiled(models, rows, data, out):
    resources = on(2, 2, 3, compile=True, offload_activations=True)
    spec = tiny_spec(models("llama", **NINE_HEADS), data, resources=resources)
    run = train(spec, out, before=partial(compile_with, "aot_eager"))
    assert "compiled blocks" in run.log
    assert_equals_plain_loop(run, spec["model"], rows, spec)


def test_a_run_resumes_at_another_degree(models, rows, data, out):
    first, second = (tiny_spec(models("phi"), data, resources=each) for each in (on(2, 1, 2), on(3, 3, 3)))
    stopped = train(first, out, before=partial(signal_when, Phase.TRAINING, 2, signal.SIGTERM), must_finish=False)
    assert stopped.outcome == Stopped(), stopped.log
    run = train(second, out)
    assert "Resuming after step 2" in run.log
    assert_equals_plain_loop(run, models("phi"), rows, second)


def test_a_teacher_that_cannot_be_split_is_refused_with_the_reason(models, data, out):
    loss = {"type": "distill", "teacher": str(models("mamba"))}
    failure = train(tiny_spec(models("llama"), data, loss=loss, resources=on(2, 2, 2)), out, must_finish=False).failure
    assert failure.code == ErrorCode.MODEL_UNSUPPORTED
    assert "The teacher cannot have its examples split between ranks, since it cannot run on packed" in failure.message
