"""A model hub on loopback that takes uploads from the hub's real client, with large files through Git LFS."""

import base64
import hashlib
import json
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from tests.support.loopback import LoopbackServer


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.safetensors filter=lfs\n"})
    commits: int = 0

    @property
    def head(self):
        return f"{self.commits:040x}"


def _is_large(path):
    return path.endswith(".safetensors")


def _oid(path, content):
    if _is_large(path):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class WritableHub(LoopbackServer):
    """`owners` has the namespace that each token may write to. Give `environment` to the processes that upload."""

    def __init__(self, owners):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        self.environment |= {"NO_PROXY": "127.0.0.1", "PLANTED_HUB": self.url}
        self.owners, self.repos, self.blobs = owners, {}, {}
        self.tokens_seen = set()
        self.fault = None  # Given the path of a request that has been served, it may return another status to send.

    def answer(self, path, token, body):
        parts = path.removeprefix("/api/models").strip("/").split("/")
        if parts[0] == "blobs":
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        self.tokens_seen.add(token)
        if token not in self.owners:
            return 401, {"error": f"Invalid credentials: {token}"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body), token)
        name = "/".join(parts[:2]).removesuffix(".git")
        if (repo := self.repos.get(name)) is None or self.owners[token] != parts[0]:
            return 404, {"error": "Repository not found"}
        action = parts[2] if parts[2:] else "revision"
        if action == "revision":
            return 200, {"id": name, "sha": repo.head, "private": repo.private}
        if action == "tree":
            described = repo.files.items()
            return 200, [
                {"type": "file", "path": at, "size": len(each), "oid": _oid(at, each)} for at, each in described
            ]
        if action == "preupload":
            return 200, {"files": [self._mode(repo, each["path"]) for each in json.loads(body)["files"]]}
        if action == "info":
            return 200, {"objects": [each | self._upload(each["oid"]) for each in json.loads(body)["objects"]]}
        return self._commit(name, repo, map(json.loads, body.splitlines()))

    def _create(self, wanted, token):
        if self.owners[token] != wanted["organization"]:
            return 403, {"error": "You don't have the rights to create a model under this namespace"}
        name = f"{wanted['organization']}/{wanted['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(private=wanted.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def _mode(self, repo, path):
        known = {"oid": _oid(path, repo.files[path])} if path in repo.files else {}
        return {"path": path, "uploadMode": "lfs" if _is_large(path) else "regular", "shouldIgnore": False} | known

    def _upload(self, oid):
        return {} if oid in self.blobs else {"actions": {"upload": {"href": f"{self.url}/blobs/{oid}"}}}

    def _commit(self, name, repo, lines):
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "header" and value.get("parentCommit", repo.head) != repo.head:
                return 412, {"error": "A commit has happened since"}
            if key == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                repo.files[value["path"]] = self.blobs[value["oid"]]
            elif key == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{repo.head}", "commitOid": repo.head}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, document = hub.answer(path, self.headers.get("Authorization", "").removeprefix("Bearer "), body)
        content = json.dumps(document).encode()
        self.send_response((hub.fault and hub.fault(path)) or status)
        if "error" in document:
            self.send_header("X-Error-Message", document["error"])
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET  # noqa: N815

    def log_message(self, *_):
        pass
