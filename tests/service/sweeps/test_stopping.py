"""The median rule."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import release, start
from tests.support.sweeps import DPO, GRPO, SPEC, advance, as_lines, begin, data_report, submit
from tuneyard.core import runs
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.sweeps import StopEarly, SweepSummary
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.service.sweeps.evidence import Evidence
from tuneyard.service.sweeps.stopping import Course, EarlyStopper, hopeless


def stopped(*figures, dead=(), **rule):
    """Each member has a figure after every tenth of its steps."""
    courses = [
        Course(number, [(tenth / 10, each) for tenth, each in enumerate(own, 1)], number not in dead, True)
        for number, own in enumerate(figures)
    ]
    return [each.course.id for each in hopeless(courses, StopEarly(**rule))]


def test_a_member_stops_once_most_others_were_better_at_the_same_progress():
    assert stopped([9, 9, 1], [9, 9, 2], [9, 9, 3]) == [2]
    assert stopped([9, 9, 1], [9, 9, 2], [9, 9, 3], [9, 9, 4], [9, 9, 5]) == [3, 4]
    assert stopped([9, 9, 4, 1], [9, 9, 4, 1], [9, 9, 3]) == [], "the others were worse when they were there"
    assert stopped([1, 1], [1, 1], [9, 9, 9]) == [], "the others have not got so far"
    assert stopped([1, 1], [1, 1], [9, 9]) == [], "it is too early"
    assert stopped([1, 1], [9, 9], after=0.2, min_peers=1) == [1]
    assert stopped([1] * 10, [1] * 10, [9] * 10) == [], "it has taken all its steps"
    assert stopped([1] * 3, [1] * 3, [9] * 3, dead=(0, 1)) == [], "it is the only one left"


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=10), min_size=2, max_size=7), st.integers(1, 3))
def test_the_leader_is_never_stopped(figures, peers):
    best = min(own[-1] for own in figures)
    assert all(figures[number][-1] > best for number in stopped(*figures, after=0, min_peers=peers))


@pytest.fixture
def halfway(store, storage, tmp_path):
    """A sweep whose members have these losses. The last has the best score, and ten times the steps."""

    def halfway(*losses, targets=(100, 100, 100), **changes):
        sweep = submit(store, len(losses), **{"stop_early": True} | changes)
        for number, (job_id, loss) in enumerate(zip(sweep.job_ids, losses, strict=True)):
            step = 50 if job_id == sweep.job_ids[-1] else 5
            rows = [
                {"kind": "eval", "step": 0, "eval_loss": 0, "eval_score_exact_match": 1},
                {"kind": "train", "step": step, "loss": 0},
                {"kind": "eval", "step": step, "eval_loss": loss, "eval_score_exact_match": number / 4},
            ]
            begin(store, storage, tmp_path, job_id, data_report(targets[number]) | {runs.METRICS: as_lines(rows)})
            advance(store, job_id, step=step, total_steps=2 * step, eval_loss=loss)
        return sweep

    return halfway


def review(store, storage, sweep):
    EarlyStopper(store, storage.outputs, Evidence(storage.outputs)).review()
    return [job.cancel_requested for job in store.members(sweep)]


def test_a_stopped_member_says_why_and_is_spared_once_it_is_resumed(store, storage, halfway):
    sweep = halfway(1, 2, 3)
    assert review(store, storage, sweep) == review(store, storage, sweep) == [False, False, True]
    job = release(store, sweep.job_ids[2], runs.Stopped())
    assert (job.status, job.cancel_reason.code) == ("cancelled", "stopped_early")
    assert "at 50% of its steps its eval_loss was 3, and the median of 2 other members 1.5" in job.cancel_reason.message
    assert store.events(job.id)[-1][1].message == job.cancel_reason.message
    for job_id in sweep.job_ids[:2]:
        release(store, job_id, runs.Finished())
    assert SweepSummary.of(sweep, store.members(sweep)).status == "succeeded"

    store.apply(job.id, transitions.resume)
    start(store, job.id)
    assert review(store, storage, sweep) == [False] * 3


@pytest.mark.parametrize("storage", ["folder"], indirect=True)
def test_it_is_opt_in_and_compares_scores_but_not_losses_over_other_tokens(store, storage, halfway):
    assert review(store, storage, halfway(1, 2, 3, stop_early=False)) == [False] * 3
    assert review(store, storage, halfway(1, 2, 3, targets=(1, 2, 3))) == [False] * 3
    by_score = halfway(1, 2, 3, targets=(1, 2, 3), spec=SPEC | {"evaluation": {"metric": "score"}})
    assert review(store, storage, by_score) == [True, False, False]


@pytest.fixture
def evaluated(store, storage, tmp_path):
    """A sweep whose members have these evaluations, one after every fourth of their steps."""

    def evaluated(*courses, pairs=(9, 9, 9), **changes):
        sweep = submit(store, len(courses), stop_early=True, **changes)
        for job_id, course, count in zip(sweep.job_ids, courses, pairs, strict=True):
            rows = as_lines({"kind": "eval", "step": step} | each for step, each in enumerate(course, 1))
            begin(store, storage, tmp_path, job_id, data_report(100, {"pairs": count}) | {runs.METRICS: rows})
            advance(store, job_id, step=len(course), total_steps=4, eval_reward=course[-1].get("eval_score_reward"))
        return sweep

    return evaluated


def prefers(accuracy, objective):
    return {"eval_preference_accuracy": accuracy, "eval_objective": objective, "eval_loss": objective}


@pytest.mark.parametrize("storage", ["folder"], indirect=True)
def test_preferences_stop_by_the_accuracy_of_the_step_that_would_be_exported(store, storage, evaluated):
    courses = [prefers(0.5, 0.1)], [prefers(0.7, 0.2)], [prefers(0.8, 0.3)]
    sweep = evaluated(*courses, spec=DPO, vary={"loss.beta": [0.1, 0.2, 0.3]})
    assert review(store, storage, sweep) == [True, False, False]
    why = release(store, sweep.job_ids[0], runs.Stopped()).cancel_reason.message
    assert "eval_preference_accuracy was 0.5, and the median of 2 other members 0.75" in why
    for changes in ({"pairs": (9, 9, 8)}, {"vary": {"loss.type": ["dpo", "simpo", "orpo"]}}):
        assert review(store, storage, evaluated(*courses, spec=DPO, **changes)) == [False] * 3

    # The first member's best checkpoint, which its loss chooses, is neither its latest nor its most accurate.
    courses = [prefers(0.9, 0.5), prefers(0.5, 0.1), prefers(0.9, 0.3)], *([each[0]] * 3 for each in courses[1:])
    sweep = evaluated(*courses, spec=DPO | {"checkpoint": {"export": "best"}})
    assert review(store, storage, sweep) == [True, False, False]


@pytest.mark.parametrize("storage", ["folder"], indirect=True)
def test_rewards_stop_by_a_shared_score_and_a_new_evaluation_voids_the_decision(store, storage, evaluated):
    courses = [[{"eval_score_reward": reward, "eval_score_hit": 1 / reward}] for reward in (1, 2, 3)]
    for vary, expected in [
        ({"loss.rewards.0.type": ["math", "exact_match", "json"]}, [False] * 3),
        ({"loss.rewards.1.weight": [1, 2, 3]}, [False, False, True]),
        ({"training.seed": [1, 2, 3]}, [True, False, False]),
    ]:
        sweep = evaluated(*courses, spec=GRPO, vary=vary)
        assert review(store, storage, sweep) == expected
    _, second, third = sweep.job_ids
    seen = {job.id: job.progress.held_out for job in store.members(sweep)}
    advance(store, second, step=2, total_steps=4, eval_reward=9)
    with pytest.raises(JobStateError, match="newer evaluation"):
        store.apply(second, transitions.stop_early, other=third, seen=seen, why="")


@pytest.mark.parametrize("storage", ["folder"], indirect=True)
def test_replicas_that_saw_different_leaders_cannot_stop_both(store, halfway):
    first, second = halfway(1, 2).job_ids

    def stop(job_id, leader, losses):
        store.apply(
            job_id, transitions.stop_early, other=leader, seen=dict(zip((first, second), losses, strict=True)), why=""
        )

    with pytest.raises(JobStateError, match="newer evaluation"):
        stop(first, second, (3, 2))
    stop(second, first, (1, 2))
    with pytest.raises(JobStateError, match="has gone on"):
        stop(first, second, (1, 2))
    assert not store.get(first).cancel_requested
