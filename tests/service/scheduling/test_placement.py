import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import failed, gpu_worker, worker
from tuneyard.core.hardware import Gpu
from tuneyard.core.jobs.leases import Lease, Member, Ticket
from tuneyard.core.jobs.workers import SetAside
from tuneyard.core.spec import Stage
from tuneyard.service.scheduling.placement.planning import place


def lease(stage, on, **changes):
    members = [Member(worker=name, slots=slots, expires_at=0, claim="c") for name, slots in on.items()]
    return Lease(token=1, stage=stage, members=members, **changes)


def ticket(number, slots=1, on=None, stop=None, **changes):
    stage = Stage.RUN if slots else Stage.PREPARE
    fields = {"priority": 0, "not_before": 0, "parents": [], "suspects": [], "pool": "default", "paused": False}
    fields |= {"nodes": len(on or "1"), "lease": on and lease(stage, on, stop=stop)}
    return Ticket(job_id=f"j{number}", sequence=number, stage=stage, slots=slots, **fields | changes)


def plan(tickets, workers, **options):
    records = [worker(*each) for each in workers.items()] if isinstance(workers, dict) else workers
    return place(tickets, records, now=10, **options)


def placed(tickets, workers):
    return {each.ticket.job_id: each.slots for each in plan(tickets, workers).placements}


def reasons(tickets, workers, **options):
    return {job_id: reason.code for job_id, reason in plan(tickets, workers, **options).waiting.items()}


def victims(tickets, workers):
    return {each.victim.job_id for each in plan(tickets, workers, preempt=True).preemptions}


def test_a_pause_that_the_hub_asks_of_one_job_holds_up_only_others_that_would_ask_it():
    def limited(asked_until):
        outage = failed("hub_unreachable").failure
        return ticket(1, slots=0, outage=outage, not_before=20, rate_limited_until=asked_until, uses_hub=True)

    others = [ticket(2, slots=0, uses_hub=True, project="a"), ticket(3, slots=0, project="b"), ticket(4, uses_hub=True)]
    workers = [worker("w", preparations=4)]
    assert reasons([limited(20), *others], workers) == {"j1": "outage", "j2": "outage"}
    assert reasons([limited(5), *others], workers) == {"j1": "outage"}


def test_priority_then_age():
    assert placed([ticket(2), ticket(1), ticket(3, priority=1)], {"w": 2}) == {"j3": {"w": [0]}, "j1": {"w": [1]}}


def test_small_jobs_do_not_starve_a_large_one_and_an_impossible_one_blocks_nobody():
    tickets = [ticket(1, on={"big": [0]}), ticket(2, slots=9), ticket(3, slots=2), ticket(4), ticket(5)]
    assert placed(tickets, {"big": 2, "small": 1}) == {"j4": {"small": [0]}}
    assert reasons(tickets, {"big": 2, "small": 1}) == {"j2": "too_large", "j3": "busy", "j5": "busy"}


def test_only_the_first_large_job_in_line_keeps_slots_idle():
    running = [ticket(1, on={"a": [0]}), ticket(2, on={"b": [0]})]
    assert placed(
        [*running, ticket(3, slots=2), ticket(4, slots=2), ticket(5), ticket(6)], {"a": 2, "b": 2}
    ).keys() == {"j5"}


def test_a_job_of_several_nodes_gets_them_under_an_endless_stream_of_small_jobs():
    rng, workers, running = random.Random(0), dict.fromkeys("abcd", 4), []
    large, small_jobs_started = ticket(16, slots=4, nodes=3), 0
    for turn in range(60):
        fresh = [ticket(16 * turn + number + (turn > 0)) for number in range(16)]
        started = placed([*running, *fresh, *[large] * (turn > 0)], workers)
        if large.job_id in started:
            break
        running += [ticket(int(job_id[1:]), on=on) for job_id, on in started.items()]
        small_jobs_started += len(started) * (turn > 0)
        running.pop(rng.randrange(len(running)))
    assert (len(started[large.job_id]), small_jobs_started > 0) == (3, True)


def test_preparation_takes_no_slot_goes_one_at_a_time_and_prefers_a_worker_that_does_not_train():
    tickets = [ticket(1, on={"w": [0]}), ticket(2, slots=0), ticket(3, slots=0), ticket(4, slots=0)]
    assert placed(tickets, {"cpu": 0, "w": 1}) == {"j2": {"cpu": []}, "j3": {"w": []}}
    assert reasons([ticket(1, slots=0, pool="other"), ticket(2)], {"cpu": 0}) == {"j2": "no_worker"}


