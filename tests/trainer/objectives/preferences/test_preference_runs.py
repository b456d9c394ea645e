"""Whatever the hardware settings and the interruptions, a preference run equals the plain loop."""

import itertools
import math
import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch
from peft import PeftModel

from tests.support.grids import full
from tests.support.plain_loop import assert_same_weights, load_plain
from tests.support.plain_preferences import PlainPreferences, plain_preference_run, rows_for
from tests.support.rows import merged, read_jsonl, write_jsonl
from tests.support.training import signal_when, tiny_spec, train
from tests.trainer.building.test_low_precision import rounded_base
from tests.trainer.compression.twins import INT3, SHARED
from tuneyard.core import runs
from tuneyard.core.runs import Phase, WarningCode
from tuneyard.core.spec.parsing import parse_spec
from tuneyard.trainer.batching.steps import StepPlan

pytestmark = pytest.mark.slow

DPO = {"type": "dpo", "beta": 0.3, "label_smoothing": 0.1, "sft_weight": 0.2}
IPO = {"type": "dpo", "beta": 0.5, "variant": "ipo"}
SIMPO = {"type": "simpo", "sft_weight": 0.1}
ORPO = {"type": "orpo", "beta": 0.5}
KTO = {"type": "kto", "beta": 0.3, "desirable_weight": 1.2}
# A margin is a small difference of sums of about a hundred, each of which is rounded in fp32.
CLOSE = {"rel": 1e-4, "abs": 1e-4}


@pytest.fixture
def job(models, tmp_path):
    def make(loss, model=None, seed=0, **changes):
        """In steps of 5, the last has one row: a second rank is idle there, and KTO has no baseline."""
        rows, held_out = rows_for(loss, 16, seed), rows_for(loss, 5, seed=1)
        spec = tiny_spec(model or models("llama"), write_jsonl(tmp_path / "train.jsonl", rows), loss=loss)
        spec["data"]["eval"] = str(write_jsonl(tmp_path / "eval.jsonl", held_out))
        return merged(merged(spec, {"evaluation": {"graders": []}}), changes), rows, held_out

    return make


def assert_equals_plain(run, model, spec, rows, held_out, batches=None):
    history, plain = plain_preference_run(model, rows, spec, batches)
    for name in ("loss", "grad_norm"):
        assert run.column(name) == pytest.approx(history[name], rel=1e-4), name
    for row, figures in zip(run.rows(), plain.figures, strict=True):
        assert {name: row[name] for name in figures} == pytest.approx(figures, **CLOSE), row["step"]
    last = run.rows("eval")[-1]
    assert last["eval_objective"] == pytest.approx(plain(held_out).item(), rel=1e-4)
    assert {name: last[f"eval_{name}"] for name in plain.figures[-1]} == pytest.approx(plain.figures[-1], **CLOSE)
    wanted = [(row["prompt"], row.get("chosen") or row["completion"]) for row in held_out if row.get("label", True)]
    assert last["eval_loss"] == pytest.approx(-torch.cat([plain.scored(model, *each) for each in wanted]).mean().item())


def _grid():
    # Micro-batches of one pair or row, of a few, and of the whole step.
    usual = [
        (DPO, 2, 3, "pack", 160),
        (KTO, 2, 3, "pack", 1),
        (SIMPO, 2, 2, "pad", 1),
        (ORPO, 1, 1, "pack", 4096),
        (IPO, 1, 2, "pad", 300),
    ]
    others = itertools.product((DPO, KTO), (1, 2), (1, 2, 3), ("pack", "pad"), (160,))
    return [*usual, *(full(*cell) for cell in others if cell not in usual)]


@pytest.mark.parametrize(("loss", "ranks", "stage", "batching", "tokens"), _grid(), ids=str)
def test_ranks_stages_and_batching(job, out, loss, ranks, stage, batching, tokens):
    resources = {"gpus_per_node": ranks, "zero_stage": stage, "micro_batch_tokens": tokens}
    spec, rows, held_out = job(loss, batching=batching, resources=resources)
    run, model = train(spec, out), load_plain(spec["model"])
    assert_equals_plain(run, model, spec, rows, held_out)
    assert_same_weights(run.model(), model, 3e-5)
    assert (out / "groundwork/reference").exists() == (loss["type"] in ("dpo", "kto"))
    if loss is KTO:
        assert max(run.column("kl")) > 0, "the baseline must be at work for this test to cover it"
    elif batching == "pack":
        prompts = sum(len(row["prompt"]) + len("1user\n1\n1assistant\n") for row in rows)
        assert sum(run.column("computed_tokens")) <= sum(run.column("tokens")) - prompts


