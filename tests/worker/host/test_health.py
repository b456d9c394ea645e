"""A worker's look at itself, before it takes a job and before it blames one. The ranks follow a script."""

import threading
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from tests.support.disks import away, read_only
from tests.support.grading import graded_by
from tests.support.jobs import add, failed, gpu_worker, offer, prepared, worker
from tests.support.scripted_ranks import ScriptedRanks, ending, until_stopped
from tests.support.servers import wait_until
from tests.support.stored import opened, write_files
from tuneyard.core.inputs.locations import Locator
from tuneyard.core.runs import Finished
from tuneyard.core.settings import Settings
from tuneyard.core.store.durable_store import DurableStore
from tuneyard.service.scheduling.placement.planning import place
from tuneyard.service.upkeep.spec_review import SpecReview
from tuneyard.worker.attempts import attempt
from tuneyard.worker.host import health
from tuneyard.worker.host.context import Host

pytestmark = pytest.mark.slow


@pytest.fixture
def bench(redis_url, tmp_path):
    storage, stopping = opened(tmp_path / "storage"), threading.Event()
    store = DurableStore(redis_url, storage)
    store.rebuild_if_needed(60)

    def host(record=None, **settings):
        store.workers.announce(record := record or worker("w"))
        settings = Settings(**{"cache": tmp_path / "cache", "lease_seconds": 1} | settings)
        return Host(record, settings, store, storage, stopping.is_set)

    def run(host, job_id, script):
        host = replace(host, start_ranks=lambda request, _, ids, *__: ScriptedRanks(script, request, ids))
        attempt.take_up_offer(host, job_id, offer(store, job_id))
        return store.get(job_id), store.events(job_id)[-1][1]

    def set_aside():
        return store.workers.all(600)[0].set_aside

    yield SimpleNamespace(store=store, storage=storage, host=host, run=run, set_aside=set_aside)
    stopping.set()


def test_a_worker_with_a_full_disk_declines_says_why_and_comes_back(bench, disk):
    host, job_id = bench.host(cache=disk.path), prepared(bench.store, max_attempts=1)
    disk.fill()
    job, event = bench.run(host, job_id, ending(Finished()))
    assert (job.attempt, event.reason, "No space left" in event.message) == (0, "offer_withdrawn", True)
    (waiting,) = place(bench.store.tickets(), bench.store.workers.all(600), bench.store.now()).waiting.values()
    assert (bench.set_aside().code, waiting.code, "TUNEYARD_CACHE" in waiting.message) == ("disk_fault", "outage", True)
    health.HealthWatch(host).start()
    disk.free()
    wait_until(lambda: bench.set_aside() is None, 30)
    assert bench.run(host, job_id, ending(Finished()))[0].status == "succeeded"