def test_a_job_waits_for_its_back_off_and_all_its_parents_and_a_paused_one_for_nothing():
    tickets = [ticket(1, not_before=11), ticket(2, parents=["ended", "j4"]), ticket(3, parents=["ended"])]
    tickets.append(ticket(4, paused=True))
    assert placed(tickets, {"w": 4}) == {"j3": {"w": [0]}}
    assert reasons(tickets, {"w": 4}) == {"j1": "back_off", "j2": "parent_job"}


def test_a_job_stays_in_its_pool_and_off_workers_that_are_set_aside():
    aside = SetAside(code="silent", message="")
    workers = [worker("a"), worker("b", pool="night"), worker("c", pool="day", set_aside=aside)]
    tickets = [ticket(1, pool="night"), ticket(2, pool="night"), ticket(3, pool="day")]
    assert placed(tickets, workers) == {"j1": {"b": [0]}}
    assert "set aside" in plan(tickets, workers).waiting["j3"].message


def test_nodes_are_of_one_kind_and_can_reach_each_other():
    def gpu(name, model, address="10.0.0.1", **changes):
        return worker(name, gpus=[Gpu(id="0", model=model, memory_mib=1)], host=name, address=address, **changes)

    unlike = [
        gpu("a", "H100"),
        gpu("b", "A100"),
        worker("c"),
        gpu("d", "H100", "127.0.0.1"),
        gpu("e", "H100", version="9"),
    ]
    assert reasons([ticket(1, nodes=2)], unlike) == {"j1": "too_large"}
    assert placed([ticket(1, nodes=2)], [*unlike, gpu("f", "H100")]) == {"j1": {"a": [0], "f": [0]}}


def test_a_job_leaves_a_worker_that_it_crashed_on():
    busy = ticket(1, on={"b": [0]})
    assert placed([ticket(2, suspects=["a"])], {"a": 1, "b": 2}) == {"j2": {"b": [0]}}
    assert placed([busy, ticket(2, suspects=["a"])], {"a": 1, "b": 1}) == {"j2": {"a": [0]}}
    assert placed([busy, ticket(2, suspects=["a", "a"]), ticket(3)], {"a": 1, "b": 1}) == {"j3": {"a": [0]}}
    assert placed([ticket(2, suspects=["a", "a"])], {"a": 1}) == {"j2": {"a": [0]}}


def test_preemption_takes_the_fewest_lowest_and_youngest_and_only_when_allowed():
    running = [ticket(1, on={"a": [0]}), ticket(2, on={"a": [1]}), ticket(3, 2, on={"b": [0, 1]}, priority=1)]
    workers = {"a": 2, "b": 2}
    assert not plan([*running, ticket(4, priority=5)], workers).preemptions
    assert victims([*running, ticket(4)], workers) == set()
    assert victims([*running, ticket(4, priority=5)], workers) == {"j2"}
    assert victims([*running, ticket(4, 2, priority=5)], workers) == {"j1", "j2"}
    assert victims([*running, ticket(4, 2, nodes=2, priority=1)], workers) == set()
    assert victims([*running, ticket(4, 2, nodes=2, priority=2)], workers) == {"j1", "j2", "j3"}
    assert victims([ticket(1, 2, on={"a": [0, 1]}), ticket(2, on={"a": [2]}), ticket(3, 2, priority=1)], {"a": 3}) == {
        "j1"
    }


def test_no_more_is_preempted_while_room_is_on_its_way_and_that_room_is_kept():
    tickets = [
        ticket(1, on={"a": [0]}, stop="preemption"),
        ticket(2, 2, on={"b": [0, 1]}),
        ticket(3, 2, priority=1),
        ticket(4),
    ]
    assert victims(tickets, {"a": 2, "b": 2}) == set()
    assert reasons(tickets, {"a": 2, "b": 2}, preempt=True) == {"j3": "preempting", "j4": "busy"}


def test_a_job_takes_a_cpu_only_if_it_asks_for_one_or_its_pool_has_no_gpus():
    tickets = [ticket(1), ticket(2), ticket(3, device="cpu"), ticket(4, pool="b"), ticket(5, pool="b", device="gpu")]
    workers = [worker("cpu", 2), gpu_worker("gpu", 8), worker("other", 2, pool="b")]
    assert placed(tickets, workers) == {
        "j1": {"gpu": [0]},
        "j2": {"gpu": [1]},
        "j3": {"cpu": [0]},
        "j4": {"other": [0]},
    }
    assert "No GPU worker of the pool b" in plan(tickets, workers).waiting["j5"].message
    assert "No CPU worker" in plan(tickets, workers[1:]).waiting["j3"].message


