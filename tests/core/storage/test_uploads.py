"""Uploads with the same bytes share one copy, and none is lost with another."""

import errno
import hashlib
import io
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from tests.releases.stored import RELEASES
from tests.support.stored import opened
from tuneyard.core.storage import uploads as module
from tuneyard.core.storage.bucket import BucketBlobs

ROWS = b"prompt,response\na,b\n"
SHA256 = hashlib.sha256(ROWS).hexdigest()


def add(storage, name="a.csv", content=ROWS, project="ours"):
    return storage.uploads.add(name, io.BytesIO(content), project)


def read(storage, file):
    with storage.uploads.open(storage.uploads.find(file.id)).content as content:
        return content.read()


def copies(storage):
    if storage.is_remote:
        return sum("/data/" in piece.name for piece in storage.blobs.walk())
    return len({path.stat().st_ino for path in storage.root.glob("files/*/data/*")})


def test_each_file_keeps_its_name_and_its_bytes_until_it_is_deleted_itself(storage):
    chance, live = random.Random(0), {}
    for step in range(60):
        if live and chance.random() < 0.45:
            file, content = live.pop(chance.choice(sorted(live, key=lambda each: live[each][0].created_at)))
            is_last = (file.project, content) not in {(each.project, held) for each, held in live.values()}
            assert storage.uploads.delete(file) == is_last
        else:
            name, content, project = f"{step}.csv", chance.choice([ROWS, b"other"]), chance.choice(["ours", "theirs"])
            is_known = (project, content) in {(each.project, held) for each, held in live.values()}
            file = None
            if step % 2:
                file = storage.uploads.reuse(name, hashlib.sha256(content).hexdigest(), project)
                assert (file is not None) == is_known
            file = file or add(storage, name, content, project)
            place = storage.uploads.place(file)
            assert (list(place.files) if storage.is_remote else [place.name]) == [name]
            live[file.id] = file, content
        assert all(read(storage, file) == content for file, content in live.values())
        assert copies(storage) == len({(file.project, content) for file, content in live.values()})


def test_equal_uploads_at_the_same_time_keep_one_copy(storage):
    with ThreadPoolExecutor(6) as pool:
        files = list(pool.map(lambda _: add(storage), range(6)))
    assert (len({file.id for file in files}), copies(storage)) == (6, 1)
    with ThreadPoolExecutor(6) as pool:
        assert any(list(pool.map(storage.uploads.delete, files)))
    assert copies(storage) == 0


@pytest.mark.parametrize("is_deletion_interrupted", [False, True])
def test_a_deletion_at_any_moment_of_an_upload_of_the_same_bytes_loses_nothing(
    storage, monkeypatch, is_deletion_interrupted
):
    """One is run whole before each of the other's calls to storage in turn."""
    kind, state = type(storage.blobs), {"calls_left": -1}

    def counted(original):
        def call(*arguments):
            state["calls_left"] -= 1
            if state["calls_left"] == 0:
                state["meanwhile"]()
            return original(*arguments)

        return call

    for name in ("read", "write", "names", "delete", "clear", "find" if kind is BucketBlobs else "link"):
        monkeypatch.setattr(kind, name, counted(getattr(kind, name)))
    for moment in itertools.count(1):
        first, made = add(storage), []
        steps = [lambda first=first: storage.uploads.delete(first), lambda made=made: made.append(add(storage))]
        outer, inner = steps if is_deletion_interrupted else reversed(steps)
        # As on another replica, which has its own locks.
        state.update(calls_left=moment, meanwhile=lambda inner=inner: (module._turns.clear(), inner()))
        outer()
        if state["calls_left"] > 0:
            break
        assert (read(storage, made[0]), copies(storage)) == (ROWS, 1), moment
        storage.uploads.delete(made[0])
        assert copies(storage) == 0, moment
    assert moment > 4


def test_a_damaged_copy_does_not_replace_a_sound_upload(storage):
    storage.blobs.write(f"files/{add(storage).id}/data/a.csv", ROWS[:5])
    assert storage.uploads.reuse("a.csv", SHA256, "ours") is None
    assert (read(storage, add(storage)), len(storage.uploads.listed(10))) == (ROWS, 2)


def test_a_folder_without_hard_links_keeps_each_upload(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    storage = opened(tmp_path / "storage")
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    first, second = add(storage), add(storage)
    assert (storage.uploads.delete(first), read(storage, second), copies(storage)) == (True, ROWS, 1)


def test_what_a_death_in_a_deletion_left_is_released_later(storage, monkeypatch):
    first, second = add(storage), add(storage)
    storage.blobs.delete(f"files/{second.id}/file.json")
    storage.uploads.delete(first)
    storage.uploads.mend_claims([])
    assert (copies(storage), storage.uploads.reuse("a.csv", SHA256, "ours")) == (1, None)
    kept = add(storage, content=b"uploaded since the listing")
    monkeypatch.setattr(module, "_ABANDONED_AFTER", timedelta(0))
    storage.uploads.mend_claims([])
    assert (copies(storage), read(storage, kept)) == (1, b"uploaded since the listing")


def test_the_first_releases_files_open_and_are_shared_too(storage):
    released = RELEASES[0] / "storage"
    for path in (*released.glob("files/*/file.json"), *released.glob("files/*/data/*"), *released.glob("file-order/*")):
        storage.blobs.write(str(path.relative_to(released)), path.read_bytes())
    old, other = storage.uploads.listed(10)
    content = next(released.glob(f"files/{old.id}/data/*")).read_bytes()
    assert (read(storage, old), storage.uploads.delete(other)) == (content, True)
    storage.uploads.mend_claims([old])
    new = storage.uploads.reuse("again.jsonl", old.sha256, old.project)
    assert (storage.uploads.delete(old), read(storage, new), copies(storage)) == (False, content, 1)
