"""Aliases and labels outlive Redis, and an alias never names a job that is gone."""

import errno
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from redis.client import Pipeline

from tests.support.jobs import add, prepared, run
from tests.support.stored import opened
from tuneyard.core.jobs.aliases import UnknownAliasError
from tuneyard.core.jobs.labels import Labels, relabel
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.redis import keys
from tuneyard.core.redis.connections import connect
from tuneyard.core.runs import Finished
from tuneyard.core.store.aliases import StoredAliases
from tuneyard.core.store.job_store import UnknownJobError

LIVE = "bot:live"
in_a_folder = pytest.mark.parametrize("storage", ["folder"], indirect=True)


def succeeded(store, **changes):
    return run(store, prepared(store, **changes), Finished()).id


def move(store, job_id, name=LIVE):
    return store.move_alias("default", name, job_id, "key-1")


def history(store, name=LIVE):
    return [each.job for each in store.alias_history("default", name, None, 100)[0]]


def test_aliases_labels_and_children_come_back_from_storage(store, redis_server):
    first = succeeded(store)
    second = succeeded(store, model=f"job:{first}")
    for job_id, name in ((first, LIVE), (second, LIVE), (second, LIVE), (first, "bot:old"), (None, "bot:old")):
        move(store, job_id, name)
    edited = store.apply(first, relabel, labels=Labels(name="new", tags=["a", "b"], notes="Two\nlines"))
    before = store.aliases("default")

    redis_server.flush()
    store.rebuild_if_needed(60)
    assert (store.aliases("default"), store.get(first)) == (before, edited)
    assert (history(store), history(store, "bot:old")) == ([second, first], [None, first])
    assert store.children(first, 10) == ([store.get(second)], 1)
    with pytest.raises(JobStateError, match=LIVE):
        store.delete(second)
    assert move(store, second, "bot:old").revision == 3
    store.delete(first)


@in_a_folder
def test_a_redis_with_old_data_learns_that_an_alias_has_moved(store, redis_url):
    first, second, client = succeeded(store), succeeded(store), connect(redis_url)
    stale = move(store, first)
    move(store, second)
    client.hset(keys.aliases("default"), LIVE, stale.model_dump_json())
    client.execute_command("RENAME", keys.aliases_of(second), keys.aliases_of(first))
    client.delete(keys.CHECKED_RUN)
    store.rebuild_if_needed(60)
    assert (store.alias("default", LIVE).job, store.aliases_of(first), store.aliases_of(second)) == (second, [], [LIVE])


@in_a_folder
def test_an_alias_whose_last_change_is_damaged_does_not_fall_back_to_an_earlier_job(store, storage, redis_server):
    first, second = succeeded(store), succeeded(store)
    move(store, first)
    move(store, second)
    storage.records("aliases").write("default/bot/live/00000002.json", "{")
    redis_server.flush()
    store.rebuild_if_needed(60)
    with pytest.raises(UnknownAliasError):
        store.alias("default", LIVE)
    assert move(store, second).revision == 3


@in_a_folder
def test_a_change_that_storage_missed_is_saved_later(store, storage, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "broken")

    job_id = succeeded(store)
    with monkeypatch.context() as patched:
        patched.setattr(StoredAliases, "write", fail)
        with pytest.raises(OSError, match="broken"):
            move(store, job_id)
    store.save_aliases()
    assert [each.job for each in StoredAliases(opened(storage.root)).latest()] == [job_id]


@in_a_folder
def test_of_naming_a_job_and_deleting_it_exactly_one_succeeds(store, monkeypatch):
    def succeeds(action):
        with suppress(JobStateError, UnknownJobError):
            action()
            return True
        return False

    def contest():
        job_id = succeeded(store)
        return lambda: move(store, job_id), lambda: store.delete(job_id)

    with ThreadPoolExecutor(2) as pool:
        assert [sum(pool.map(succeeds, contest())) for _ in range(10)] == [1] * 10
    # The other commits after this one's last look, and before its own commit.
    for order in (1, -1):
        (late, early), won = contest()[::order], []

        def multi_after_the_other(pipe, early=early, won=won):
            monkeypatch.undo()
            won.append(succeeds(early))
            pipe.multi()

        monkeypatch.setattr(Pipeline, "multi", multi_after_the_other)
        assert (succeeds(late), won) == (False, [True])


@in_a_folder
def test_an_alias_points_only_at_a_job_that_has_succeeded(store):
    with pytest.raises(JobStateError, match="queued"):
        move(store, add(store))
    assert store.aliases("default") == []