@pytest.mark.parametrize(
    ("gpu_workers", "gpu_pools", "reason"),
    [
        ([gpu_worker("gpu")], (), "busy"),
        *(
            ([gpu_worker("gpu", set_aside=SetAside(code=code, message=""))], (), "no_worker")
            for code in ("silent", "drained")
        ),
        ([worker("gpu", 0, set_aside=SetAside(code="no_gpu", message=""))], (), "no_worker"),
        ([], {"default"}, "no_worker"),
    ],
)
def test_a_job_waits_for_gpus_that_it_cannot_have_now_and_holds_up_no_cpu_job(gpu_workers, gpu_pools, reason):
    tickets = [ticket(1, on={"gpu": [0]}), ticket(2), ticket(3, device="cpu")]
    assert reasons(tickets, [worker("cpu"), *gpu_workers], gpu_pools=gpu_pools) == {"j2": reason}


def test_a_job_that_has_no_worker_of_its_kind_keeps_no_turn_in_the_quota():
    tickets = [ticket(1, on={"gpu": [0]}), ticket(2, 2, device="cpu"), ticket(3)]
    assert reasons(tickets, [gpu_worker("gpu", 4)], quotas={"default": 2}) == {"j2": "quota"}


def test_a_job_stays_off_the_machines_that_are_too_small_for_it():
    small, smaller, large = (
        gpu_worker("small", host_gib=48),
        gpu_worker("smaller", host_gib=40),
        gpu_worker("large", 2, host_gib=400),
    )
    needy, other = ticket(2, too_small=(small.machine(1),), priority=1), ticket(3)
    assert placed([needy, other], [small, smaller, large]) == {"j2": {"large": [0]}, "j3": {"small": [0]}}
    busy = ticket(1, 2, on={"large": [0, 1]})
    waiting = plan([busy, needy, other], [small, large]).waiting
    assert (waiting.keys(), "too little memory" in waiting["j2"].message) == ({"j2"}, True)
    assert victims([busy, needy, ticket(4, on={"small": [0]})], [small, large]) == {"j1"}
    alone = plan([needy, other], [small]).waiting
    assert (alone.keys(), alone["j2"].code, "host memory" in alone["j2"].message) == ({"j2"}, "too_large", True)


def test_exports_hold_no_slot_until_they_outnumber_a_workers_slots():
    def started(exports):
        exporting = [ticket(number, lease=lease(Stage.EXPORT, {"w": []})) for number in range(exports)]
        return len(placed([*exporting, ticket(8), ticket(9)], {"w": 2}))

    assert [started(exports) for exports in range(5)] == [2, 2, 2, 1, 0]


shapes = st.tuples(st.integers(0, 5), st.integers(1, 2), st.integers(0, 2))


@given(st.lists(shapes, max_size=20), st.dictionaries(st.sampled_from("abc"), st.integers(0, 4)))
def test_no_slot_is_given_twice_and_each_job_gets_all_it_needs_or_a_reason(shapes, sizes):
    def tickets(started):
        return [
            ticket(number, slots, started.get(f"j{number}"), nodes=nodes if slots else 1, priority=priority)
            for number, (slots, nodes, priority) in enumerate(shapes)
        ]

    first = placed(tickets({})[::2], sizes)
    by_id = {each.job_id: each for each in tickets(first)}
    second = plan(tickets(first), sizes, preempt=True)
    assert sorted([*first, *second.waiting, *(each.ticket.job_id for each in second.placements)]) == sorted(by_id)
    everything = first | {each.ticket.job_id: each.slots for each in second.placements}
    taken = [(name, slot) for on in everything.values() for name, slots in on.items() for slot in slots]
    assert len(taken) == len(set(taken))
    assert all(slot < sizes[name] for name, slot in taken)
    for job_id, on in everything.items():
        assert [len(slots) for slots in on.values()] == [by_id[job_id].slots] * by_id[job_id].nodes
    assert all(each.victim.priority < each.in_favour_of.priority for each in second.preemptions)


def test_an_export_goes_to_a_worker_that_has_its_tool_and_holds_up_no_other_job():
    tickets = [ticket(1, slots=0, tool="llama.cpp"), ticket(2, slots=0)]
    assert placed(tickets, [worker("a"), worker("b", tools=["llama.cpp"])]) == {"j1": {"b": []}, "j2": {"a": []}}
    assert (placed(tickets, {"a": 1}), reasons(tickets, {"a": 1})) == ({"j2": {"a": []}}, {"j1": "no_worker"})
