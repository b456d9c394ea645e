"""`tuneyard serve` with no worker, and ways to call it."""

from functools import cached_property

import httpx
from click.testing import CliRunner

from tests.support.cluster import Server
from tests.support.jobs import as_holder, release, run, start
from tests.support.servers import free_port, wait_until
from tests.support.stored import opened
from tuneyard.cli import main
from tuneyard.client import Client
from tuneyard.core.jobs import transitions
from tuneyard.core.runs import Finished
from tuneyard.core.store.sweep_store import SweepStore

ADMIN_KEY = "an-admin-key-that-only-these-tests-use"
METRICS_KEY = "a-metrics-key-that-only-these-tests-use"
SPEC = {"model": "a/b", "data": {"train": {"dataset": "a/b"}}}


class Api(Server):
    def __init__(self, folder, redis_url, *arguments, **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.storage = folder / "storage"
        self._redis_url = redis_url
        super().__init__(
            ["serve", "--port", self.port, *arguments], folder, redis_url=redis_url, storage=self.storage, **settings
        )
        self._http = httpx.Client(base_url=self.url, timeout=30, trust_env=False)

    @cached_property
    def store(self):
        return SweepStore(self._redis_url, opened(self.storage))

    def __enter__(self):
        super().__enter__()
        try:
            self.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def wait_until_ready(self):
        wait_until(lambda: not self.is_alive or self._http.get("/readyz").is_success)
        assert self.is_alive, self.output

    def call(self, method, path, key=ADMIN_KEY, headers=(), **options):
        bearer = {"Authorization": f"Bearer {key}"} if key else {}
        return self._http.request(method, path, headers=bearer | dict(headers), **options)

    def client(self, key=ADMIN_KEY):
        return Client(self.url, api_key=key)

    def cli(self, *words, key=ADMIN_KEY):
        return CliRunner().invoke(main, words, env={"TUNEYARD_URL": self.url, "TUNEYARD_API_KEY": key})

    def operations(self):
        """The method and the path's template of every route."""
        paths = self.call("GET", "/openapi.json").json()["paths"]
        return [(method.upper(), path) for path, methods in paths.items() for method in methods]


def running_job(api, **changes):
    """Its id, and its folder."""
    store, outputs = api.store, opened(api.storage).outputs
    job_id = run(store, api.call("POST", "/jobs", json=SPEC | changes).json()["id"], Finished()).id
    start(store, job_id)
    outputs.begin(store.get(job_id), "1")
    return job_id, outputs.folder(as_holder(store, job_id, transitions.publish, output="1"))


def finished_job(api, artifacts):
    job_id, folder = running_job(api)
    for name, content in artifacts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return release(api.store, job_id, Finished()).id, folder
