"""Storage in a folder and in a bucket, and a job store on it.

Each fixture imports for itself: every test loads this, also on a GPU machine that lacks the service's libraries.
"""

import os

import pytest


def pytest_itemcollected(item):
    if "s3_server" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.s3 import S3Server

    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def _aim_at(port, monkeypatch):
    from tests.support.s3 import aws_environment

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_environment(port).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The server, with this process and its children set up to use it."""
    _aim_at(s3_server.port, monkeypatch)
    return s3_server


@pytest.fixture(scope="session")
def _line(s3_server):
    from tests.support.faulty_line import FaultyLine

    line = FaultyLine(s3_server.port)
    yield line
    line.close()


@pytest.fixture
def line(s3, _line, monkeypatch):
    """The product reaches the server through this, and the test's own client directly."""
    _aim_at(_line.port, monkeypatch)
    yield _line
    _line.mend()


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    from tests.support.stored import opened

    root = tmp_path / "storage" if request.param == "folder" else request.getfixturevalue("s3").new_prefix()
    return opened(root)


@pytest.fixture
def store(redis_url, storage):
    from tuneyard.core.store.sweep_store import SweepStore

    # On a busy machine too, a change is in the bucket by the time it is answered.
    store = SweepStore(redis_url, storage, bucket_wait_seconds=60)
    store.rebuild_if_needed(60)
    return store