def test_a_full_hub_cache_is_a_fault_and_a_read_only_one_is_not(bench, disk, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(disk.path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    disk.fill()
    with read_only(disk.path):
        assert health.examine(bench.host(), thoroughly=True) is None
    assert "HF_HOME" in health.examine(bench.host(), thoroughly=False).message


def test_a_worker_makes_room_in_its_own_caches_first(bench, disk):
    write_files(disk.path, {"data/old/ready/rows": bytes(40 << 20)})
    assert health.examine(bench.host(cache=disk.path), thoroughly=False) is None
    assert list((disk.path / "data").iterdir()) == []


@pytest.mark.parametrize("code", ["data_not_found", "trainer_crashed"])
def test_whatever_a_job_dies_of_while_its_worker_breaks_is_not_its_fault(bench, disk, code):
    def script(_ranks):
        yield disk.fill()
        return failed(code)

    job, event = bench.run(bench.host(cache=disk.path), prepared(bench.store, max_attempts=1), script)
    assert (job.status, job.not_before, event.reason) == ("queued", 0, "worker_fault")
    disk.free()
    assert bench.run(bench.host(cache=disk.path), job.id, ending(failed(code)))[0].error.code == code


def test_a_crash_on_a_gpu_that_has_vanished_is_not_the_jobs(bench, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job_id = prepared(bench.store, max_attempts=1)
    job, _ = bench.run(bench.host(gpu_worker("w")), job_id, ending(failed("trainer_crashed")))
    assert (job.status, bench.set_aside().code) == ("queued", "no_gpu")


def test_a_job_waits_for_an_allowed_root_that_is_not_mounted_but_fails_for_a_missing_file(bench, tmp_path):
    (root := tmp_path / "root").mkdir()
    host, job_id = bench.host(allowed_roots=[root]), add(bench.store, data={"train": str(root / "a.jsonl")})
    job, event = bench.run(host, job_id, ending(Finished()))
    assert (job.status, "Mount it" in event.message, bench.set_aside()) == ("queued", True, None)
    review = SpecReview(Locator(host.settings, bench.storage, bench.store)).review
    review()
    assert bench.store.get(job_id).status == "queued"
    (root / "b.jsonl").touch()
    bench.run(host, job_id, ending(Finished()))
    review()
    assert bench.store.get(job_id).error.code == "invalid_spec"


def test_a_job_outlasts_a_worker_that_may_not_read_what_the_api_may(bench, tmp_path):
    write_files(root := tmp_path / "root", {"a.jsonl": "{}"})
    job_id, right = add(bench.store, data={"train": str(root / "a.jsonl")}), bench.host(allowed_roots=[root])
    job, event = bench.run(bench.host(), job_id, ending(Finished()))
    SpecReview(Locator(right.settings, bench.storage, bench.store)).review()
    assert (bench.store.get(job_id).status, "TUNEYARD_ALLOWED_ROOTS" in event.message) == ("queued", True)
    job, _ = bench.run(right, job.id, ending(Finished()))
    assert (job.prepared, job.is_refused) == (True, False)


@pytest.mark.parametrize(("hangs_at_look", "reason"), [(1, "offer_withdrawn"), (2, "storage_unreachable")])
def test_a_job_moves_off_a_worker_whose_disk_hangs(bench, monkeypatch, hangs_at_look, reason):
    mended, looks, follow = threading.Event(), count(1), bench.store.follow_storage
    monkeypatch.setattr(
        bench.store, "follow_storage", lambda: mended.wait() if next(looks) == hangs_at_look else follow()
    )
    host = replace(bench.host(), answer_seconds=1)
    job, event = bench.run(host, prepared(bench.store, max_attempts=1), ending(failed("trainer_crashed")))
    mended.set()
    assert (job.status, event.reason, bench.set_aside().code) == ("queued", reason, "storage_fault")


def test_nothing_counts_that_ranks_did_once_storage_had_been_away(bench):
    def script(ranks):
        write_files(ranks.request.output, {"checkpoints/step-000002/weights": "w"})
        with away(bench.storage.root):
            yield from until_stopped(ranks)
        return Finished()

    job, event = bench.run(bench.host(), prepared(bench.store, max_attempts=1), script)
    assert (job.status, event.reason) == ("queued", "storage_unreachable")
    job, _ = bench.run(bench.host(), job.id, ending(Finished()))
    assert (job.status, job.output, bench.storage.outputs.checkpoint_steps(job)) == ("succeeded", "2", [2])


def test_an_earlier_attempts_outputs_stay_until_storage_names_the_next(bench, monkeypatch):
    def script(ranks):
        write_files(ranks.request.output, {"checkpoints/step-000002/weights": "w"})
        yield
        return failed("trainer_crashed")

    job, _ = bench.run(bench.host(), prepared(bench.store), script)
    save, folders = bench.store.save, []

    def save_what_a_redis_with_old_data_has(job_id):
        if (saved := save(job_id)).output == "2" and len(folders) < 2:
            folders.append(sorted(bench.storage.outputs.attempts(job)))
            return job
        return saved

    monkeypatch.setattr(bench.store, "save", save_what_a_redis_with_old_data_has)
    job, _ = bench.run(bench.host(), job.id, ending(Finished()))
    assert (folders, bench.storage.outputs.attempts(job)) == ([["1", "2"]] * 2, ["2"])


def test_a_look_that_does_not_return_sets_the_worker_aside(bench):
    mended = threading.Event()
    hung = SimpleNamespace(workers=bench.store.workers, follow_storage=mended.wait)
    (watch := health.HealthWatch(replace(bench.host(), store=hung, answer_seconds=0.1))).start()
    assert "has not answered" in wait_until(lambda: watch.report_if_hung() or bench.set_aside(), 30).message
    mended.set()
    wait_until(lambda: bench.set_aside() is None, 30)


def test_a_job_gets_only_its_endpoints_and_waits_for_a_worker_that_has_them_and_for_their_return(bench):
    endpoints = {name: {"url": f"https://{name}.example", "key": f"key-of-{name}"} for name in ("named", "other")}
    job_id = prepared(bench.store, max_attempts=1, **graded_by({"type": "http", "endpoint": "named"}))
    job, event = bench.run(bench.host(), job_id, ending(Finished()))
    assert (job.status, job.is_refused, "TUNEYARD_GRADER_ENDPOINTS" in event.message) == ("queued", True, True)
    sent = []

    def script(ranks):
        sent.append(ranks.request.model_dump_json())
        yield
        return failed("grader_unreachable")

    job, _ = bench.run(bench.host(grader_endpoints=endpoints), job_id, script)
    assert ("key-of-named" in sent[0], "key-of-other" in sent[0]) == (True, False)
    assert (job.status, job.crashes_in_a_row, bench.set_aside()) == ("queued", 0, None)
    (waiting,) = place(bench.store.tickets(), bench.store.workers.all(600), job.not_before - 1).waiting.values()
    assert (waiting.code, waiting.message) == ("outage", "Because of grader_unreachable. It will be tried again.")
