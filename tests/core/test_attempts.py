"""How one attempt takes over from the one before."""

import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tuneyard.core import transitions
from tuneyard.core.jobs import WorkerRecord, new_id
from tuneyard.core.runs import Finished, Stage
from tuneyard.core.settings import Settings
from tuneyard.core.spec_parsing import parse_spec
from tuneyard.core.storage import Storage
from tuneyard.core.store import JobStore
from tuneyard.worker import attempt

SPEC = parse_spec({"model": "a/b", "data": {"train": {"dataset": "a/b"}}})
CARRIED = [
    "checkpoints/step-000002/additional_chat_templates/tool_use.jinja",
    "checkpoints/step-000002/manifest.json",
    "metrics.jsonl",
    "train.log",
]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_new_attempt_gets_what_is_whole_and_is_out_of_the_old_ones_reach(
    redis_url, tmp_path, monkeypatch, has_hard_links
):
    def refuse(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    storage, job = Storage(tmp_path), JobStore(redis_url).new_record(new_id("job"), SPEC)
    job.output = "1"
    old = storage.output(job)
    for name in [*CARRIED, "checkpoints/.step-000004.1.partial/rank-0000-0000.safetensors", "model/config.json"]:
        (old / name).parent.mkdir(parents=True, exist_ok=True)
        (old / name).write_text(name)
    new = storage.begin_attempt(job, "2")
    (old / "metrics.jsonl").write_text("a stale attempt's row")
    assert {str(path.relative_to(new)): path.read_text() for path in new.rglob("*") if path.is_file()} == {
        name: name for name in CARRIED
    }


def test_the_lease_is_renewed_while_the_folder_is_copied(redis_url, tmp_path, monkeypatch):
    store, renewed = JobStore(redis_url), threading.Event()
    job_id = store.add(store.new_record(new_id("job"), SPEC)).id
    store.apply(job_id, transitions.offer, stage=Stage.PREPARE, worker="w", slots=[], seconds=60)

    def copy_until_renewed(_storage, job, _name):
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and not renewed.wait(0.05):
            if store.get(job_id).lease.expires_at > job.lease.expires_at:
                renewed.set()

    monkeypatch.setattr(Storage, "begin_attempt", copy_until_renewed)
    monkeypatch.setattr(attempt._Attempt, "_supervise", lambda *_: Finished())
    record = WorkerRecord(name="w", host="h", pid=1, version="0", gpus=[], slots=1, seen_at=datetime.now(UTC))
    attempt.take_up_offer(attempt.Host(record, Settings(), store, Storage(tmp_path), lambda: False), job_id, 1)
    assert renewed.is_set()
    assert store.get(job_id).prepared
