from hypothesis import given
from hypothesis import strategies as st

from tuneyard.core.jobs import Lease, Ticket
from tuneyard.core.runs import Stage
from tuneyard.service.placement import place


def ticket(number, slots=1, on=None, **changes):
    stage = Stage.TRAIN if slots else Stage.PREPARE
    lease = on and Lease(token=1, stage=stage, worker=on[0], slots=on[1], expires_at=0)
    defaults = {"priority": 0, "not_before": 0, "after": None}
    return Ticket(job_id=f"j{number}", sequence=number, stage=stage, slots=slots, lease=lease, **defaults | changes)


def placed(tickets, capacities):
    return [(each.job_id, each.worker, each.slots) for each in place(tickets, capacities, now=10)]


def test_priority_then_age():
    assert placed([ticket(2), ticket(1), ticket(3, priority=1)], {"w": 2}) == [("j3", "w", [0]), ("j1", "w", [1])]


def test_small_jobs_do_not_starve_a_large_one_and_an_impossible_one_blocks_nobody():
    tickets = [ticket(1, on=("big", [0])), ticket(2, slots=9), ticket(3, slots=2), ticket(4), ticket(5)]
    assert placed(tickets, {"big": 2, "small": 1}) == [("j4", "small", [0])]


def test_preparation_takes_no_slot_and_goes_one_at_a_time():
    assert placed([ticket(1, on=("w", [0])), ticket(2, slots=0), ticket(3, slots=0)], {"w": 1}) == [("j2", "w", [])]


def test_a_job_waits_for_its_back_off_and_its_parent():
    tickets = [ticket(1, not_before=11), ticket(2, after="j1"), ticket(3, after="ended")]
    assert placed(tickets, {"w": 4}) == [("j3", "w", [0])]


@given(st.lists(st.integers(0, 5), max_size=20), st.dictionaries(st.sampled_from("abc"), st.integers(1, 4)))
def test_no_slot_is_given_twice_over_two_rounds(sizes, capacities):
    half = [ticket(number, size) for number, size in enumerate(sizes) if number % 2]
    first = {job_id: (worker, slots) for job_id, worker, slots in placed(half, capacities)}
    second = placed([ticket(number, size, first.get(f"j{number}")) for number, size in enumerate(sizes)], capacities)
    assert not first.keys() & {job_id for job_id, _, _ in second}
    everything = first | {job_id: (worker, slots) for job_id, worker, slots in second}
    taken = [(worker, slot) for worker, slots in everything.values() for slot in slots]
    assert len(taken) == len(set(taken))
    assert all(slot < capacities[worker] for worker, slot in taken)
    assert all(len(slots) == sizes[int(job_id[1:])] for job_id, (_, slots) in everything.items())
