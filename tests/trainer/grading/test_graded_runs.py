"""Whole runs that grade their held-out answers."""

import os
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.grader_server import GraderServer
from tests.support.grids import full
from tests.support.models import DONE, load_published
from tests.support.rows import merged, read_jsonl, write_jsonl
from tests.support.training import request_for, run_stage, signal_when, tiny_spec, train
from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode
from tuneyard.core.runs import Phase, Stage, WarningCode

pytestmark = pytest.mark.slow

LABELS = {"a": "x", "b": "y", "c": "zz"}


def tickets(count, start=0):
    keys = list(LABELS)
    return [
        {"prompt": f"{'-' * (number % 4)}{number}{keys[number % 3]}", "response": LABELS[keys[number % 3]]}
        for number in range(start, start + count)
    ]


@pytest.fixture(scope="module")
def graded_spec(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    data, held_out = (
        write_jsonl(folder / "train.jsonl", tickets(30)),
        write_jsonl(folder / "eval.jsonl", tickets(9, 30)),
    )

    training = {"batch_size": 15, "epochs": 12, "learning_rate": 1e-2, "warmup_ratio": 0}
    base = tiny_spec(models("llama"), data, training=training, evaluation={"every_steps": 8})

    def spec(**changes):
        return merged(merged(base, {"data": {"eval": str(held_out)}}), changes)

    return spec


@pytest.fixture(scope="module")
def tuned(graded_spec, tmp_path_factory):
    return train(graded_spec(), tmp_path_factory.mktemp("tuned") / "out")


def plain_answers(folder, rows, tokens):
    tokenizer, model, answers = AutoTokenizer.from_pretrained(folder), load_published(folder), []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            ids = model.generate(
                **inputs, do_sample=False, max_new_tokens=tokens, eos_token_id=[0, DONE], pad_token_id=0
            )
        new = ids[0, inputs["input_ids"].shape[1] :].tolist()
        answers.append(tokenizer.decode(new[:-1] if new[-1] in (0, DONE) else new).strip())
    return answers


def check_against_plain_generate(run, base):
    rows, report = read_jsonl(run.output / runs.PREDICTIONS), run.json(runs.GRADING_REPORT)
    tokens = report["max_answer_tokens"]
    assert [row["answer"] for row in rows] == plain_answers(run.output / runs.MODEL, rows, tokens)
    assert [row["base_answer"] for row in rows] == plain_answers(base, rows, tokens)
    right = sum(row["answer"] == row["expected"] for row in rows)
    assert run.json(runs.SUMMARY)["scores"]["exact_match"]["model"] == pytest.approx(right / len(rows))
    return rows


def test_labels_are_graded_unasked_for_the_base_and_the_export(tuned, models):
    rows = check_against_plain_generate(tuned, models("llama"))
    assert [(row["line"], row["prompt"], row["expected"]) for row in rows] == [
        (line, row["prompt"], row["response"]) for line, row in enumerate(tickets(9, 30), 1)
    ]
    score = tuned.summary.scores["exact_match"]
    assert (score.base, score.count, score.failed) == (0, 9, 0)
    assert 0 < score.interval[0] < score.model <= score.interval[1]
    assert [row["step"] for row in tuned.rows("eval")] == [0, 8, 16, 24]
    assert {
        row["step"]: row["eval_score_exact_match"]
        for row in tuned.rows("eval")
        if len(row) > len(tuned.rows("eval")[1])
    } == {0: 0, 24: score.model}
    labels = tuned.json(runs.GRADING_REPORT)["graders"]["exact_match"]["labels"]
    assert [(each["label"], each["support"]) for each in labels["classes"]] == [("x", 3), ("y", 3), ("zz", 3)]
    assert (
        f"| `exact_match` | {score.describe(base=True)} | {score.describe()} | 9 |"
        in (tuned.output / "model/README.md").read_text()
    )
    assert tuned.json(runs.RESOLVED_SPEC)["spec"]["evaluation"]["graders"][0]["type"] == "exact_match"


def test_the_loss_s_standard_error_is_that_of_its_examples(tuned):
    model, tokenizer, losses = tuned.model(), AutoTokenizer.from_pretrained(tuned.output / runs.MODEL), []
    for row in tickets(9, 30):
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["response"]}]
        ids, count = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1]), len(row["response"]) + 1
        logits = model(ids[None]).logits[0, -count - 1 : -1].detach()
        losses.append((torch.nn.functional.cross_entropy(logits, ids[-count:], reduction="sum").item(), count))
    sums, counts = torch.tensor(losses, dtype=torch.float64).T
    residuals = sums - sums.sum() / counts.sum() * counts
    expected = residuals.std() / 9**0.5 / counts.mean()
    assert tuned.summary.exported_eval.eval_loss_error == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "stage", "more"),
    [
        ("llama", 3, {"adapter": {"type": "lora"}}),
        full("llama", 2, {}),
        full("llama", 3, {}),
        full("cohere", 3, {}),
    ],
)
def test_ranks_share_the_questions_and_give_the_export_s_answers(graded_spec, models, out, family, stage, more):
    spec = graded_spec(resources={"gpus_per_node": 2, "zero_stage": stage}, training={"epochs": 3}, **more)
    run = train(spec | {"model": str(models(family))}, out)
    assert len(check_against_plain_generate(run, models(family))) == 9


