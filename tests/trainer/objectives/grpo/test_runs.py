"""Whole GRPO runs."""

from functools import partial

import pytest

from tests.support.grader_server import GraderServer
from tests.support.grids import full
from tests.support.plain_loop import assert_same_weights, load_plain, plain_train
from tests.support.plain_rewards import PlainGrpo
from tests.support.rows import merged, read_jsonl, write_jsonl
from tests.support.training import request_for, run_stage, signal_when, tiny_spec, train
from tuneyard.core import runs
from tuneyard.core.errors import ErrorCode
from tuneyard.core.files import remove_folder
from tuneyard.core.runs import Phase, WarningCode
from tuneyard.core.spec.parsing import parse_spec

pytestmark = pytest.mark.slow

ROWS = [{"prompt": "Say" + " it" * number} for number in range(7)]
STOPS = list(range(0, 259, 6))
REWARDS = [
    {"type": "regex", "name": "letter", "pattern": "[a-z]"},
    {"type": "regex", "name": "digit", "pattern": "[0-9]", "weight": 0.5},
]


@pytest.fixture(scope="module")
def grpo_spec(models, tmp_path_factory):
    prompts = write_jsonl(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", ROWS)

    def spec(family="llama", **changes):
        loss = {"type": "grpo", "rewards": REWARDS, "group_size": 3, "max_new_tokens": 6}
        model = models(family, eos_token_id=STOPS)
        return merged(tiny_spec(model, prompts, loss=loss, training={"batch_size": 3}), changes)

    return spec


def assert_equals_plain_loop(run, spec):
    model, loss = load_plain(spec["model"]), parse_spec(spec).loss
    batches = [ROWS[start : start + 3] for start in range(0, len(ROWS), 3) for _ in range(loss.updates)]
    plain = PlainGrpo(model, loss, ROWS, STOPS)
    history = plain_train(model, ROWS, spec, batches, objective=plain)
    assert run.column("loss") == pytest.approx(history["loss"], rel=1e-4, abs=2e-6)
    assert run.column("grad_norm") == pytest.approx(history["grad_norm"], rel=1e-4)
    assert any(history["grad_norm"])
    for name in plain.figures[0]:
        assert run.column(name) == pytest.approx([each[name] for each in plain.figures], rel=1e-5), name
    assert_same_weights(run.model(), model)


TWO_RANKS = {"gpus_per_node": 2, "micro_batch_tokens": 40}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"loss": {"variant": "dapo", "updates": 2, "temperature": 0.8}, "resources": TWO_RANKS | {"zero_stage": 3}},
        {"loss": {"variant": "gspo", "beta": 0.3}, "resources": TWO_RANKS, "batching": "pad"},
        full({"loss": {"variant": "dr_grpo"}, "resources": TWO_RANKS | {"zero_stage": 1, "share_prefixes": False}}),
        full({"family": "cohere", "resources": TWO_RANKS | {"zero_stage": 3}}),
        full({"family": "gemma2", "loss": {"beta": 0.1}, "resources": {"gradient_checkpointing": True}}),
    ],
)
def test_a_run_equals_the_plain_loop(grpo_spec, out, changes):
    spec = grpo_spec(**changes)
    assert_equals_plain_loop(train(spec, out), spec)


def test_a_run_that_stops_between_two_updates_goes_on_with_the_same_answers_on_other_ranks(grpo_spec, out):
    spec = grpo_spec(loss={"updates": 2}, checkpoint={"every_steps": 1})
    stopped = train(spec, out, before=partial(signal_when, Phase.TRAINING, 3), must_finish=False)
    assert (type(stopped.outcome), runs.checkpoint_steps(out)[-1]) == (runs.Stopped, 3)
    resumed = train(merged(spec, {"resources": TWO_RANKS}), out)
    assert_equals_plain_loop(resumed, spec)
    assert not resumed.warnings
    shown = read_jsonl(out / runs.ROLLOUTS)
    assert [(row["step"], len(row["answers"])) for row in shown] == [(1, 3), (3, 3), (5, 3)]
    assert len(list((out / runs.PRECOMPUTED / "rollouts").iterdir())) < 3


