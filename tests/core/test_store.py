import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tuneyard.core import transitions
from tuneyard.core.errors import ErrorCode, Failure
from tuneyard.core.jobs import Status, new_id
from tuneyard.core.runs import Failed, Finished, Stage, Stopped
from tuneyard.core.spec_parsing import parse_spec
from tuneyard.core.store import JobStore, PlacementRaceError, UnknownJobError
from tuneyard.core.transitions import ConflictError, StaleLeaseError

CRASH = Failed(failure=Failure(code=ErrorCode.TRAINER_CRASHED, message="boom"))
BAD_DATA = Failed(failure=Failure(code=ErrorCode.NO_TARGETS, message="none"))


@pytest.fixture
def store(redis_url):
    return JobStore(redis_url)


def add(store, key=None, **changes):
    spec = parse_spec({"model": "a/b", "data": {"train": "x"}} | changes)
    return store.add(store.new_record(new_id("job"), spec), key).id


def offer(store, job_id, seconds=60, **options):
    stage = store.get(job_id).ticket().stage
    return store.apply(
        job_id, transitions.offer, stage=stage, worker="w", slots=[0], seconds=seconds, **options
    ).leases_given


def start(store, job_id, seconds=60):
    token = offer(store, job_id)
    store.apply(job_id, transitions.claim, token=token, worker="w", seconds=seconds)
    return token


def run(store, job_id, outcome):
    return store.apply(job_id, transitions.release, token=start(store, job_id), outcome=outcome)


def prepared(store, **changes):
    return run(store, add(store, **changes), Finished()).id


def test_a_job_is_prepared_while_queued_then_trained(store):
    job_id = prepared(store)
    assert (store.get(job_id).status, store.get(job_id).attempt) == (Status.QUEUED, 0)
    job = run(store, job_id, Finished())
    assert (job.status, job.attempt, job.lease, store.tickets()) == (Status.SUCCEEDED, 1, None, [])
    assert [(event.type, event.status) for _, event in store.events(job_id)] == [
        *((name, "queued") for name in ("submitted", "placed", "preparing", "prepared", "placed")),
        ("started", "running"),
        ("succeeded", "succeeded"),
    ]


def test_of_many_claims_on_one_offer_one_wins(store):
    job_id = prepared(store)
    token = offer(store, job_id)

    def claim(_):
        with contextlib.suppress(StaleLeaseError):
            return store.apply(job_id, transitions.claim, token=token, worker="w", seconds=60)

    with ThreadPoolExecutor(8) as pool:
        assert sum(job is not None for job in pool.map(claim, range(16))) == 1
    assert store.get(job_id).attempt == 1


def test_only_the_current_attempt_can_publish(store):
    job_id = prepared(store)
    stale = start(store, job_id, seconds=0)
    store.apply(job_id, transitions.expire)
    current = start(store, job_id)
    store.apply(job_id, transitions.renew, token=current, seconds=60, output="2")
    with pytest.raises(StaleLeaseError):
        store.apply(job_id, transitions.renew, token=stale, seconds=60, output="1")
    with pytest.raises(StaleLeaseError):
        store.apply(job_id, transitions.release, token=stale, outcome=Finished())
    with pytest.raises(ConflictError):
        store.apply(job_id, transitions.expire)
    job = store.get(job_id)
    assert (job.status, job.attempt, job.output) == (Status.RUNNING, 2, "2")


def test_max_attempts_counts_only_crashes_in_a_row_without_a_new_checkpoint(store):
    job_id = prepared(store, max_attempts=2)
    assert run(store, job_id, CRASH).status is Status.QUEUED
    assert run(store, job_id, Stopped()).status is Status.QUEUED
    offer(store, job_id, seconds=0)
    assert store.apply(job_id, transitions.expire).status is Status.QUEUED
    token = start(store, job_id)
    store.apply(job_id, transitions.renew, token=token, seconds=60, checkpoint_step=3)
    assert store.apply(job_id, transitions.release, token=token, outcome=CRASH).status is Status.QUEUED
    job = run(store, job_id, CRASH)
    assert (job.status, job.attempt, job.error) == (Status.FAILED, 4, CRASH.failure)


def test_a_fault_that_no_retry_cures_fails_at_once(store):
    assert run(store, add(store), BAD_DATA).error == BAD_DATA.failure


def test_cancel_waits_for_the_ranks_and_voids_an_offer(store):
    running, offered = prepared(store), prepared(store)
    token, unclaimed = start(store, running), offer(store, offered)
    assert store.apply(running, transitions.cancel).status is Status.RUNNING
    assert store.apply(running, transitions.release, token=token, outcome=Stopped()).status is Status.CANCELLED
    assert store.apply(offered, transitions.cancel).status is Status.CANCELLED
    with pytest.raises(StaleLeaseError):
        store.apply(offered, transitions.claim, token=unclaimed, worker="w", seconds=60)


def test_two_replicas_cannot_hand_out_the_same_slots(store):
    first, second = prepared(store), prepared(store)
    seen = store.placements()
    offer(store, first, placements=seen)
    with pytest.raises(PlacementRaceError):
        offer(store, second, placements=seen)
    assert store.get(second).lease is None


def test_concurrent_repeats_of_an_idempotency_key_make_one_job(store):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: add(store, "key"), range(16)))) == 1
    assert len(store.tickets()) == 1


def test_a_job_is_deleted_only_when_ended_and_unneeded(store):
    parent = prepared(store)
    with pytest.raises(ConflictError, match="Cancel it"):
        store.delete(parent)
    run(store, parent, Finished())
    child = add(store, model=f"job:{parent}")
    with pytest.raises(ConflictError, match=child):
        store.delete(parent)
    store.apply(child, transitions.cancel)
    store.delete(parent)
    with pytest.raises(UnknownJobError):
        store.get(parent)
    assert store.events(parent) == []


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_changes_keeps_record_indices_and_events_in_step(store, seed):
    rng = random.Random(seed)
    jobs = [add(store, max_attempts=5) for _ in range(12)]
    for _ in range(500):
        before = store.get(rng.choice(jobs))
        token = before.leases_given - (rng.random() < 0.2)
        outcome = rng.choice([Finished(), Finished(), Stopped(), CRASH])
        transition, arguments = rng.choices(
            [
                (transitions.offer, {"stage": rng.choice(list(Stage)), "worker": "w", "slots": [0], "seconds": 0}),
                (transitions.claim, {"token": token, "worker": "w", "seconds": rng.choice([0, 60])}),
                (transitions.release, {"token": token, "outcome": outcome}),
                (transitions.expire, {}),
                (transitions.cancel, {}),
            ],
            weights=[10, 10, 6, 2, 0.5],
        )[0]
        try:
            after = store.apply(before.id, transition, **arguments)
        except ConflictError:
            assert store.get(before.id) == before
            continue
        assert after == before or not before.status.has_ended
        assert (after.status is Status.RUNNING) == bool(after.prepared and after.lease and after.lease.claimed)
        events = [event for _, event in store.events(after.id)]
        assert events[-1].status is after.status
        assert sum(event.type == "started" for event in events) == after.attempt
    records = [store.get(job_id) for job_id in reversed(jobs)]
    assert sorted(store.tickets(), key=lambda ticket: -ticket.sequence) == [
        job.ticket() for job in records if not job.status.has_ended
    ]
    for status in Status:
        assert list(store.newest_first(status, None, page=2)) == [job for job in records if job.status is status]
