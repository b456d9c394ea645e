"""A model hub on loopback, for the hub's real client. It can be taken down, or made to limit requests."""

import hashlib
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.loopback import LoopbackServer

COMMIT = "1" * 40


class Request(NamedTuple):
    time: float  # Of `time.time()`.
    method: str
    path: str
    status: int


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


class Repo:
    """Each commit is a folder, or the text of each file by its path. With a token, the repo is gated."""

    def __init__(self, files, commit=COMMIT):
        self.commits, self.head, self.card, self.token = {commit: files}, commit, {}, None

    def files(self, commit):
        files = self.commits[commit]
        if isinstance(files, Path):
            return {str(each.relative_to(files)): each.read_bytes() for each in files.rglob("*") if each.is_file()}
        return {path: text.encode() for path, text in files.items()}


class Hub(LoopbackServer):
    """`with Hub({"team/tiny": folder}) as hub`, and give `hub.environment(cache)` to the processes that use it.

    A dataset's name begins with `datasets/`.
    """

    def __init__(self, repos, page_size=1000):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {name: each if isinstance(each, Repo) else Repo(each) for name, each in repos.items()}
        self.page_size = page_size  # Of the tree. `siblings` has only the first page.
        self.requests = []
        self.served = set()
        self.fault = None  # Given the method, the path and the right answer, it returns the answer to send.

    def environment(self, cache):
        return {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}

    def refuse(self, status, headers=None, only=""):
        """From now on, for every path that contains `only`."""
        self.fault = lambda _, path, answer: Answer(status, headers or {}) if only in path else answer

    def go_down(self, headers=None):
        self.refuse(503, headers)

    def rate_limit(self, headers):
        """With `{"Retry-After": "5"}`, say, or as the real hub does, `{"RateLimit": '"api";r=0;t=5'}`."""
        self.refuse(429, headers)

    def recover(self):
        self.fault = None

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A client may be killed at any time.
            super().handle_error(request, client_address)

    def answer(self, path, query, authorization):
        parts = path.removeprefix("/api").removeprefix("/models").strip("/").split("/")
        length = 3 if parts[0] == "datasets" else 2
        name, (action, revision, *file) = "/".join(parts[:length]), parts[length:] or ["revision", "main"]
        if (repo := self.repos.get(name)) is None:
            return Answer(404, {"X-Error-Code": "RepoNotFound"})
        if (commit := repo.head if revision == "main" else revision) not in repo.commits:
            return Answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = dict(sorted(repo.files(commit).items()))
        if action == "revision":
            siblings = [{"rfilename": each} for each in files][: self.page_size]
            info = {"id": name.removeprefix("datasets/"), "sha": commit, "siblings": siblings, "cardData": repo.card}
            return Answer(200, {}, json.dumps(info).encode())
        if action == "tree":
            return self._page(path, files, int(query.get("cursor", [0])[0]))
        if repo.token and authorization != f"Bearer {repo.token}":
            return Answer(401, {"X-Error-Code": "GatedRepo"})
        if (body := files.get("/".join(file))) is None:
            return Answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self.served.add("/".join(file))
        return Answer(200, {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": commit}, body)

    def _page(self, path, files, start):
        end = start + self.page_size
        tree = [
            {"type": "file", "path": each, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for each, body in list(files.items())[start:end]
        ]
        headers = {"Link": f'<{self.url}{path}?cursor={end}>; rel="next"'} if end < len(files) else {}
        return Answer(200, headers, json.dumps(tree).encode())


def use_hub(monkeypatch, url, cache):
    """For this process, whose client has read its environment already."""
    from huggingface_hub import constants

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        answer = hub.answer(path, parse_qs(url.query), self.headers["Authorization"])
        if fault := hub.fault:
            answer = fault(self.command, path, answer)
        hub.requests.append(Request(time.time(), self.command, path, answer.status))
        self.send_response(answer.status)
        for name, value in ({"Content-Length": len(answer.body)} | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(answer.body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


def use_hub_in_rank(port, cache, offline=False, token=None, then=None):
    """As HF_ENDPOINT, HF_HUB_CACHE and HF_HUB_OFFLINE would, which the forked rank has already read."""
    from huggingface_hub import constants, hf_api

    constants.ENDPOINT = hf_api.api.endpoint = f"http://127.0.0.1:{port}"
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), offline
    os.environ.update(HF_TOKEN=token or "other-token", NO_PROXY="127.0.0.1")
    if then:
        then()