@pytest.mark.parametrize(
    ("family", "noise"),
    [
        ("gpt2", {"attn_pdrop": 0.3, "embd_pdrop": 0.3, "resid_pdrop": 0.3}),
        full("llama", {"attention_dropout": 0.3}),
        full("bloom", {"attention_dropout": 0.3, "hidden_dropout": 0.3}),
        full("mamba", {}),
    ],
    ids=str,
)
def test_dropout_is_off_and_is_exported_as_it_was(job, models, out, family, noise):
    spec, rows, held_out = job({"type": "dpo"}, models(family, **noise), resources={"gradient_checkpointing": True})
    run = train(spec, out, plots=True)
    assert run.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert_equals_plain(run, load_plain(spec["model"]), spec, rows, held_out)
    for folder in (runs.MODEL, "checkpoints/step-000004"):
        assert run.json(f"{folder}/config.json").items() >= noise.items()
    assert {"margin.png", "preference_accuracy.png"} <= {path.name for path in (out / runs.PLOTS).iterdir()}
    assert f"{run.rows('eval')[-1]['eval_preference_accuracy']:.4f} |" in (out / "model/README.md").read_text()


def _with_full_logits():
    from tuneyard.trainer.forward import probe

    probe._PATHS[:] = probe._PATHS[-1:]


@pytest.mark.parametrize("loss", [DPO, full(KTO)], ids=str)
def test_the_path_with_full_logits(job, out, loss):
    spec, rows, held_out = job(loss)
    run = train(spec, out, before=_with_full_logits)
    assert "full logits" in run.log
    assert_equals_plain(run, load_plain(spec["model"]), spec, rows, held_out)


@pytest.mark.parametrize("loss", [full(DPO), full(KTO)], ids=str)
def test_compiled(job, out, loss):
    spec, rows, _ = job(loss, resources={"compile": True, "zero_stage": 3})
    run = train(spec, out)
    assert "compiled blocks" in run.log
    history, _ = plain_preference_run(load_plain(spec["model"]), rows, spec)
    assert run.column("loss") == pytest.approx(history["loss"], rel=1e-4)
    assert run.column("grad_norm") == pytest.approx(history["grad_norm"], rel=1e-4)


def _terminate_after_a_piece():
    from tuneyard.trainer.runtime.result_store import ResultStore

    put = ResultStore.put
    ResultStore.put = lambda *given: (put(*given), os.kill(os.getpid(), signal.SIGTERM))


def pieces_of(out):
    return {path: path.stat().st_ino for path in (out / "groundwork/reference").glob("[!.]*")}


@pytest.mark.parametrize("loss", [KTO, full(DPO)], ids=str)
def test_the_reference_outlasts_stops_and_its_own_loss(job, out, loss):
    spec, rows, held_out = job(loss, seed=5, data={"shuffle": True}, training={"epochs": 2})
    plan = StepPlan(parse_spec(spec), np.ones(len(rows)), np.arange(len(rows)))
    batches = [[rows[index] for index in plan.examples(step)] for step in range(1, 9)]
    if loss is KTO:
        longest = max(len(row["prompt"] + row["completion"]) for row in rows + held_out)
        spec["data"]["max_length"] = longest + len("1user\n1\n1assistant\n1\n")
        joined = [row["prompt"] + each[at - 1]["completion"] for each in batches for at, row in enumerate(each)]
        assert max(map(len, joined)) > longest + 1, "a mismatched answer must be cut for this test to cover that"
    train(spec, out, before=_terminate_after_a_piece, must_finish=False)
    [first] = pieces_of(out).items()
    train(spec, out, before=partial(signal_when, Phase.TRAINING, 2), must_finish=False)
    assert first in pieces_of(out).items()
    assert "Computing the reference" in (log := (out / runs.LOG).read_text())
    train(spec, out, before=partial(signal_when, Phase.TRAINING, 3), must_finish=False)
    assert "Computing the reference" not in (out / runs.LOG).read_text().removeprefix(log)

    shutil.rmtree(out / runs.PRECOMPUTED)
    run = train(spec | {"resources": {"gpus_per_node": 2, "zero_stage": 3}}, out)
    assert "Resuming after step 3" in run.log
    assert_equals_plain(run, load_plain(spec["model"]), spec, rows, held_out, batches)


