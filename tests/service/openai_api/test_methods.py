"""DPO, reinforcement and graders through OpenAI's SDK. `end_to_end/test_service.py` trains such jobs."""

import json
import threading

import pytest

from tests.support.api import SPEC
from tests.support.grader_server import KEY
from tests.support.jobs import failed, run
from tests.support.openai_sdk import ignoring_deprecation, refused, upload
from tuneyard.service.openai_api import grading

pytestmark = [pytest.mark.slow, ignoring_deprecation]

TEXTS = {"input": "{{ sample.output_text }}", "reference": "{{item.answer}}"}
CHECK = {"type": "string_check", "name": "Right answer?", "operation": "eq"} | TEXTS
SIMILAR = {"type": "text_similarity", "name": "close", "evaluation_metric": "rouge_1", "pass_threshold": 0.9} | TEXTS
ASKING = [
    {"role": "developer", "content": "Be fair."},
    {"role": "user", "content": [{"type": "input_text", "text": "{{item.answer}}?"}, "{{sample.output_text}}"]},
]
SAMPLING = {"max_completions_tokens": 99, "seed": 1, "reasoning_effort": "low"}
SCORE = {"type": "score_model", "name": "rated", "model": "judge-model", "input": ASKING}
SCORE |= {"range": [1, 5], "sampling_params": SAMPLING}
LABEL = {"type": "label_model", "name": "kind", "model": "referee", "input": ASKING}
LABEL |= {"labels": ["good", "bad"], "passing_labels": ["good"]}
PYTHON = {"type": "python", "name": "code", "source": "def grade(sample, item): return 1"}


def multi(formula, graders):
    return {"type": "multi", "name": "all", "graders": graders, "calculate_output": formula}


def reinforcement(grader=CHECK, **hyperparameters):
    return {"type": "reinforcement", "reinforcement": {"grader": grader, "hyperparameters": hyperparameters}}


@pytest.fixture
def graders(team):
    return team.sdk.fine_tuning.alpha.graders


def test_dpos_parameters_become_the_spec_and_come_back_as_given(api, team):
    wanted = {"n_epochs": 3, "batch_size": 4, "learning_rate_multiplier": 1.8, "beta": 0.3}
    method = {"type": "dpo", "dpo": {"hyperparameters": wanted}}
    job = team.jobs.retrieve(team.jobs.create(**team.job, method=method).id)
    spec = api.store.get(job.id).spec
    assert job.method.to_dict() == method
    assert (spec.loss.type, spec.loss.beta, spec.training.learning_rate) == ("dpo", 0.3, 1.8e-6)
    for bare in ({}, {"dpo": {"hyperparameters": dict.fromkeys(wanted, "auto")}}):
        used = team.jobs.create(**team.job, method={"type": "dpo"} | bare).method.dpo.hyperparameters
        assert used.to_dict() == dict.fromkeys(wanted, "auto") | {"beta": 0.1}


def test_reinforcements_parameters_become_the_spec_and_come_back_as_given(api, team):
    method = reinforcement(
        n_epochs=2,
        batch_size=4,
        learning_rate_multiplier=3,
        compute_multiplier=0.5,
        eval_interval=5,
        eval_samples=7,
        reasoning_effort="low",
    )
    given = team.job | {"method": method, "validation_file": upload(team.sdk).id, "metadata": {"run": "7"}}
    job = team.jobs.create(**given)
    assert [(each.method.to_dict(), each.metadata) for each in team.jobs.list()] == [(method, {"run": "7"})]
    spec = api.store.get(job.id).spec
    assert (spec.loss.group_size, spec.training.learning_rate, spec.loss.score) == (4, 3e-6, "Right_answer")
    assert (spec.evaluation.every_steps, spec.evaluation.max_graded) == (5, 7)
    assert spec.data.template_options == {"reasoning_effort": "low"}
    assert team.jobs.create(**given, extra_headers={"x-stainless-retry-count": "1"}).id == job.id
    run(api.store, job.id, failed("no_signal"))
    assert team.jobs.retrieve(job.id).error.param == "method.reinforcement.grader"

    plain = team.jobs.create(**team.job, method=reinforcement(reasoning_effort="default", eval_samples="auto"))
    assert (plain.metadata, api.store.get(plain.id).spec.data.template_options) == (None, {})


