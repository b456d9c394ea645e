"""Requests that are too large, too deep or too many."""

import json
import socket
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.api import ADMIN_KEY, SPEC, Api
from tuneyard.core.spec.parsing import MAX_NESTING, MAX_PROBLEMS
from tuneyard.service.access.rates import RateLimit
from tuneyard.service.http.bodies import MAX_BODY_BYTES

pytestmark = pytest.mark.slow

RATE = 10
UNSTORABLE = ["NaN", "-Infinity", "1e999", "9" * 5000, r'"\ud800"', r'{"\ud800": 1}', "[" * 40 + "]" * 40]
UNSTORABLE += ["[" * 200_000 + "]" * 200_000, '{"a":' * 100_000 + "1" + "}" * 100_000]


@pytest.fixture(scope="module")
def api(tmp_path_factory, redis_server):
    redis_server.flush()
    with Api(tmp_path_factory.mktemp("limits"), redis_server.url, admin_key=ADMIN_KEY, rate_limit=RATE) as api:
        yield api
    assert "Traceback" not in api.output


@pytest.fixture
def key(api):
    """With an allowance of its own."""
    with api.client() as client:
        return client.create_key(admin=True).secret


@pytest.fixture
def json_routes(api, key):
    with api.client(key) as client:
        job = client.pause(client.submit(SPEC).id)
    posts = ("/jobs", "/jobs/validate", f"/jobs/{job.id}/resume", "/keys")
    return [*(("POST", path) for path in posts), ("PATCH", "/projects/a")]


def answer_to_headers_alone(api, method, path, key, length):
    lines = [f"{method} {path} HTTP/1.1", "Host: a", f"Authorization: Bearer {key}", f"Content-Length: {length}"]
    kind = "multipart/form-data; boundary=b" if path == "/files" else "application/json"
    with socket.create_connection(("127.0.0.1", api.port), timeout=10) as connection:
        connection.sendall("\r\n".join([*lines, f"Content-Type: {kind}", "Expect: 100-continue", "", ""]).encode())
        return int(connection.recv(100).split()[1])


def test_a_refusal_does_not_wait_for_the_body(api, key, json_routes):
    for method, path in json_routes:
        assert answer_to_headers_alone(api, method, path, key, MAX_BODY_BYTES) == 100
        assert answer_to_headers_alone(api, method, path, key, MAX_BODY_BYTES + 1) == 413
    assert answer_to_headers_alone(api, "POST", "/files", "wrong", 10**9) == 401
    assert answer_to_headers_alone(api, "POST", "/files", key, 10**9) == 100


def test_a_body_of_unstated_length_is_cut_off_too(api, key, json_routes):
    for method, path in json_routes:
        response = api.call(method, path, key, content=iter([b" " * MAX_BODY_BYTES, b"{}"]))
        assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


def test_what_json_cannot_hold_is_refused_wherever_json_is_taken(api, key, json_routes):
    fields = {"resume": '{"resources": {"time_limit_minutes": %s}}', "keys": '{"name": %s}', "a": '{"gpu_quota": %s}'}
    for method, path in json_routes:
        template = fields.get(path.rpartition("/")[2], json.dumps(SPEC)[:-1] + ', "metadata": {"a": %s}}')
        for body in [*((template % value).encode() for value in UNSTORABLE), rb'{"\ud800": 1}', b"\xff\xfe{"]:
            response = api.call(method, path, key, {"Content-Type": "application/json"}, content=body)
            assert response.status_code in (400, 422), (path, body[:100], response.text)
            assert response.json()["error"]["message"]


def test_openais_route_for_jobs_has_the_same_limits(api, key):
    path, start = "/v1/fine_tuning/jobs", '{"model": "a/b", "training_file": "%s", '
    start %= api.call("POST", "/files", key, files={"file": ("a.jsonl", b"{}")}).json()["id"]
    assert answer_to_headers_alone(api, "POST", path, key, MAX_BODY_BYTES + 1) == 413
    fields = ['"metadata": {"a": %s}', '"hyperparameters": {"learning_rate_multiplier": %s}', '"method": {"type": %s}']
    fields += ['"hyperparameters": {"n_epochs": %s}', '"integrations": [%s]', '"suffix": %s']
    for body in (f"{start}{field % value}}}" for field in fields for value in [*UNSTORABLE, "9" * 400]):
        response = api.call("POST", path, key, {"Content-Type": "application/json"}, content=body)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error"), body[:200]


def test_a_spec_at_the_limits_is_kept_whole(api, key):
    deepest = json.loads("[" * (MAX_NESTING - 2) + str(10**300) + "]" * (MAX_NESTING - 2))
    spec = SPEC | {"metadata": {"deep": deepest, "long": "x" * (MAX_BODY_BYTES - 1000)}}
    with api.client(key) as client:
        assert client.job(client.submit(spec).id).spec["metadata"] == spec["metadata"]
    refusal = api.call("POST", "/jobs", key, json=SPEC | {"metadata": {"deep": [deepest]}}).json()
    assert f"{MAX_NESTING} levels" in refusal["error"]["message"]


def test_a_flood_of_mistakes_gets_a_short_answer(api, key, json_routes):
    flood = {f"k{number}": 0 for number in range(2000)}
    for method, path in json_routes:
        assert 1 <= len(api.call(method, path, key, json=flood).json()["error"]["problems"]) <= MAX_PROBLEMS


def test_a_key_that_calls_too_often_is_told_to_wait_and_the_client_does(api, key, tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    with api.client(key) as client:
        began, answers = time.monotonic(), []
        while len(answers) < 5000 and (not answers or answers[-1].status_code != 429):
            answers.append(api.call("GET", "/no-route", key))
        assert 10 * RATE < len(answers) <= RATE * (10 + time.monotonic() - began) + 1
        assert (answers[-1].json()["error"]["code"], answers[-1].headers["Retry-After"]) == ("rate_limited", "1")
        assert [client.upload(tmp_path / "a.txt").bytes for _ in range(3)] == [3, 3, 3]
    assert api.call("GET", "/jobs").status_code == 200


@given(st.floats(0.01, 3), st.lists(st.sampled_from([0, 0, 0, 0.01, 1, 1000]), max_size=100))
def test_no_stretch_of_time_holds_more_than_its_share_and_waiting_as_told_is_enough(rate, pauses):
    limit, now, admitted = RateLimit(rate), 0, []
    for pause in pauses:
        now += pause
        if wait := limit.wait("key", now):
            now += wait + 1e-6
            assert limit.wait("key", now) == 0
        admitted.append(now)
        for count, since in enumerate(reversed(admitted), 1):
            assert count <= max(1, 10 * rate) + rate * (now - since) + 1e-6
