"""The ranking, and what it says of noise."""

import math

import pytest

from tests.support.jobs import failed, run
from tests.support.sweeps import DPO, GRPO, SPEC, TIDY, finish, submit
from tuneyard.service.sweeps import ranking
from tuneyard.service.sweeps.evidence import Evidence

pytestmark = pytest.mark.slow

in_a_folder = pytest.mark.parametrize("storage", ["folder"], indirect=True)


@pytest.fixture
def ranked(store, storage, tmp_path):
    """Each result is what `finish` takes. The ranking comes with its members' numbers, best first."""

    def ranked(*results, **changes):
        sweep = submit(store, len(results), **changes)
        for job_id, result in zip(sweep.job_ids, results, strict=True):
            if result == "fails":
                run(store, job_id, failed("no_targets"))
            elif result != "waits":
                finish(store, storage, tmp_path, job_id, **result)
        found = ranking.rank(sweep, store.members(sweep), Evidence(storage.outputs))
        assert found.best == (found.ranking[0].id if found.ranking else None)
        return found, [sweep.job_ids.index(each.id) for each in found.ranking]

    return ranked


def right(count, loss=1, of=100, **more):
    return {"loss": loss, "grades": [1] * count + [0] * (of - count)} | more


def test_scores_rank_before_losses_and_pairing_tells_what_their_intervals_cannot(ranked):
    found, order = ranked(right(50, loss=0.1), "fails", right(60, loss=3), right(60, loss=2, targets=7), "waits")
    assert (order, found.metric.name, found.within_noise) == ([3, 2, 0], "hit", True)
    assert [(each.value, each.within_noise) for each in found.ranking] == [(0.6, None), (0.6, True), (0.5, False)]
    best, _, last = found.ranking
    assert (last.is_paired, last.interval[1] > best.interval[0]) == (True, True)
    # Ten wins and no loss, to which Agresti and Min add half of each.
    margin = 1.96 * math.sqrt(11 - 100 / 102) / 102
    assert last.gap_interval == pytest.approx((10 / 102 - margin, 10 / 102 + margin), abs=1e-5)
    assert "best so far" in found.verdict
    assert "within the noise: 1 other member may" in found.verdict


@in_a_folder
def test_a_failed_grade_is_no_zero_and_a_member_with_no_grade_has_no_rank(ranked):
    grades = ([1] * 30 + [0] * 5, [None] * 20 + [1] * 10 + [0] * 5, [None] * 35)
    found, order = ranked(*({"loss": 1, "grades": each} for each in grades))
    assert (order, found.within_noise, sum(found.ranking[1].gap_interval)) == ([0, 1], True, pytest.approx(0))


@in_a_folder
def test_members_past_the_first_are_compared_by_their_intervals(ranked, monkeypatch):
    monkeypatch.setattr(ranking, "MOST_PAIRED", 2)
    found, _ = ranked(right(60), right(50), right(49), right(10))
    verdicts = [(each.is_paired, each.within_noise) for each in found.ranking[1:]]
    assert verdicts == [(True, False), (False, True), (False, False)]
    assert found.within_noise is False


@pytest.mark.parametrize(("error", "is_within"), [(0.037, True), (0.035, False), (None, None)])
@in_a_folder
def test_losses_are_the_exports_and_their_noise_is_their_standard_errors(ranked, error, is_within):
    found, order = ranked({"loss": 2.1, "eval_loss_error": error}, {"loss": 2, "eval_loss_error": error})
    assert (order, found.metric.name, found.within_noise) == ([1, 0], "eval_loss", is_within)


@in_a_folder
def test_a_losss_own_metric_counts_only_if_it_means_the_same_for_all(ranked):
    results = {"loss": 1, "eval_tempered_loss": 5}, {"loss": 2, "eval_tempered_loss": 4}
    gem = SPEC | {"loss": {"type": "gem"}}
    assert ranked(*results, spec=gem)[1] == [1, 0]
    assert ranked(*results, spec=gem, vary={"loss.beta": [0.5, 0.9]})[1] == [0, 1]


@in_a_folder
def test_what_cannot_be_compared_has_no_winner(ranked):
    models = {"vary": {"model": ["a/b", "c/d"]}}
    assert ranked({"loss": 2}, {"loss": 1}, **models)[1] == [1, 0]
    for results, words in (
        (({"loss": 2}, {"loss": 1, "targets": 300}), "different tokenizers"),
        ((right(5), right(9, first_line=2)), "different examples"),
        (("fails", "fails"), "No member has succeeded"),
    ):
        found, order = ranked(*results, **models)
        assert (order, words in found.verdict) == ([], True)


def prefers(accuracy, objective=1, loss=1, **counts):
    figures = {"eval_preference_accuracy": accuracy, "eval_objective": objective}
    return {"loss": loss, "preferences": counts or {"pairs": 100, "too_long": 900}} | figures


