"""The limits on a project's stored bytes and queued jobs."""

import pytest

from tests.support.api import ADMIN_KEY, SPEC, Api, finished_job
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def api(tmp_path_factory, redis):
    with Api(tmp_path_factory.mktemp("limits"), redis.url, admin_key=ADMIN_KEY, max_queued_jobs=2) as api:
        yield api


def refusal(response):
    assert (response.status_code, response.json()["error"]["code"]) == (409, "limit_reached")
    return response.json()["error"]["message"]


def test_a_full_queue_takes_no_job_until_one_leaves_it_or_the_limit_is_raised(api):
    key = api.call("POST", "/keys", json={"project": "eager"}).json()["secret"]
    with api.client(key) as client:
        ended = client.cancel(client.submit(SPEC).id).id
        repeatable = {"json": SPEC, "headers": {"Idempotency-Key": "k"}}
        client.pause(api.call("POST", "/jobs", key, **repeatable).json()["id"])
        client.submit(SPEC)
        assert "has 2 queued or paused jobs, and may have 2" in refusal(api.call("POST", "/jobs", key, json=SPEC))
        refusal(api.call("POST", f"/jobs/{ended}/resume", key))
        assert api.call("POST", "/jobs", key, **repeatable).status_code == 201
        assert api.call("POST", "/jobs/validate", json=SPEC).status_code == 200

        assert "2/3" in api.cli("projects", "set", "eager", "--max-queued-jobs", "3").output
        client.resume(ended)
        assert "3/2" in api.cli("projects", "set", "eager", "--max-queued-jobs", "none").output


def test_files_and_outputs_count_toward_stored_bytes_also_after_redis_is_lost(api, redis):
    def stored():
        return api.call("GET", "/projects/default").json().get("stored_bytes")

    def upload(size):
        return api.call("POST", "/files", files={"file": bytes(size)})

    api.call("PATCH", "/projects/default", json={"max_stored_bytes": 1000}).raise_for_status()
    file, waiting = upload(600).json()["id"], api.call("POST", "/jobs", json=SPEC).json()["id"]
    assert "has 600 bytes in storage, and may have 1,000" in refusal(upload(401))
    refusal(upload(3 << 20))
    assert (stored(), len(list(api.storage.glob("files/*")))) == (600, 1)

    job_id, _ = finished_job(api, {"model/weights": bytes(400)})
    wait_until(lambda: stored() == 1000)
    refusal(api.call("POST", "/jobs", json=SPEC))
    wait_until(lambda: (api.call("GET", f"/jobs/{waiting}").json()["waiting"] or {}).get("code") == "quota")
    twin = upload(600).json()["id"]
    redis.lose_data()
    wait_until(lambda: stored() == 1000)
    api.call("DELETE", f"/files/{file}").raise_for_status()

    api.call("DELETE", f"/jobs/{job_id}").raise_for_status()
    assert (stored(), upload(400).status_code) == (600, 201)
    api.call("DELETE", f"/files/{twin}").raise_for_status()
    assert stored() == 400
