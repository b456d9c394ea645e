import json
import math
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.grids import full
from tests.support.plain_loop import (
    assert_equals_plain_loop,
    assert_same_weights,
    load_plain,
    plain_losses,
    plain_objective,
    target_logits,
)
from tests.support.rows import chat_rows, merged, read_jsonl, write_jsonl
from tests.support.training import tiny_spec, train
from tuneyard.core import runs
from tuneyard.trainer.export.writing import export_checkpoint
from tuneyard.trainer.metrics.plots import build_figure, plots_of


@torch.no_grad()
def plain_scores(model, rows, loss):
    scored = [target_logits(model, row) for row in rows]
    logits, targets = (torch.cat(parts) for parts in zip(*scored, strict=True))
    mean = plain_losses(logits, targets, {}).mean().item()
    return {
        "eval_loss": mean,
        "eval_perplexity": math.exp(mean),
        "eval_objective": plain_objective([plain_losses(*each, loss) for each in scored], loss).item(),
        "eval_accuracy": (logits.argmax(-1) == targets).float().mean().item(),
        "eval_entropy": torch.distributions.Categorical(logits=logits).entropy().mean().item(),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "stage", "tokens"), [(1, 1, 4096), (2, 2, 1), (3, 3, 48)])
def test_evaluation_is_the_plain_one_on_any_hardware_and_leaves_training_alone(
    models, rows, data, out, ranks, stage, tokens
):
    loss = {"type": "gem", "weighting": "sequence"}
    resources = {"gpus_per_node": ranks, "zero_stage": stage, "micro_batch_tokens": tokens}
    evaluation = {"every_steps": 5, "prompts": ["Once"], "sampling": {"max_new_tokens": 4}}
    spec = tiny_spec(
        models("llama"), data, loss=loss, resources=resources, evaluation=evaluation, training={"epochs": 3}
    )
    spec["data"]["eval"] = str(data)  # The training rows, on which accuracy rises above 0.
    run = train(spec, out)
    assert_equals_plain_loop(run, models("llama"), rows, spec)
    assert run.column("step", "eval") == [0, 5, 10, 12]
    first, *_, last = run.rows("eval")
    assert last["eval_accuracy"] > 0
    for row, model in ((first, load_plain(models("llama"))), (last, run.model())):
        expected = plain_scores(model, rows, loss)
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    step = plain_scores(load_plain(models("llama")), rows[:5], loss)
    assert [run.rows()[0][name] for name in ("cross_entropy", "entropy")] == pytest.approx(
        [step["eval_loss"], step["eval_entropy"]], rel=1e-5
    )


@pytest.mark.slow
def test_strided_perplexity_follows_the_published_protocol(models, data, tmp_path, out):
    documents = [f"Document {number} says " + "words " * number for number in range(9)]
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": document} for document in documents])
    spec = tiny_spec(models("llama"), data, training={"max_steps": 0}, evaluation={"stride": 24})
    (row,) = train(merged(spec, {"data": {"eval": str(text), "max_length": 64}}), out).rows("eval")

    ids = AutoTokenizer.from_pretrained(models("llama")).encode("\n\n".join(documents))
    model, means, covered = load_plain(models("llama")), [], 0
    for start in range(0, len(ids), 24):
        window = ids[start : start + 64]
        labels = [-100] * (covered - start) + window[covered - start :]
        means.append(plain_losses(*target_logits(model, {"input_ids": window, "labels": labels}), {}).mean().item())
        if (covered := start + len(window)) == len(ids):
            break
    assert row["eval_strided_perplexity"] == pytest.approx(math.exp(sum(means) / len(means)), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [None, {}])
def test_the_best_step_survives_rotation_and_early_stopping_ends_the_run(
    models, data, held_out, held_out_rows, tmp_path, out, adapter
):
    spec = tiny_spec(
        models("llama"), data, adapter=adapter, training={"epochs": 50, "learning_rate": 0.02, "warmup_ratio": 0}
    )
    evaluation = {"every_steps": 2, "early_stopping": {"patience": 3}}
    checkpoint = {"export": "best", "keep": 1, "every_steps": 1}
    run = train(
        merged(spec, {"data": {"eval": str(held_out)}, "evaluation": evaluation, "checkpoint": checkpoint}), out
    )
    best = min(run.rows("eval")[1:], key=lambda row: row["eval_loss"])
    summary = run.summary
    assert (summary.exported_step, summary.steps, summary.stopped_early) == (best["step"], best["step"] + 6, True)
    assert runs.checkpoint_steps(out) == [best["step"], summary.steps]
    assert plain_scores(run.model(), held_out_rows, {})["eval_loss"] == pytest.approx(best["eval_loss"], rel=1e-5)

    # The other kept checkpoint can be exported, and started from.
    last = runs.checkpoint_folder(out, summary.steps)
    export_checkpoint(last, tmp_path, tmp_path / "cache", trust_remote_code=False)
    exported = load_plain(tmp_path / "model")
    assert plain_scores(exported, held_out_rows, {})["eval_loss"] == pytest.approx(
        summary.final_eval.eval_loss, rel=1e-5
    )
    assert_same_weights(train(tiny_spec(last, data, training={"max_steps": 0}), tmp_path / "next").model(), exported, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "learning_rate"), [("cross_entropy", 1e-3), ("cross_entropy", 1), ("gem", 1)])
