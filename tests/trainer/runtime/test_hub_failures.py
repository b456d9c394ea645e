"""Each way in which a call to the hub fails, through the hub's real client, for models and datasets alike."""

import errno
import json
import os
import resource
import shutil
import socket
import ssl
import subprocess
from email.utils import formatdate
from time import sleep

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.hub import Answer, Hub, Repo, use_hub
from tests.support.servers import free_port
from tuneyard.core.errors import RunError
from tuneyard.core.spec import HubDataset, ModelOptions, Spec
from tuneyard.trainer.data.sources import hub as datasets
from tuneyard.trainer.modeling.source import download_weights, resolve_source
from tuneyard.trainer.preparation.template_source import pin_template
from tuneyard.trainer.runtime.hub import retries

pytestmark = pytest.mark.slow

INDEX = "model.safetensors.index.json"
MODEL = {"config.json": "{}", INDEX: json.dumps({"weight_map": {"a": "large.safetensors"}})}
LARGE = "x" * 100_000
OUTAGE = ("hub_unreachable", "hub_unreachable")
MISSING = ("model_not_found", "data_not_found")
DENIED = ("model_access_denied", "data_not_found")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repos = {"team/tiny": MODEL | {"large.safetensors": LARGE}, "datasets/team/tiny": {"large.txt": LARGE}}
    monkeypatch.setattr("time.sleep", lambda seconds: sleep(seconds / 50))  # Between our retries, and the client's.
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    huggingface_hub.close_session()
    with Hub(repos) as server:
        use_hub(monkeypatch, server.url, tmp_path / "hub")
        yield server
    huggingface_hub.close_session()


@pytest.fixture
def model(hub, tmp_path):
    return lambda **options: download_weights(
        resolve_source(ModelOptions(name="team/tiny", **options), None, tmp_path, None)
    )


@pytest.fixture
def dataset(hub, tmp_path):
    return lambda: [
        datasets.download(file) for file in datasets.list_split(HubDataset(dataset="team/tiny"), None, tmp_path, [])
    ]


@pytest.fixture(params=["model", "dataset"])
def fetch(request):
    return request.getfixturevalue(request.param)


def failure(call):
    with pytest.raises(RunError) as caught:
        call()
    return caught.value.failure


def assert_outage(call, cause):
    found = failure(call)
    assert (found.code, cause in found.message) == ("hub_unreachable", True), found


@pytest.mark.parametrize("only", ["/api/", "/large."], ids=["listing", "file"])
@pytest.mark.parametrize(
    ("status", "headers", "codes", "cause"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, DENIED, "gated"),
        (403, {"X-Error-Code": "GatedRepo"}, DENIED, "gated"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, DENIED, "has disabled"),
        (403, {"X-Error-Message": "Enable gated repositories in your token's settings."}, DENIED, "token's settings"),
        (401, {"X-Error-Message": "Invalid username or password."}, MISSING, "private"),
        (404, {}, MISSING, "spelling"),
        (404, {"X-Error-Code": "RevisionNotFound"}, MISSING, "no such revision"),
        (400, {}, MISSING, "HTTP 400"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, OUTAGE, "Replace or unset HF_TOKEN"),
        (401, {"X-Error-Message": 'User Access Token "ci" is expired'}, OUTAGE, "Replace or unset HF_TOKEN"),
        (407, {}, OUTAGE, "HTTPS_PROXY"),
        (408, {}, OUTAGE, "HTTP 408"),
        (429, {}, OUTAGE, "rate limit"),
        (403, {"X-Error-Code": "EgressLimitReached"}, OUTAGE, "rate limit"),
        (502, {}, OUTAGE, "HTTP 502"),
        (200, {}, OUTAGE, "not a hub"),
    ],
)
def test_an_answer_is_reported_under_its_cause(hub, model, dataset, only, status, headers, codes, cause):
    hub.refuse(status, headers, only)
    found = [failure(model), failure(dataset)]
    assert [(each.code, cause in each.message) for each in found] == [(code, True) for code in codes], found


