from unittest.mock import patch

import pytest

from tests.support.jobs import add, prepared, release
from tests.support.stored import start_with_outputs
from tuneyard.core.jobs import transitions
from tuneyard.core.redis.connections import RebuildingError, connect
from tuneyard.core.runs import Finished, Stopped
from tuneyard.service.upkeep.retention import expire_checkpoints
from tuneyard.service.upkeep.storage_use import StorageUse

KEPT = {"metrics.jsonl": "{}", "model/config.json": "{}"}
FILES = KEPT | {"checkpoints/step-000003/manifest.json": "{}", "groundwork/gamma.json": "1"}


@pytest.fixture
def ended(store, storage, tmp_path):
    def ended(stop=None):
        job_id = prepared(store)
        start_with_outputs(store, storage, job_id, FILES, tmp_path, checkpoint_step=3)
        if stop is not None:
            store.apply(job_id, stop)
        return release(store, job_id, Stopped() if stop else Finished()).id

    return ended


def paths(store, storage, job_id):
    return {artifact.path for artifact in storage.outputs.artifacts(store.get(job_id))}


def test_only_the_checkpoints_of_jobs_that_ended_long_ago_and_are_not_in_use_expire(store, storage, ended):
    old, paused, borrowed = ended(), ended(transitions.pause), ended(transitions.cancel)
    add(store, model=f"job:{borrowed}@3")
    named = store.move_alias("default", "bot:live", ended(), "key-1").job
    expire_checkpoints(store, storage, days=1)
    assert paths(store, storage, old) == set(FILES)
    expire_checkpoints(store, storage, days=0)
    assert [paths(store, storage, each) for each in (old, paused, borrowed)] == [set(KEPT), set(FILES), set(FILES)]
    assert paths(store, storage, named) == set(FILES)
    assert storage.job(old).read("attempts/1/checkpoints/step-000003/manifest.json") is None
    assert (store.get(old).checkpoint_step, store.events(old)[-1][1].type) == (None, "checkpoints_expired")


def test_a_job_that_is_resumed_just_then_keeps_its_checkpoints(store, storage, ended, monkeypatch):
    job_id, remove = ended(transitions.cancel), type(storage.outputs).remove

    def resume_first(*arguments):
        store.apply(job_id, transitions.resume)
        remove(*arguments)

    monkeypatch.setattr(type(storage.outputs), "remove", resume_first)
    expire_checkpoints(store, storage, days=0)
    assert (paths(store, storage, job_id), store.get(job_id).checkpoint_step) == (set(FILES), 3)


def test_the_groundwork_goes_once_storage_knows_of_the_success(store, storage, ended, redis_url):
    succeeded, cancelled = ended(), ended(transitions.cancel)
    kept, use = set(FILES) - {"groundwork/gamma.json"}, StorageUse(storage, store, connect(redis_url))
    assert {each.path for each in storage.outputs.shown(store.get(succeeded))} == kept
    assert paths(store, storage, succeeded) == set(FILES)
    use.measure()
    assert [paths(store, storage, each) for each in (succeeded, cancelled)] == [kept, set(FILES)]
    assert storage.job(succeeded).read("attempts/1/groundwork/gamma.json") is None
    assert use.total("default") == 2 * sum(map(len, FILES.values())) - 1


def test_a_job_whose_measuring_is_cut_short_is_measured_in_the_next_round(store, storage, ended, redis_url):
    ended(transitions.cancel)
    use = StorageUse(storage, store, connect(redis_url))
    with patch.object(store, "get", side_effect=RebuildingError), pytest.raises(RebuildingError):
        use.measure()
    use.measure()
    assert use.total("default") == sum(map(len, FILES.values()))