@pytest.mark.parametrize("grader", [CHECK, SIMILAR, SCORE, multi("2 * kind", LABEL)], ids=lambda grader: grader["type"])
def test_a_grader_comes_back_as_it_was_sent(team, grader):
    job = team.jobs.retrieve(team.jobs.create(**team.job, method=reinforcement(grader)).id)
    assert job.method.reinforcement.grader.to_dict() == grader
    assert team.sdk.fine_tuning.alpha.graders.validate(grader=grader).grader.to_dict() == grader


def test_what_the_sdks_types_have_no_room_for_comes_back_in_a_form_that_can_be_sent_again(api, team):
    nameless = {key: value for key, value in CHECK.items() if key != "name"} | {"operation": "neq"}
    for grader in (LABEL, nameless, multi("type + b", {"type": SCORE, "b": nameless})):
        first = team.jobs.create(**team.job, method=reinforcement(grader))
        again = team.jobs.create(**team.job, method=first.method.to_dict())
        assert again.method == first.method
    one, other = (api.store.get(job.id).spec.loss for job in (first, again))
    assert (one, list(one.rewards[0].graders)) == (other, ["type", "b"])


def test_native_jobs_show_the_nearest_method_and_no_grader_that_is_not_theirs(api, team):
    sent = api.store.get(team.jobs.create(**team.job, method=reinforcement()).id).spec.model_dump(mode="json")
    held_out = {"data": SPEC["data"] | {"eval_fraction": 0.1}, "evaluation": {"metric": "score"}}
    for spec, method in [
        (SPEC | held_out | {"loss": {"type": "kto"}}, "dpo"),
        (sent | {"loss": {"type": "grpo", "rewards": [{"type": "math"}]}}, "reinforcement"),
    ]:
        job = team.jobs.retrieve(api.call("POST", "/jobs", team.key, json=spec).json()["id"])
        assert (job.method.type, job.loss, job.method.reinforcement) == (method, spec["loss"]["type"], None)


@pytest.mark.parametrize(
    ("grader", "key", "saying"),
    [
        (PYTHON, "type", '"python" is not supported'),
        (multi("a + b", {"a": CHECK, "b": PYTHON}), "graders.b.type", '"python" is not supported'),
        ({"type": "http", "endpoint": "checker"}, "type", '"string_check"'),
        (multi("a", {"a": multi("b", {"b": CHECK})}), "graders.a.type", '"string_check"'),
        (multi("a + c", {"a": CHECK}), "calculate_output", "c"),
        (multi("a", {"a": CHECK | {"input": "{{sample.nothing}}"}}), "graders.a.input", "output_text"),
        (SIMILAR | {"evaluation_metric": "cosine"}, "evaluation_metric", "embedding model"),
        (SCORE | {"model": "gpt-4o"}, "model", "choose from referee, or"),
        (SCORE | {"model": "private-model"}, "model", "choose from referee, or"),
        (SCORE | {"model": "checker"}, "model", "choose from referee, or"),
        (SCORE | {"url": "anywhere"}, "url", "not supported"),
        (SCORE | {"range": [5, 1]}, "range", "worst score"),
        (SCORE | {"input": ASKING[:1]}, "input", "never shows the judge the answer"),
        (SCORE | {"sampling_params": {"top_p": 2}}, "sampling_params.top_p", "1"),
        (
            SCORE | {"input": [{"role": "user", "content": {"type": "input_image", "image_url": "a"}}]},
            "input.0.content.type",
            "only text",
        ),
        (LABEL | {"passing_labels": ["fine"]}, "passing_labels", "among labels"),
    ],
)
def test_a_bad_grader_is_refused_alike_everywhere_by_its_own_key(team, graders, grader, key, saying):
    with refused(400, f"method.reinforcement.grader.{key}", saying):
        team.jobs.create(**team.job, method=reinforcement(grader))
    with refused(400, f"grader.{key}", saying):
        graders.validate(grader=grader)
    with refused(400, f"grader.{key}", saying):
        graders.run(grader=grader, model_sample="a")
    assert not team.jobs.list().data