def test_a_model_that_got_worse_is_warned_of(models, data, held_out, out, loss, learning_rate):
    training = {"max_steps": 2, "learning_rate": learning_rate, "warmup_ratio": 0}
    spec = tiny_spec(models("llama"), data, loss={"type": loss}, training=training)
    warnings = train(merged(spec, {"data": {"eval": str(held_out)}}), out).warnings
    assert [each.code for each in warnings] == ["held_out_loss_rose"] * (learning_rate == 1)
    assert any("eval_tempered_loss" in each.message for each in warnings) == (loss == "gem")


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "adapter"), [(2, None), full(3, None), (3, {"rank": 32})])
def test_samples_are_what_the_export_answers_and_it_stops_on_the_trained_marker(models, tmp_path, out, stage, adapter):
    prompts = ["Is 3 odd?", "Is 12 odd?"]
    spec = tiny_spec(models("mistral"), write_jsonl(tmp_path / "chats.jsonl", chat_rows(10)), adapter=adapter)
    changes = {
        "training": {"epochs": 30, "learning_rate": 0.02, "warmup_ratio": 0},
        "evaluation": {"every_steps": 30, "prompts": prompts, "sampling": {"max_new_tokens": 12}},
        "checkpoint": {"every_steps": 100},
        "resources": {"gpus_per_node": 2, "zero_stage": stage, "gradient_checkpointing": True},
    }
    run = train(merged(spec, changes), out)
    samples = read_jsonl(out / runs.SAMPLES)
    assert [(sample["step"], sample["prompt"]) for sample in samples] == [
        (step, text) for step in (0, 30, 60) for text in prompts
    ]
    assert samples[0]["finish_reason"] == "length"
    assert (samples[-1]["response"], samples[-1]["finish_reason"]) == ("Aye.", "stop")

    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompts[1]}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = run.model().generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "Aye.<|done|>"


@pytest.mark.slow
def test_sampling_is_seeded_and_stays_within_the_context(models, data, tmp_path):
    evaluation = {"prompts": ["x" * 120], "sampling": {"temperature": 1, "top_p": 0.9}}
    spec = tiny_spec(models("gpt2"), data, training={"max_steps": 0}, evaluation=evaluation)
    first, second, other = (
        read_jsonl(train(merged(spec, changes), tmp_path / str(number)).output / runs.SAMPLES)
        for number, changes in enumerate(
            [{}, {"resources": {"gpus_per_node": 2, "zero_stage": 3}}, {"training": {"seed": 1}}]
        )
    )
    assert first == second != other


@pytest.mark.slow
def test_greedy_samples_ignore_the_base_models_penalties(models, data, tmp_path):
    penalised = shutil.copytree(models("llama"), tmp_path / "base")
    (penalised / "generation_config.json").write_text('{"repetition_penalty": 9.0, "no_repeat_ngram_size": 1}')
    evaluation = {"prompts": ["aaaa"], "sampling": {"max_new_tokens": 60}}
    first, second = (
        (
            train(tiny_spec(base, data, training={"max_steps": 0}, evaluation=evaluation), tmp_path / name).output
            / runs.SAMPLES
        ).read_text()
        for name, base in (("plain", models("llama")), ("penalised", penalised))
    )
    assert first == second


@pytest.mark.slow
def test_a_run_leaves_plots_a_summary_and_a_resolved_spec(models, rows, data, out):
    spec = tiny_spec(models("llama"), data, training={"learning_rate": "auto", "epochs": 2})
    run = train(spec, out, plots=True)
    plots = {path.stem: path.read_bytes()[:4] for path in (out / "plots").iterdir()}
    assert plots == dict.fromkeys(["loss", "learning_rate", "grad_norm", "accuracy", "speed"], b"\x89PNG")
    summary = run.json("summary.json")
    assert summary == json.loads(run.summary.model_dump_json())
    assert (summary["examples"], summary["tokens"]) == (32, 2 * sum(len(row["input_ids"]) for row in rows))
    assert summary["supervised_tokens"] == 2 * run.json("data_report.json")["supervised_tokens"]
    assert [summary["first_loss"], summary["final_loss"]] == run.column("loss")[::7]
    assert 0 < summary["train_seconds"] < summary["run_seconds"]
    resolved = run.json("resolved_spec.json")
    assert "auto" not in json.dumps(resolved["spec"] | {"model": "", "data": ""})
    assert (resolved["spec"]["training"]["learning_rate"], resolved["spec"]["data"]["max_length"]) == (2e-5, None)
    assert resolved["versions"]["torch"] == torch.__version__


def test_each_reward_has_a_named_line_and_preferences_have_no_token_accuracy():
    rows = [{"step": 1, "no_signal_share": 0, "reward": 2, "reward__a": 1, "reward_training": 0.5}]
    (axes,) = build_figure(*plots_of(rows)["reward_by_grader"], rows).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["_a", "training"]
    assert ["accuracy" in plots_of([{name: 1}]) for name in ("loss", "preference_accuracy")] == [True, False]


def test_a_plot_draws_each_metric_at_its_own_steps():
    rows = [{"step": 0, "eval_loss": 3}, {"step": 1, "loss": 2}, {"step": 2, "loss": 1}, {"step": 2, "eval_loss": 1.5}]
    (axes,) = build_figure("Loss", {"loss": "training", "eval_loss": "evaluation"}, rows).axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[1, 2], [2, 1]], [[0, 3], [2, 1.5]]]