@pytest.mark.full
def test_lost_answers_are_sampled_again_with_a_warning(grpo_spec, out):
    spec = grpo_spec(loss={"updates": 2})
    train(spec, out, before=partial(signal_when, Phase.TRAINING, 3), must_finish=False)
    remove_folder(out / runs.PRECOMPUTED)
    resumed = train(spec, out)
    assert ([each.code for each in resumed.warnings], resumed.summary.steps) == ([WarningCode.WORK_REPEATED], 6)


@pytest.mark.parametrize("adapter", [None, full({"type": "lora", "base_bits": 4, "rank": 32, "alpha": 64})])
def test_the_held_out_reward_rises_and_a_task_that_is_learned_ends_as_a_success(grpo_spec, out, adapter):
    rewards = [{"type": "regex", "pattern": "^[a-z]", "weight": 2}]
    spec = grpo_spec(
        loss={"rewards": rewards, "group_size": 16, "max_new_tokens": 1, "signal_patience": 2},
        training={"max_steps": 40, "learning_rate": 5e-2, "weight_decay": 0},
        data={"eval_fraction": 0.2},
        evaluation={"every_steps": 20},
        adapter=adapter,
    )
    run = train(spec, out, plots=adapter is None)
    assert [(name, each.base, each.model) for name, each in run.summary.scores.items()] == [
        ("reward", 0, 2),
        ("regex", 0, 1),
    ]
    assert run.column("reward")[0] < 0.7
    assert run.summary.exported_eval.eval_loss is None
    assert "| `reward` |" in (out / "model/README.md").read_text()
    if adapter is None:
        assert run.column("no_signal_share")[-3:] == [1, 1, 1]
        assert [(out / runs.PLOTS / f"{name}.png").exists() for name in ("reward", "accuracy")] == [True, False]


def test_a_run_with_no_signal_fails_and_says_why_or_if_it_is_short_warns(grpo_spec, tmp_path):
    never = {"rewards": [{"type": "regex", "pattern": "unheard of"}]}
    failure = train(grpo_spec(loss=never | {"signal_patience": 2}), tmp_path / "1", must_finish=False).failure
    assert failure.code is ErrorCode.NO_SIGNAL
    assert "In 2 steps" in failure.message
    assert "Every answer earns 0." in failure.message
    short = train(grpo_spec(loss=never), tmp_path / "2")
    assert ([each.code for each in short.warnings], short.column("grad_norm")) == ([WarningCode.NO_SIGNAL], [0, 0, 0])


def test_an_outage_makes_the_run_wait_and_changes_nothing(grpo_spec, out):
    request = request_for(grpo_spec(loss={"rewards": [{"type": "http", "endpoint": "checker"}]}), out)
    with GraderServer() as server:
        server.score = lambda body: float(any("a" <= each <= "z" for each in body["sample"]["output_text"]))
        request, usual = request.model_copy(update={"endpoints": server.endpoints(concurrency=1)}), server.reply
        server.reply = lambda asked: usual(asked) if len(server.received) <= 13 else (404, {})  # In the second step.
        assert run_stage(request).failure.code is ErrorCode.GRADER_UNREACHABLE
        assert runs.checkpoint_steps(out) == [1]
        server.reply = usual
        assert isinstance(run_stage(request).outcome, runs.Finished)
    assert_equals_plain_loop(run_stage(request.to_export()), grpo_spec(loss={"rewards": REWARDS[:1]}))


def test_a_grader_reads_the_row_and_one_that_can_grade_no_row_is_refused_first(grpo_spec, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Hi"}]} | ({"label": "e"} if each else {}) for each in range(3)]
    data = {"train": str(write_jsonl(tmp_path / "a.jsonl", rows))}
    contains = {"type": "exact_match", "operation": "contains"}
    run = train(grpo_spec(data=data, loss={"rewards": [contains | {"reference": "{{item.label}}"}]}), tmp_path / "1")
    assert run.column("failed_share") == [pytest.approx(1 / 3)]
    assert WarningCode.GRADING in [each.code for each in run.warnings]
    spec = grpo_spec(loss={"rewards": [contains]})
    assert run_stage(request_for(spec, tmp_path / "2", runs.Stage.PREPARE)).failure.code is ErrorCode.INVALID_SPEC