def test_bad_hyperparameters_are_refused_by_name(team):
    place = "method.reinforcement.hyperparameters"
    for changes, param, saying in [
        (
            {"method": {"type": "dpo", "dpo": {"hyperparameters": {"beta": 1e9}}}},
            "method.dpo.hyperparameters.beta",
            "1",
        ),
        ({"method": reinforcement(compute_multiplier=0.1)}, f"{place}.compute_multiplier", "0.25 to 128"),
        ({"method": reinforcement(eval_interval=2)}, f"{place}.eval_interval", "needs a validation_file"),
        ({"method": reinforcement(beta=2)}, f"{place}.beta", "not supported"),
        ({"method": reinforcement(), "metadata": {"openai_grader": "a"}}, "metadata.openai_grader", "another key"),
    ]:
        with refused(400, param, saying):
            team.jobs.create(**team.job | changes)


@pytest.mark.parametrize(
    ("operation", "rewards"),
    [("eq", [1, 0, 0, 0]), ("ne", [0, 1, 1, 1]), ("like", [1, 1, 0, 0]), ("ilike", [1, 1, 1, 0])],
)
def test_a_string_check_is_literal(graders, operation, rewards):
    grader, item = CHECK | {"operation": operation}, {"answer": "Paris"}
    samples = ("Paris", "Paris ", "In PARIS.", "Par")
    assert [graders.run(grader=grader, model_sample=each, item=item).reward for each in samples] == rewards


def test_a_run_gives_each_parts_reward_and_the_judges_tokens(graders, judge, monkeypatch):
    monkeypatch.setattr(judge, "judge", lambda messages: "Label: bad" if "Label:" in str(messages) else "Score: 9")
    judge.received.clear()
    city = CHECK | {"input": "{{sample.output_json.city}}"}
    grader = multi("a + 10 * b + 100 * c + 1000 * d", {"a": SIMILAR, "b": city, "c": SCORE, "d": LABEL})
    result = graders.run(grader=grader, model_sample='{"city": "Paris"}', item={"answer": "Paris"})

    assert result.sub_rewards == pytest.approx({"a": 2 / 3, "b": 1, "c": 5, "d": 0})
    assert result.reward == result.metadata.scores["all"] == pytest.approx(510 + 2 / 3)
    assert (result.metadata.token_usage, any(result.metadata.errors.to_dict().values())) == (20, False)
    assert result.api_model_grader_token_usage_per_model["judge-model"]["completion_tokens"] == 3
    (asked,) = (each.body for each in judge.received if "seed" in each.body)
    system, question = asked.pop("messages")
    assert asked == {"model": "judge-model", "max_completion_tokens": 99, "seed": 1, "reasoning_effort": "low"}
    assert (system["role"], question["content"].startswith('Paris?\n{"city": "Paris"}')) == ("system", True)


def test_a_run_that_fails_says_why_and_shows_nothing_of_the_endpoint(graders, judge, monkeypatch):
    def flags(grader, **item):
        result = graders.run(grader=grader, model_sample="a", item=item)
        errors = result.metadata.errors.to_dict()
        assert (result.reward, result.metadata.scores, bool(errors["message"])) == (0, {}, True)
        assert not any(secret in json.dumps(errors) for secret in (KEY, judge.url))
        return [name for name, value in errors.items() if value is True]

    assert flags(CHECK) == ["invalid_variable_error"]
    assert flags(multi("1 / a", {"a": CHECK}), answer="b") == ["formula_parse_error"]
    monkeypatch.setattr(judge, "judge", lambda _: "Who can say?")
    assert flags(SCORE, answer="b") == ["model_grader_parse_error"]
    monkeypatch.setattr(judge, "reply", lambda _: (400, {"error": f"{KEY} may not ask this"}))
    assert flags(SCORE, answer="b") == ["model_grader_server_error"]


def test_a_run_gives_up_on_a_judge_that_never_answers(judge, monkeypatch):
    is_over = threading.Event()
    monkeypatch.setattr(judge, "reply", lambda _: (is_over.wait(30), (500, {}))[1])
    monkeypatch.setattr(grading, "MOST_SECONDS", 0.1)
    wanted = grading.OpenAIRunRequest(grader=SCORE, model_sample="a", item={"answer": "a"})
    result = grading.run(wanted, "any", judge.endpoints())
    is_over.set()
    assert (result.reward, result.metadata.errors.unresponsive_reward_error) == (0, True)