@in_a_folder
def test_preferences_rank_by_accuracy_whose_noise_follows_from_the_pairs(ranked):
    betas = {"spec": DPO, "vary": {"loss.beta": [0.1, 0.5, 1]}}
    found, order = ranked(prefers(0.5, objective=0.1, loss=0.1), prefers(0.8), prefers(0.7), **betas)
    assert (order, found.metric.name, found.metric.is_score) == ([1, 2, 0], "eval_preference_accuracy", True)
    assert [(each.count, each.within_noise) for each in found.ranking] == [(100, None), (100, True), (100, False)]
    assert found.ranking[0].interval == pytest.approx((0.7112, 0.8666), abs=1e-4)  # Wilson's, for 80 of 100.
    assert "within the noise: 1 other member may" in found.verdict

    many = {"desirable": 600, "undesirable": 400}
    found, _ = ranked(prefers(0.8, **many), prefers(0.7, **many), spec=SPEC | {"loss": {"type": "kto"}})
    assert (found.ranking[0].count, found.within_noise) == (1000, False)


@in_a_folder
def test_a_preference_loss_counts_only_where_it_has_one_scale(ranked):
    betas = {"vary": {"loss.beta": [0.1, 0.5]}}
    tied = prefers(1, objective=0.6, loss=1), prefers(1, objective=0.2, loss=2)
    assert [ranked(*tied, spec=DPO, **changes)[1] for changes in ({}, betas)] == [[1, 0], [0, 1]]

    results = prefers(0.9, objective=0.6, loss=3), prefers(0.6, objective=0.2, loss=2)
    for metric, changes, used, order in [
        ("eval_objective", {}, "eval_objective", [1, 0]),
        ("eval_objective", betas, "eval_preference_accuracy", [0, 1]),
        ("eval_loss", betas, "eval_loss", [1, 0]),
    ]:
        found = ranked(*results, spec=DPO | {"evaluation": {"metric": metric}}, **changes)
        assert (found[0].metric.name, found[1]) == (used, order)


@in_a_folder
def test_accuracies_that_measure_different_things_have_no_winner_unless_a_grader_gives_one(ranked):
    results, models = (prefers(0.6), prefers(0.9)), {"model": ["a/b", "c/d"]}
    for vary in (models, {"loss.type": ["dpo", "simpo"]}):
        found, order = ranked(*results, spec=DPO, vary=vary)
        assert (order, "measure different things" in found.verdict) == ([], True)
    assert ranked(*results, spec=DPO, vary={"loss.type": ["orpo", "simpo"]})[1] == [1, 0]
    assert ranked(results[0] | right(9), results[1] | right(5), spec=DPO, vary=models)[1] == [0, 1]
    assert "different examples" in ranked(prefers(0.6), prefers(0.9, pairs=99), spec=DPO)[0].verdict


@in_a_folder
def test_rewards_rank_by_a_score_that_is_graded_alike_for_all(ranked):
    def earns(hits, tidy, other):
        grades = {name: right(count)["grades"] for name, count in (("hit", hits), ("tidy", tidy), ("other", other))}
        rewards = [hit + neat / 2 for hit, neat in zip(grades["hit"], grades["tidy"], strict=True)]
        return {"loss": None, "grades": {"reward": rewards} | grades}

    results = earns(60, 0, 1), earns(50, 100, 2)
    weights, other = {"loss.rewards.1.weight": [0.5, 5]}, {"graders": [TIDY | {"name": "other"}]}
    for evaluation, vary, name, order, is_within in [
        ({}, {"loss.group_size": [4, 8]}, "reward", [1, 0], False),
        ({"metric": "hit"}, {"loss.group_size": [4, 8]}, "hit", [0, 1], False),
        ({}, weights, "hit", [0, 1], False),
        (other, weights, "other", [1, 0], True),
    ]:
        found, places = ranked(*results, spec=GRPO | {"evaluation": evaluation}, vary=vary)
        assert (found.metric.name, places, found.within_noise) == (name, order, is_within)
        assert found.ranking[1].is_paired
    for vary in ({"loss.rewards.0.type": ["math", "exact_match"]}, {"loss.rewards.0.weight": [-1, -2]}):
        found, order = ranked(*results, spec=GRPO, vary=vary)
        assert (order, "rewards differ" in found.verdict) == ([], True)


@in_a_folder
def test_each_file_is_read_once(store, storage, tmp_path, monkeypatch):
    sweep, evidence = submit(store, 2), Evidence(storage.outputs)
    for count, job_id in enumerate(sweep.job_ids):
        finish(store, storage, tmp_path, job_id, **right(count))
    first = ranking.rank(sweep, store.members(sweep), evidence)
    monkeypatch.setattr(type(storage.outputs), "open", lambda *_: pytest.fail("It was read again."))
    assert first.ranking[1].is_paired
    assert ranking.rank(sweep, store.members(sweep), evidence) == first
