"""Placing `serve` jobs, which take only what training leaves."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.service.scheduling.test_placement import plan, ticket
from tuneyard.core.jobs.leases import SERVER_PRIORITY


def server(number, **changes):
    return ticket(number, is_server=True, priority=SERVER_PRIORITY, **changes)


def outcome(tickets, workers, **options):
    made = plan(tickets, workers, **options)
    return {each.ticket.job_id for each in made.placements}, {each.victim.job_id for each in made.preemptions}


@pytest.mark.parametrize("preempt", [False, True])
def test_any_training_displaces_a_server_but_only_where_that_makes_room(preempt):
    running = [server(1, on={"w": [0]}), ticket(2, on={"w": [1]})]
    assert outcome([*running, ticket(3, priority=-1000)], {"w": 2}, preempt=preempt) == (set(), {"j1"})
    assert outcome([*running, ticket(3, priority=9)], {"w": 2}, preempt=preempt) == (set(), {"j1"})
    assert outcome([*running, ticket(3)], {"w": 3}, preempt=preempt) == ({"j3"}, set())
    assert outcome([*running, ticket(3, slots=2)], {"w": 2}, preempt=preempt) == (set(), set())


def test_a_server_that_is_on_its_way_out_saves_the_others():
    running = [server(1, on={"w": [0]}), server(2, on={"w": [1]}, stop="preemption")]
    assert outcome([*running, ticket(3)], {"w": 2}) == (set(), set())
    assert outcome([*running, ticket(3, slots=2)], {"w": 2}) == (set(), {"j1"})


def test_a_server_takes_no_slot_that_training_wants_or_that_is_kept_for_it():
    assert outcome([server(1), ticket(2, priority=-1000, project="other")], {"w": 1}) == ({"j2"}, set())
    assert outcome([server(1), ticket(2, on={"w": [0]}), ticket(3, slots=2)], {"w": 2}) == (set(), set())
    assert outcome([server(1), ticket(2)], {"w": 2}) == ({"j1", "j2"}, set())


def test_a_server_counts_against_the_quota_and_gives_that_up_too():
    options = {"quotas": {"default": 1}}
    assert plan([ticket(1, on={"w": [0]}), server(2)], {"w": 4}, **options).waiting["j2"].code == "quota"
    running = [server(1, on={"w": [0]}), server(2, on={"w": [1]}, project="other")]
    assert outcome([*running, ticket(3)], {"w": 4}, **options) == (set(), {"j1"})
    assert outcome([server(1), ticket(2)], {"w": 4}, **options) == ({"j2"}, set())


@pytest.mark.parametrize(("workers", "quotas"), [({"w": 1}, {}), ({"w": 4}, {"default": 1})])
def test_a_server_gives_way_to_another_once_it_has_had_its_turn(workers, quotas):
    for has_had_turn in (False, True):
        tickets = [server(1, on={"w": [0]}, has_had_turn=has_had_turn), server(2), server(3)]
        assert outcome(tickets, workers, quotas=quotas) == (set(), {"j1"} if has_had_turn else set())


def test_a_full_project_can_still_chat():
    assert outcome([server(1)], {"w": 1}, full_projects=["default"]) == ({"j1"}, set())


@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from("pq")), min_size=1, max_size=4),
    st.lists(st.sampled_from("pq"), min_size=6, max_size=6),
    st.booleans(),
)
def test_endless_chats_keep_no_training_from_its_slots(wanted, owners, preempt):
    """Each training ends in the round after it starts, and each server that ends is asked for again at once."""
    places = [{name: [slot]} for name in "ab" for slot in range(3)]
    running = [server(at, on=on, project=owner) for at, (on, owner) in enumerate(zip(places, owners, strict=True))]
    waiting = [ticket(10 + at, slots, project=owner) for at, (slots, owner) in enumerate(wanted)]
    for turn in range(1, 4 * len(wanted) + 1):
        fresh = [server(100 * turn + at, project=owner) for at, owner in enumerate(owners)]
        made = plan([*running, *waiting, *fresh], {"a": 3, "b": 3}, quotas={"p": 3}, preempt=preempt)
        gone = [each.victim for each in made.preemptions]
        running = [each for each in running if each not in gone]
        running += [server(t.sequence, on=on, project=t.project) for t, on in made.placements if t.is_server]
        waiting = [each for each in waiting if each.job_id in made.waiting]
    assert not waiting