def test_only_what_the_run_uses_is_scored(job, out):
    spec, _, _ = job({"type": "dpo"}, training={"max_steps": 2}, evaluation={"metric": "eval_preference_accuracy"})
    spec["checkpoint"], spec["evaluation"]["every_steps"] = {"export": "best"}, 1
    run = train(spec, out)
    assert f"log-probabilities of {2 * (10 + 5)} answers" in run.log
    start, *later = run.column("eval_preference_accuracy", "eval")
    assert run.summary.exported_eval.eval_preference_accuracy == max(later)
    assert (WarningCode.HELD_OUT_LOSS_ROSE in [each.code for each in run.warnings]) == (max(later) < start)


@pytest.mark.parametrize(
    ("loss", "adapter"), [(DPO, {"base_bits": 4, "rank": 4}), full(KTO, {}), full(ORPO, {})], ids=str
)
def test_with_an_adapter(job, tmp_path, out, loss, adapter):
    spec, rows, held_out = job(loss, adapter=adapter)
    start = train(merged(spec, {"training": {"max_steps": 0}}), tmp_path / "start")
    base = (rounded_base if adapter.get("base_bits") else load_plain)(spec["model"])
    plain = PeftModel.from_pretrained(base, start.output / "adapter", is_trainable=True)
    assert_equals_plain(train(spec, out), plain, spec, rows, held_out)


@pytest.mark.parametrize("start", [runs.MODEL, full("checkpoints/step-000004")])
def test_after_an_adapters_job_the_reference_has_that_adapter(job, models, data, tmp_path, out, start):
    supervised = train(tiny_spec(models("llama"), data, adapter={}), tmp_path / "supervised")
    spec, rows, held_out = job(DPO, supervised.output / start)
    adapted = PeftModel.from_pretrained(load_plain(models("llama")), supervised.output / "adapter")
    assert_equals_plain(train(spec, out), adapted.merge_and_unload().requires_grad_(True), spec, rows, held_out)


@pytest.mark.parametrize(
    "changes",
    [
        {"adapter": {}, "training": {"precision": "bf16"}},
        {"compression": INT3},
        full({"compression": SHARED, "adapter": {}, "resources": {"gpus_per_node": 2, "zero_stage": 3}}),
        full({"compression": INT3, "adapter": {}, "resources": {"gpus_per_node": 2, "zero_stage": 3}}),
        full({"compression": SHARED}),
        full({"training": {"precision": "bf16"}, "resources": {"gpus_per_node": 2, "zero_stage": 3}}),
    ],
    ids=str,
)
def test_the_reference_is_the_model_as_it_trains(job, out, changes):
    spec, _, held_out = job({"type": "dpo"}, **changes)
    run = train(spec, out)
    first, last = run.rows("eval")
    assert [run.column("loss")[0], first["eval_objective"]] == pytest.approx([math.log(2)] * 2, abs=1e-6)
    assert first["eval_preference_accuracy"] == 0.5
    assert last["eval_margin"] != 0
    if "compression" in changes:
        original = PlainPreferences(load_plain(spec["model"]), spec["loss"])
        chosen = torch.cat([original.scored(original.model, row["prompt"], row["chosen"]) for row in held_out])
        assert run.json(runs.COMPRESSION_REPORT)["original"]["eval_loss"] == pytest.approx(-chosen.mean().item())


@pytest.mark.full
def test_held_out_answers_are_graded_against_the_chosen_ones(job, out):
    spec, _, held_out = job({"type": "simpo"}, evaluation={"graders": [{"type": "exact_match"}]})
    run = train(spec, out)
    assert [row["expected"] for row in read_jsonl(out / runs.PREDICTIONS)] == [row["chosen"] for row in held_out]
    assert run.summary.scores["exact_match"].count == len(held_out)