@pytest.mark.parametrize("only", ["/revision/", "/tree/", "/large."])
@pytest.mark.parametrize(("status", "headers"), [(429, {"RateLimit": '"api";r=0;t=240'}), (503, {"Retry-After": 240})])
def test_a_long_wait_is_passed_on_after_one_request(hub, model, tmp_path, only, status, headers):
    hub.refuse(status, headers, only)
    found = failure(model)
    assert (found.retry_after_seconds, found.is_rate_limit) == (240, status == 429)
    assert [each.status for each in hub.requests].count(status) == 1
    hub.recover()
    assert (model() / "large.safetensors").read_text() == LARGE


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": formatdate(1090, usegmt=True), "Date": formatdate(1000, usegmt=True)}, 90),
        ({"Retry-After": formatdate(1090, usegmt=True)}, 0),
        ({"RateLimit": '"pages";r=7;t=200, "api"; t=55; r=0', "Retry-After": "20"}, 55),
        ({"RateLimit": '"api";r=499;t=200'}, None),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "9" * 400}, 86_400),
    ],
)
def test_the_wait_is_read_in_each_of_its_forms(headers, seconds):
    assert retries.asked_wait(headers) == seconds


def test_a_short_wait_is_sat_out(hub, dataset, monkeypatch):
    monkeypatch.setattr("time.sleep", sleep)
    hub.fault = lambda _, __, answer: answer if hub.requests else Answer(429, {"Retry-After": 1})
    assert dataset()[0].read_text() == LARGE
    refused, served = hub.requests[:2]
    assert served.time - refused.time >= 1


def test_a_hub_that_is_down_is_asked_three_times(hub, fetch):
    hub.go_down()
    assert (failure(fetch).retry_after_seconds, len(hub.requests)) == (None, 3)


def test_what_is_cached_outlasts_a_rate_limit_at_one_request(hub, fetch):
    first = fetch()
    hub.requests.clear()
    hub.rate_limit({"Retry-After": 240})
    assert (fetch(), len(hub.requests)) == (first, 1)


@pytest.mark.parametrize(("length", "cause"), [(1, "broke off"), (len(LARGE), "RemoteProtocolError")])
def test_a_download_that_stops_short_is_not_kept(hub, fetch, length, cause):
    short = Answer(200, {"Content-Length": length}, b"x")
    hub.fault = lambda method, path, answer: short if method == "GET" and "/large." in path else answer
    assert_outage(fetch, cause)
    hub.recover()
    fetch()


def test_a_file_server_that_refuses_is_not_the_jobs_fault(hub, fetch):
    def fault(_, path, answer):
        if path == "/signed":
            return Answer(403, {})
        link = {"Location": f"http://localhost:{hub.server_port}/signed", "X-Linked-Etag": "abc"}
        return Answer(302, answer.headers | link) if "/large." in path else answer

    hub.fault = fault
    assert_outage(fetch, "file server localhost")


