import pytest

from tests.support.rows import token_rows, write_jsonl


@pytest.fixture(scope="session")
def rows():
    """In steps of 5, the last has one example: a second rank is idle there."""
    return token_rows(16)


@pytest.fixture(scope="session")
def data(rows, tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "train.jsonl", rows)


@pytest.fixture(scope="session")
def held_out_rows():
    return token_rows(7, seed=1)


@pytest.fixture(scope="session")
def held_out(held_out_rows, tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "eval.jsonl", held_out_rows)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
