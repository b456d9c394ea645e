"""A sweep is made and cancelled whole, whatever dies meanwhile."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from tests.support.jobs import add, run, start
from tests.support.sweeps import submit
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.projects import LimitReachedError
from tuneyard.core.jobs.sweeps import SweepSummary
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.runs import Finished, Stopped
from tuneyard.core.store.sweep_store import UnknownSweepError


class DeathError(BaseException):
    """No handler cleans up after it."""


def die_in(monkeypatch, store, method, after_calls):
    real, left = getattr(store, method), iter(range(after_calls))

    def dying(*arguments, **options):
        if next(left, None) is None:
            raise DeathError
        return real(*arguments, **options)

    monkeypatch.setattr(store, method, dying)
    return pytest.raises(DeathError)


@pytest.fixture
def lose_redis(store, redis_server):
    def lose_redis():
        redis_server.flush()
        store.rebuild_if_needed(60)

    return lose_redis


def stored_jobs(storage):
    """The S3 server lists a prefix that it has emptied."""
    return [job_id for job_id in storage.blobs.below("jobs").names() if storage.accepted_job(job_id)]


def statuses(store, sweep):
    return [job.status for job in store.members(sweep)]


def test_a_sweep_its_key_and_its_deleted_members_outlive_redis(store, storage, lose_redis):
    sweep = submit(store, key="k")
    store.delete(store.apply(sweep.job_ids[0], transitions.cancel).id)
    lose_redis()
    assert store.newest_sweeps("default", None, 9) == [sweep] == [submit(store, key="k")]
    assert [(job.id, job.sweep) for job in store.members(sweep)] == [(each, sweep.id) for each in sweep.job_ids[1:]]
    assert SweepSummary.of(sweep, store.members(sweep)).counts == {"queued": 2, "deleted": 1}
    assert stored_jobs(storage) == sorted(sweep.job_ids[1:])
    assert json.loads(storage.records("sweeps").read(sweep.id))["format_version"] == 1


@pytest.mark.parametrize(
    ("method", "calls", "loses_redis", "members"),
    [("_add_sweep", 0, True, 0), ("save", 0, False, 3), ("save", 0, True, 0), ("save", 1, True, 3)],
)
def test_an_api_that_dies_leaves_all_members_or_none(
    store, lose_redis, monkeypatch, method, calls, loses_redis, members
):
    with monkeypatch.context() as patched, die_in(patched, store, method, calls):
        submit(store, key="k")
    if loses_redis:
        lose_redis()
    assert (len(store.tickets()), len(store.newest_sweeps(None, None, 9))) == (members, bool(members))

    sweep = submit(store, key="k")
    lose_redis()
    assert store.newest_sweeps(None, None, 9) == [sweep]
    assert sorted(ticket.job_id for ticket in store.tickets()) == sorted(sweep.job_ids)
    assert {store.events(job_id)[0][1].type for job_id in sweep.job_ids} == {"submitted"}


def test_racing_sweeps_keep_to_the_limit_and_to_their_key_and_leave_nothing_behind(store, storage):
    def check_queue(waiting):
        if waiting + 2 > 5:
            raise LimitReachedError

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda _: submit(store, 2, "k", check_queue).id, range(4)))) == 1
        tries = [pool.submit(submit, store, 2, None, check_queue) for _ in range(6)]
    assert sum(isinstance(each.exception(), LimitReachedError) for each in tries) == 5
    assert (len(store.tickets()), len(stored_jobs(storage))) == (4, 4)
    assert len(storage.records("sweeps").names()) == 2


@pytest.mark.parametrize("loses_redis", [False, True])
def test_a_cancellation_that_broke_off_is_finished_once(store, lose_redis, monkeypatch, loses_redis):
    sweep = submit(store, 4)
    done, running, *_ = (run(store, job_id, Finished()).id for job_id in sweep.job_ids)
    run(store, done, Finished())
    holder = {"token": start(store, running), "worker": "w"}
    with monkeypatch.context() as patched, die_in(patched, store, "apply", 1):
        store.cancel_sweep(sweep)
    assert statuses(store, sweep) == ["succeeded", "running", "cancelled", "queued"]
    if loses_redis:
        lose_redis()
    store.finish_cancellations(0)
    assert (
        store.apply(running, transitions.release, outcome=Stopped(), **holder).cancel_reason.code == "sweep_cancelled"
    )
    assert statuses(store, sweep) == ["succeeded", "cancelled", "cancelled", "cancelled"]
    assert SweepSummary.of(sweep, store.members(sweep)).status == "cancelled"

    store.apply(running, transitions.resume)
    lose_redis()
    store.finish_cancellations(0)
    assert (store.get(running).status, store.get(running).cancel_reason) == ("queued", None)


def test_a_full_disk_does_not_keep_a_sweep_from_being_cancelled(store, storage, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, "full")

    sweep = submit(store)
    monkeypatch.setattr(type(storage.blobs), "write", write)
    store.cancel_sweep(sweep)
    assert statuses(store, sweep) == ["cancelled"] * 3


def test_a_redis_that_goes_back_learns_of_new_cancelled_and_deleted_sweeps(store, redis_url):
    deleted, cancelled = submit(store, 1), submit(store, 1)
    client = redis.Redis.from_url(redis_url)
    earlier = {key: client.dump(key) for key in client.scan_iter() if key != b"tuneyard:checked-run"}
    for sweep in (deleted, cancelled):
        store.cancel_sweep(sweep)
    store.delete_sweep(deleted)
    new = submit(store, 1)
    client.flushall()
    for key, value in earlier.items():
        client.restore(key, 0, value)
    store.rebuild_if_needed(60)
    assert store.newest_sweeps(None, None, 9) == [new, cancelled]
    assert [ticket.job_id for ticket in store.tickets()] == new.job_ids


def test_no_member_is_deleted_unless_all_can_be(store, storage):
    sweep = submit(store, 2)
    store.apply(sweep.job_ids[0], transitions.cancel)
    with pytest.raises(JobStateError, match=f"is queued. Cancel {sweep.id}"):
        store.delete_sweep(sweep)
    best = run(store, run(store, sweep.job_ids[1], Finished()).id, Finished()).id
    heir = add(store, model=f"job:{best}")
    with pytest.raises(JobStateError, match=f"{heir} needs the model of {best}"):
        store.delete_sweep(sweep)
    assert statuses(store, sweep) == ["cancelled", "succeeded"]

    store.apply(heir, transitions.cancel)
    store.delete_sweep(sweep)
    assert (stored_jobs(storage), storage.records("sweeps").names()) == ([heir], [])
    with pytest.raises(UnknownSweepError):
        store.sweep(sweep.id)