def test_a_score_chooses_the_export_and_stops_the_run(graded_spec, out):
    """The grader rewards what training unlearns, so the loss would choose otherwise."""
    wordy = {"type": "regex", "name": "wordy", "pattern": "(?s).{3}"}
    evaluation = {"graders": [wordy], "metric": "score", "every_steps": 1, "early_stopping": {"patience": 6}}
    run = train(graded_spec(evaluation=evaluation, checkpoint={"export": "best"}), out)
    rows = run.rows("eval")[1:]
    best = max(rows, key=lambda row: (row["eval_score_wordy"], -row["eval_objective"]))
    assert run.summary.exported_step == best["step"] != min(rows, key=lambda row: row["eval_loss"])["step"]
    assert (run.summary.stopped_early, run.summary.steps) == (True, 7)
    assert run.summary.scores["wordy"].model == best["eval_score_wordy"]
    predicted = read_jsonl(out / runs.PREDICTIONS)
    assert [row["answer"] for row in predicted] == plain_answers(out / runs.MODEL, predicted, 22)


def test_a_run_that_is_stopped_while_grading_ends_with_the_same_predictions(graded_spec, tuned, out):
    stopped = train(graded_spec(), out, before=partial(signal_when, Phase.EVALUATING, 24), must_finish=False)
    assert isinstance(stopped.outcome, runs.Stopped)
    resumed = train(graded_spec(), out)
    assert resumed.summary.scores == tuned.summary.scores
    assert (out / runs.PREDICTIONS).read_bytes() == (tuned.output / runs.PREDICTIONS).read_bytes()


def test_a_run_waits_out_its_metric_s_outage_but_not_an_answer_that_is_always_refused(graded_spec, out):
    evaluation = {"graders": [{"type": "http", "endpoint": "checker"}], "metric": "score", "every_steps": 2}
    request = request_for(graded_spec(evaluation=evaluation, training={"max_steps": 2}), out)
    with GraderServer() as server:
        request, usual = request.model_copy(update={"endpoints": server.endpoints()}), server.reply
        server.reply = lambda asked: usual(asked) if len(server.received) <= 9 else (404, {})
        assert run_stage(request).failure.code is ErrorCode.GRADER_UNREACHABLE
        assert runs.checkpoint_steps(out) == [2]

        server.reply = lambda asked: (404, {}) if asked.body["expected"] == "zz" else usual(asked)
        assert isinstance(run_stage(request).outcome, runs.Finished)
    score = run_stage(request.to_export()).summary.scores["http"]
    assert (score.count, score.failed, score.base_count) == (6, 3, 9)


def evaluation_of(model, data, output, /, **more):
    document = {"kind": "evaluate", "model": str(model), "data": {"eval": str(data)} | more.pop("data", {})} | more
    prepared = run_stage(request_for(document, output, Stage.PREPARE))
    return run_stage(request_for(document, output)) if isinstance(prepared.outcome, runs.Finished) else prepared


def test_compression_is_graded_against_the_original_and_its_export_scores_the_same_alone(
    graded_spec, tuned, tmp_path, out
):
    compression = {"type": "quantize", "format": "int2", "group_size": 16, "clip": False}
    spec = graded_spec(compression=compression, training={"max_steps": 1}) | {"model": str(tuned.output / runs.MODEL)}
    run = train(spec, out)
    score, report = run.summary.scores["exact_match"], run.json(runs.COMPRESSION_REPORT)
    assert score.base == tuned.summary.scores["exact_match"].model == report["original"]["scores"]["exact_match"]
    assert score.model == report["trained"]["scores"]["exact_match"]
    assert "exact_match" in report["compressed"]["scores"]

    answers = [row["answer"] for row in read_jsonl(out / runs.PREDICTIONS)]
    for number, (model, ranks) in enumerate([(out / runs.MODEL, 1), (runs.checkpoint_folder(out, 1), 2)]):
        alone = evaluation_of(model, spec["data"]["eval"], tmp_path / f"{number}", resources={"gpus_per_node": ranks})
        assert isinstance(alone.outcome, runs.Finished), alone.log
        assert [row["answer"] for row in read_jsonl(alone.output / runs.PREDICTIONS)] == answers
        assert (alone.summary.scores["exact_match"].model, alone.summary.scores["exact_match"].base) == (
            score.model,
            None,
        )
        assert alone.summary.exported_eval.eval_loss == pytest.approx(run.summary.exported_eval.eval_loss, rel=1e-4)


