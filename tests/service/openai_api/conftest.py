"""An API, with a judge that the tests play."""

import json
import secrets
from types import SimpleNamespace

import pytest

from tests.support.api import ADMIN_KEY, METRICS_KEY, Api
from tests.support.grader_server import GraderServer
from tests.support.openai_sdk import MOST_UPLOAD_BYTES, RATE, sdk_for, upload
from tests.support.servers import RedisServer


@pytest.fixture(scope="module")
def judge():
    with GraderServer() as server:
        yield server


@pytest.fixture(scope="module")
def api(tmp_path_factory, judge):
    folder = tmp_path_factory.mktemp("openai")
    keys = {"admin_key": ADMIN_KEY, "metrics_key": METRICS_KEY}
    limits = {"max_upload_bytes": MOST_UPLOAD_BYTES, "rate_limit": RATE}
    endpoints = {name: each.model_dump() for name, each in judge.endpoints().items()}
    endpoints["private"] = endpoints["referee"] | {"model": "private-model", "projects": ["legal"]}
    with (
        RedisServer(folder) as redis,
        Api(folder, redis.url, grader_endpoints=json.dumps(endpoints), **keys, **limits) as api,
    ):
        yield api
    assert "Traceback" not in api.output


@pytest.fixture
def new_team(api):
    """Makes a new project, with a file."""

    def new(**limits):
        name = f"team-{secrets.token_hex(3)}"
        key = api.call("POST", "/keys", json={"project": name}).json()["secret"]
        api.call("PATCH", f"/projects/{name}", json=limits).raise_for_status()
        sdk = sdk_for(api.url, key)
        job = {"model": "a/b", "training_file": upload(sdk).id}
        return SimpleNamespace(name=name, key=key, sdk=sdk, files=sdk.files, jobs=sdk.fine_tuning.jobs, job=job)

    return new


@pytest.fixture
def team(new_team):
    return new_team()
