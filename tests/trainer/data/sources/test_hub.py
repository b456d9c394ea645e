"""Hub datasets, through the hub's real client and a small hub on loopback."""

import pytest
from huggingface_hub import constants

from tests.support.hub import Hub, Repo, use_hub
from tests.trainer.data.samples import jsonl, numbered_pairs, pair
from tuneyard.core.errors import ErrorCode, RunError

pytestmark = pytest.mark.slow

OLD, NEW = "a" * 40, "b" * 40
DATASET = {"dataset": "team/answers"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {"README.md": "About", "train.csv": "prompt,response\na,007\n", "dev.jsonl": jsonl([pair()])}
    with Hub({"datasets/team/answers": Repo(files, OLD)}) as server:
        use_hub(monkeypatch, server.url, tmp_path / "hub")
        yield server


@pytest.fixture
def repo(hub):
    return hub.repos["datasets/team/answers"]


def test_splits_are_found_by_name_and_read_like_local_files(bench, hub):
    data = bench.prepare(DATASET, eval=DATASET | {"split": "validation"})
    assert data.fingerprint == bench.rows([pair("a", "007")], eval=bench.write("e.jsonl", [pair()])).fingerprint
    assert (data.revisions, data.report.files[0].source) == ({"team/answers": OLD}, "team/answers/train.csv")


def test_a_pinned_commit_outlives_a_new_one(bench, repo):
    first = bench.prepare(DATASET)
    repo.commits[NEW], repo.head = {"train.jsonl": jsonl(numbered_pairs(2))}, NEW
    assert bench.prepare(DATASET).revisions == {"team/answers": NEW}
    bench.cache = bench.cache.model_copy(update={"folder": bench.folder / "another-worker"})
    assert bench.prepare(DATASET, pinned=first.revisions).fingerprint == first.fingerprint
    assert bench.prepare(DATASET | {"revision": OLD}).fingerprint == first.fingerprint


def test_every_page_of_a_large_repository_is_read(bench, hub, repo):
    repo.commits[OLD] = {f"data/train-{index}.jsonl": jsonl([row]) for index, row in enumerate(numbered_pairs(5))}
    hub.page_size = 2
    assert len(bench.prepare(DATASET).train) == 5


def test_shards_of_two_training_splits_are_not_mixed(bench, repo):
    sizes = {"train_sft": 2, "train_gen": 3, "dev": 1}
    repo.commits[OLD] = {f"data/{split}-00000-of-00001.jsonl": jsonl(numbered_pairs(n)) for split, n in sizes.items()}
    assert len(bench.prepare(DATASET | {"split": "train_sft"}).train) == 2
    assert len(bench.prepare(DATASET | {"split": "validation"}).train) == 1
    with pytest.raises(RunError, match=r"no split 'train'\. Use one of: validation, train_gen, train_sft"):
        bench.prepare(DATASET)


def test_configs_come_from_the_card(bench, repo):
    repo.commits[OLD] = {"en/a-1.jsonl": jsonl([pair()]), "en/a-2.jsonl": jsonl([pair()]), "de/x/b.txt": "Hallo"}
    english = {"config_name": "en", "data_files": [{"split": "train", "path": "en/a-*"}]}
    repo.card = {"configs": [english, {"config_name": "de", "data_files": "**/b.txt"}]}
    assert [len(bench.prepare(DATASET | {"config": name}).train) for name in ("en", "de")] == [2, 1]
    assert "one of: en, de" in bench.error(None, DATASET, ErrorCode.DATA_NOT_FOUND)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dataset": "team/other"}, "HF_TOKEN"),
        ({"dataset": "/etc/ssl"}, "not a hub id"),
        ({"revision": "v9"}, "no such revision"),
        ({"split": "train[:5]"}, "data.max_examples"),
    ],
)
def test_what_the_hub_lacks_is_named(bench, hub, change, cause):
    assert cause in bench.error(None, DATASET | change, ErrorCode.DATA_NOT_FOUND)


@pytest.mark.parametrize(
    ("outage", "code", "cause"),
    [
        ("error", ErrorCode.HUB_UNREACHABLE, "cannot be reached"),
        ("offline", ErrorCode.DATA_NOT_FOUND, "HF_HUB_OFFLINE"),
    ],
)
def test_without_the_hub_only_known_datasets_work(bench, hub, monkeypatch, outage, code, cause):
    first = bench.prepare(DATASET)
    if outage == "error":
        hub.go_down()
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    again = bench.prepare(DATASET, max_length=99)
    assert again.fingerprint == first.fingerprint
    assert "as last seen" in again.report.warnings[0]
    assert cause in bench.error(None, {"dataset": "team/other"}, code)