def test_prompts_alone_can_be_evaluated_and_a_grader_s_failures_are_counted(tuned, tmp_path, out):
    rows = [
        {"prompt": row["prompt"]} | ({"label": row["response"]} if number else {})
        for number, row in enumerate(tickets(9, 30))
    ]
    graders = [{"type": "exact_match", "reference": "{{item.label}}"}, {"type": "regex", "pattern": "^"}]
    run = evaluation_of(
        tuned.output / runs.MODEL, write_jsonl(tmp_path / "a.jsonl", rows), out, evaluation={"graders": graders}
    )
    assert isinstance(run.outcome, runs.Finished), run.log
    right = [row["scores"]["exact_match"] for row in read_jsonl(tuned.output / runs.PREDICTIONS)]
    assert [row["scores"]["exact_match"] for row in read_jsonl(out / runs.PREDICTIONS)] == [None, *right[1:]]
    assert [(each.count, each.failed) for each in run.summary.scores.values()] == [(8, 1), (9, 0)]
    assert run.summary.exported_eval is None
    assert [each.code for each in run.summary.warnings] == [WarningCode.GRADING]


def test_a_table_of_prompts_is_evaluated_unless_the_spec_maps_answers_that_it_lacks(tuned, tmp_path):
    (table := tmp_path / "a.csv").write_text("prompt\nHi\nHello\n")
    model, evaluation = tuned.output / runs.MODEL, {"graders": [{"type": "regex", "pattern": "^"}]}
    assert evaluation_of(model, table, tmp_path / "1", evaluation=evaluation).summary.scores["regex"].count == 2
    mistyped = evaluation_of(model, table, tmp_path / "2", evaluation=evaluation, data={"columns": {"response": "tem"}})
    assert "tem" in mistyped.failure.message


def test_an_evaluation_names_its_own_keys_and_leaves_a_run_s_folder_alone(tuned, tmp_path, out):
    model, summary = tuned.output / runs.MODEL, (tuned.output / runs.SUMMARY).read_bytes()
    assert "data.eval has no rows" in evaluation_of(model, write_jsonl(tmp_path / "a.jsonl", []), out).failure.message
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Hi", "chosen": "Hello", "rejected": "No"}])
    message = evaluation_of(model, pairs, tmp_path / "pairs").failure.message
    assert "to score the better answers alone" in message
    assert "loss.type" not in message
    data = write_jsonl(tmp_path / "b.jsonl", tickets(2))
    assert evaluation_of(model, data, tuned.output).failure.code is ErrorCode.RESUME_MISMATCH
    assert (tuned.output / runs.SUMMARY).read_bytes() == summary


@pytest.mark.parametrize(
    ("rows", "evaluation", "said"),
    [
        ([{"text": "Some text."}], {"graders": [{"type": "exact_match"}]}, "it is plain text"),
        (tickets(6), {"metric": "json"}, '"auto" chose exact_match'),
        (tickets(6), {"graders": [{"type": "exact_match", "reference": "{{item.lable}}"}]}, "lable"),
    ],
)
def test_what_cannot_be_graded_is_refused_before_training(graded_spec, tmp_path, out, rows, evaluation, said):
    spec = graded_spec(data={"eval": str(write_jsonl(tmp_path / "a.jsonl", rows))}, evaluation=evaluation)
    failure = run_stage(request_for(spec, out, Stage.PREPARE)).failure
    assert failure.code is ErrorCode.INVALID_SPEC
    assert said in failure.message


def _without_room_on_the_second_rank():
    from tuneyard.trainer.grading import answering

    if os.environ["RANK"] == "1":
        answering.free_bytes = lambda *_: 0


def test_grading_that_nobody_asked_for_is_left_out_where_a_prompt_would_not_fit(graded_spec, out):
    spec = graded_spec(training={"max_steps": 1}, resources={"gpus_per_node": 2, "zero_stage": 3})
    run = train(spec, out, before=_without_room_on_the_second_rank)
    assert not run.summary.scores
    assert any("would not fit" in each.message for each in run.warnings)
