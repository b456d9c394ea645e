"""Hub datasets, through the hub's real client and a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.data.samples import jsonl, numbered_pairs, pair
from tuneyard.core.errors import ErrorCode

OLD, NEW = "a" * 40, "b" * 40
DATASET = {"dataset": "team/answers"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body, headers = self.server.answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {
            OLD: {"README.md": "About", "train.csv": "prompt,response\na,007\n", "dev.jsonl": jsonl([pair()])}
        }
        self.main, self.card, self.failure = OLD, {}, None

    def answer(self, path):
        if self.failure:
            return self.failure, b"{}", {}
        if "/team/answers" not in path:
            return 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        if path.startswith("/api/"):
            commit = path.partition("/revision/")[2] or self.main
            if commit not in self.commits:
                return 404, b"{}", {"X-Error-Code": "RevisionNotFound"}
            siblings = [{"rfilename": name} for name in self.commits[commit]]
            info = {"id": "team/answers", "sha": commit, "siblings": siblings, "cardData": self.card}
            return 200, json.dumps(info).encode(), {}
        commit, _, name = path.partition("/resolve/")[2].partition("/")
        body = self.commits[commit][name].encode()
        return 200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_splits_are_found_by_name_and_read_like_local_files(bench, hub):
    data = bench.prepare(DATASET, eval=DATASET | {"split": "validation"})
    assert data.fingerprint == bench.rows([pair("a", "007")], eval=bench.write("e.jsonl", [pair()])).fingerprint
    assert (data.revisions, data.report.files[0].source) == ({"team/answers": OLD}, "team/answers/train.csv")


def test_a_pinned_commit_outlives_a_new_one(bench, hub):
    first = bench.prepare(DATASET)
    hub.commits[NEW], hub.main = {"train.jsonl": jsonl(numbered_pairs(2))}, NEW
    assert bench.prepare(DATASET).revisions == {"team/answers": NEW}
    bench.cache = bench.cache.model_copy(update={"folder": bench.folder / "another-worker"})
    assert bench.prepare(DATASET, pinned=first.revisions).fingerprint == first.fingerprint
    assert bench.prepare(DATASET | {"revision": OLD}).fingerprint == first.fingerprint


def test_configs_come_from_the_card(bench, hub):
    hub.commits[OLD] = {"en/a-1.jsonl": jsonl([pair()]), "en/a-2.jsonl": jsonl([pair()]), "de/x/b.txt": "Hallo"}
    english = {"config_name": "en", "data_files": [{"split": "train", "path": "en/a-*"}]}
    hub.card = {"configs": [english, {"config_name": "de", "data_files": "**/b.txt"}]}
    assert [len(bench.prepare(DATASET | {"config": name}).train) for name in ("en", "de")] == [2, 1]
    assert "one of: en, de" in bench.refusal(None, DATASET, ErrorCode.DATA_NOT_FOUND)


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
    assert cause in bench.refusal(None, DATASET | change, ErrorCode.DATA_NOT_FOUND)


@pytest.mark.parametrize("outage", ["error", "offline"])
def test_without_the_hub_only_known_datasets_work(bench, hub, monkeypatch, outage):
    first = bench.prepare(DATASET)
    if outage == "error":
        hub.failure = 503
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    again = bench.prepare(DATASET, max_length=99)
    assert again.fingerprint == first.fingerprint
    assert "as last seen" in again.report.warnings[0]
    assert "cannot be reached" in bench.refusal(None, {"dataset": "team/other"}, ErrorCode.HUB_UNREACHABLE)