def test_a_silent_hub_is_given_up_on(fetch, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_hub(monkeypatch, f"http://127.0.0.1:{silent.getsockname()[1]}", tmp_path / "hub")
        assert_outage(fetch, "ReadTimeout")


def test_a_proxy_that_refuses_is_named(hub, fetch, tmp_path, monkeypatch):
    for name, value in {"https_proxy": hub.url, "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, value)
    use_hub(monkeypatch, f"https://127.0.0.1:{free_port()}", tmp_path / "hub")
    assert_outage(fetch, "HTTPS_PROXY")


def test_certificates_are_named(hub, model, tmp_path, monkeypatch):
    pem = tmp_path / "own.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -keyout /dev/stdout"
    pem.write_bytes(subprocess.run(command.split(), capture_output=True, check=True).stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    secure = Hub({})
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    with secure:
        use_hub(monkeypatch, secure.url.replace("http", "https"), tmp_path / "hub")
        assert_outage(model, "certificate is not trusted")
    huggingface_hub.close_session()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    assert_outage(model, "SSL_CERT_FILE")


@pytest.mark.parametrize("kind", ["dataset", "shards", "one file"])
def test_what_the_cache_has_no_room_for_is_not_downloaded(hub, model, tmp_path, monkeypatch, kind):
    if kind == "one file":
        hub.repos["team/tiny"] = Repo({"config.json": "{}", "model.safetensors": LARGE})
    files = datasets.list_split(HubDataset(dataset="team/tiny"), None, tmp_path, [])
    fetch = (lambda: datasets.require_room(files, tmp_path, 1e9)) if kind == "dataset" else model
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: full)
        found = failure(fetch)
    assert (found.code, "100,000 bytes" in found.message) == ("disk_full", True)
    assert not any(each.method == "GET" and each.path.endswith((".safetensors", ".txt")) for each in hub.requests)
    datasets.download(files[0]), model()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    fetch()


def test_a_dataset_beyond_the_limit_is_refused_by_its_listing(hub, tmp_path):
    files = datasets.list_split(HubDataset(dataset="team/tiny"), None, tmp_path, [])
    assert failure(lambda: datasets.require_room(files, tmp_path, len(LARGE) - 1)).code == "data_invalid"


def test_a_disk_that_takes_no_more_is_not_the_hubs_fault(fetch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(LARGE) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            fetch()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def xet(hub, tmp_path, monkeypatch):
    """The large file is in Xet storage, which the hub stands in for too, and which refuses it."""
    pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))

    def fault(_, path, answer):
        if path == "/token":
            access = {"X-Xet-Cas-Url": f"{hub.url}/cas", "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": 2**33}
            body = {"casUrl": access["X-Xet-Cas-Url"], "accessToken": "t", "exp": 2**33}
            return Answer(200, access, json.dumps(body).encode())
        if "/large." in path:
            stored = {"X-Xet-Hash": "a" * 64, "X-Xet-Refresh-Route": f"{hub.url}/token"}
            return answer._replace(headers=answer.headers | stored)
        return Answer(403, {}) if path.startswith("/cas") else answer

    hub.fault = fault


def test_a_failure_of_xet_storage_is_an_outage(xet, fetch):
    assert_outage(fetch, "Xet storage answers HTTP 403")


def test_a_full_disk_under_xet_is_not_an_outage(xet, fetch, monkeypatch):
    def xet_get(**_):  # In the words of the real one, which a test cannot give a full disk.
        raise RuntimeError("Task error: File reconstruction error: IO Error: No space left on device (os error 28)")

    monkeypatch.setattr(huggingface_hub.file_download, "xet_get", xet_get)
    with pytest.raises(OSError, match="No space") as caught:
        fetch()
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("files", "code", "cause"),
    [({}, "model_not_found", "lacks its file large.safetensors"), ({INDEX: "{"}, "model_unsupported", "damaged")],
)
def test_a_broken_repository_is_not_waited_for(hub, model, files, code, cause):
    repo = hub.repos["team/tiny"]
    repo.commits[repo.head] = MODEL | files
    found = failure(model)
    assert (found.code, cause in found.message) == (code, True), found


def test_code_from_another_repository_is_waited_for(hub, model):
    repo = hub.repos["team/tiny"]
    repo.commits[repo.head]["config.json"] = json.dumps({"auto_map": {"AutoConfig": "team/code--settings.Config"}})
    model(trust_remote_code=True)
    hub.refuse(503, only="team/code")
    model()
    assert_outage(lambda: model(trust_remote_code=True), "team/code")


def test_a_template_from_the_hub_keeps_the_wait_and_the_disks_error(hub, tmp_path):
    spec = Spec.model_validate({"model": "any", "data": {"train": "any", "chat_template": "team/tiny"}})
    hub.rate_limit({"Retry-After": 240})
    assert failure(lambda: pin_template(spec, tmp_path, {}, None)).retry_after_seconds == 240
    hub.recover()
    (tmp_path / "hub").write_text("a file in place of the cache")
    with pytest.raises(NotADirectoryError):
        pin_template(spec, tmp_path, {}, None)
