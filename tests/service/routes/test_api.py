"""The API under uvicorn on a real Redis, with no worker: the tests play the worker's part through the store."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import httpx
import psutil
import pytest
from click.testing import CliRunner

from tests.support.cluster import frozen
from tests.support.jobs import as_holder, failed, release, run, start
from tests.support.servers import Command, RedisServer, free_port, wait_until
from tests.support.stored import opened
from tuneyard.cli import main
from tuneyard.client import Client, ClientError
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.records import Status, new_id
from tuneyard.core.redis.connections import connect
from tuneyard.core.runs import Finished, Stopped
from tuneyard.core.store.durable_store import DurableStore
from tuneyard.core.store.history import History
from tuneyard.service.routes.jobs import SPEC_EXAMPLES


def serve(folder, redis_url):
    port = free_port()
    settings = {"redis_url": redis_url, "storage": folder / "storage", "allowed_roots": folder / "allowed"}
    with (
        Command(["serve", "--port", port], folder, **settings),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30) as http,
    ):
        wait_until(lambda: http.get("/readyz").is_success)
        yield http


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    (folder / "allowed").mkdir()
    (folder / "secret").write_text("secret")
    return folder


@pytest.fixture(scope="module")
def api(home, redis_server):
    redis_server.flush()
    yield from serve(home, redis_server.url)


@pytest.fixture
def store(api, home, redis_server):
    """Empty, as storage is: or the last test's jobs would be restored."""
    history = History(opened(home / "storage"))
    for job_id in history.job_ids():
        history.delete(job_id)  # Its mark also voids a write that the API still has under way.
    redis_server.flush()
    store = DurableStore(redis_server.url, opened(home / "storage"))
    store.rebuild_if_needed(60)
    return store


@pytest.fixture
def spec(api, store):
    return {
        "model": "org/model",
        "data": {"train": api.post("/files", files={"file": ("a.jsonl", b"{}")}).json()["id"]},
    }


@pytest.fixture
def running(api, home, store, spec):
    """A job in its first attempt: its id, its folder, and a function that finishes it."""
    job_id = api.post("/jobs", json=spec).json()["id"]
    run(store, job_id, Finished())
    start(store, job_id)
    outputs = opened(home / "storage").outputs
    outputs.begin(store.get(job_id), "1")
    folder = outputs.folder(as_holder(store, job_id, transitions.publish, output="1"))
    return job_id, folder, lambda outcome=None: release(store, job_id, outcome or Finished())


def test_an_accepted_job_is_on_disk_and_queued(api, home, spec):
    response = api.post("/jobs", json=spec | {"name": "bot", "metadata": {"team": ["é", 1]}})
    job = response.json()
    assert response.status_code == 201
    assert (job["status"], job["phase"], job["attempt"], job["error"]) == ("queued", "waiting", 0, None)
    assert (job["progress"]["step"], job["spec"]["metadata"]) == (0, {"team": ["é", 1]})
    assert api.get(response.headers["Location"]).json() | {"waiting": None} == job
    stored = json.loads((home / "storage/jobs" / job["id"] / "job.json").read_text())
    assert (stored["format_version"], stored["spec"]) == (2, job["spec"])
    assert "lease" not in job
    assert api.get(f"/jobs/{job['id']}/logs").text == ""
    assert api.get(f"/jobs/{job['id']}/metrics").json()["data"] == []


@pytest.mark.parametrize("route", ["/jobs", "/jobs/validate"])
def test_a_bad_spec_gets_422_and_nothing_is_enqueued(api, home, store, spec, route):
    before = set((home / "storage/jobs").iterdir())
    response = api.post(route, json=spec | {"training": {"epoch": 2, "batch_size": 0}})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (422, "invalid_spec")
    assert {problem["field"]: problem["suggestion"] for problem in error["problems"]} == {
        "training.batch_size": None,
        "training.epoch": "training.epochs",
    }
    for body in (b"", b"[1]", b'{"model": NaN}', b"[" * 50_000):
        assert api.post(route, content=body).status_code == 422
    assert api.post(route, content=b" " * 2_000_000).status_code == 413
    assert (store.tickets(), set((home / "storage/jobs").iterdir())) == ([], before)


def test_validate_fills_in_defaults_and_enqueues_nothing(api, store, spec):
    assert api.post("/jobs/validate", json=spec).json()["spec"]["training"]["seed"] == 42
    assert store.tickets() == []


def test_a_spec_reaches_only_uploads_and_allowed_folders(api, home, spec):
    (home / "allowed/ok.jsonl").write_text("{}")
    (home / "allowed/link").symlink_to(home / "secret")

    def refusal(**changes):
        return api.post("/jobs/validate", json=spec | changes).json().get("error", {}).get("message", "")

    assert refusal(data={"train": f"{home}/allowed/ok.jsonl"}) == ""
    for path in ("secret", "allowed/../secret", "allowed/link", "allowed-too/x"):
        assert "TUNEYARD_ALLOWED_ROOTS" in refusal(data={"train": f"{home}/{path}"})
    assert "TUNEYARD_ALLOWED_ROOTS" in refusal(model=str(home))
    assert "does not exist" in refusal(data={"train": f"{home}/allowed/none.jsonl"})
    assert "POST /files" in refusal(data={"train": "file-0123456789abcdef"})
    assert "hub id" in refusal(model="../model")
    assert "hub id" in refusal(data={"train": {"dataset": str(home)}})
    assert "no job" in refusal(model="job:job-0123456789abcdef")
    assert "TUNEYARD_ALLOW_REMOTE_CODE" in refusal(model={"name": "a/b", "trust_remote_code": True})


def test_an_uploads_name_stays_text(api, home):
    name = "../../é $(x).jsonl"
    response = api.post("/files", files={"file": (name, b"abc")})
    file = response.json()
    assert (response.status_code, file["filename"], file["bytes"]) == (201, name, 3)
    assert file["sha256"] == hashlib.sha256(b"abc").hexdigest()
    assert api.get(f"/files/{file['id']}").json() == file
    (stored,) = (home / "storage/files" / file["id"] / "data").iterdir()
    assert (stored.suffix, stored.read_bytes()) == (".jsonl", b"abc")
    assert api.post("/files").json()["error"]["problems"][0]["field"] == "file"


def test_an_idempotency_key_makes_one_job_of_concurrent_repeats(api, home, spec):
    def submit(document):
        return api.post("/jobs", json=document, headers={"Idempotency-Key": "k"})

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(submit, [spec] * 16))
    ((status, job_id),) = {(answer.status_code, answer.json()["id"]) for answer in answers}
    assert (status, [path.name for path in (home / "storage/jobs").glob("job-*")]) == (201, [job_id])
    assert submit(spec | {"name": "other"}).status_code == 409
    api.post(f"/jobs/{job_id}/pause")
    api.post(f"/jobs/{job_id}/resume", json={"resources": {"nodes": 2}})
    assert submit(spec).json()["id"] == job_id
    assert len(api.get("/jobs").json()["data"]) == 1


def test_a_queued_job_says_why_it_waits(api, spec):
    parent = api.post("/jobs", json=spec).json()["id"]
    child = api.post("/jobs", json=spec | {"model": f"job:{parent}"}).json()["id"]
    assert parent in wait_until(lambda: api.get(f"/jobs/{child}").json()["waiting"])["message"]
    assert [job["waiting"]["code"] for job in api.get("/jobs").json()["data"]] == ["parent_job", "no_worker"]
    assert api.post(f"/jobs/{child}/pause").json()["waiting"] is None


def test_pause_and_resume(api, running):
    job_id, _, finish = running

    def post(action, **body):
        answer = api.post(f"/jobs/{job_id}/{action}", json=body or None)
        return answer.json()["status"] if answer.is_success else f"{answer.status_code} {answer.text}"

    assert post("resume").startswith("409")
    assert (post("pause"), post("pause")) == ("running", "running")
    assert "Wait until it has stopped" in post("resume")
    assert finish(Stopped()).status == "paused"
    assert api.delete(f"/jobs/{job_id}").status_code == 409
    assert "only resources can" in post("resume", training={"epochs": 2})
    assert "resources.gpus_per_node" in post("resume", resources={"gpu_per_node": 2})
    assert "should be an object" in post("resume", resources=2)
    assert post("resume", resources={"zero_stage": 2}) == "queued"
    assert (post("cancel"), post("pause")[:3]) == ("cancelled", "409")
    assert post("resume", resources={"nodes": 2}) == "queued"
    job = api.get(f"/jobs/{job_id}").json()
    assert (job["spec"]["resources"]["zero_stage"], job["spec"]["resources"]["nodes"]) == (2, 2)
    assert (job["cancel_requested"], job["ended_at"]) == (False, None)
    post("cancel")
    assert api.get(f"/jobs/{job_id}/events").text.count("event: cancelled") == 2


def test_a_job_is_not_resumed_under_another_that_starts_from_its_checkpoint(api, spec, running):
    job_id, folder, finish = running
    (folder / "checkpoints/step-000003").mkdir(parents=True)
    finish(failed("non_finite_loss"))
    child = api.post("/jobs", json=spec | {"model": f"job:{job_id}@3"}).json()["id"]
    assert child in api.post(f"/jobs/{job_id}/resume").json()["error"]["message"]
    api.post(f"/jobs/{child}/cancel")
    assert api.post(f"/jobs/{job_id}/resume").json()["error"] is None


def test_the_cli_pauses_and_resumes(api, spec, store):
    def tuneyard(*words):
        return CliRunner().invoke(main, words, env={"TUNEYARD_URL": str(api.base_url)}).output

    job_id = api.post("/jobs", json=spec).json()["id"]
    assert "paused" in tuneyard("pause", job_id)
    assert "gpus_per_node=4" in tuneyard("resume", job_id, "--set", "nodes")
    tuneyard("resume", job_id, *(f"--set=resources.{each}" for each in ("offload=all", "nodes=2", "pool=8")))
    resources = store.get(job_id).spec.resources
    assert (resources.offload, resources.nodes, resources.pool) == ("all", 2, "8")


@pytest.mark.slow
def test_a_search_by_name_reads_a_bounded_page_and_misses_nothing(api, spec, store):
    wanted = api.post("/jobs", json=spec | {"name": "needle"}).json()["id"]
    # Or the API would still be copying these to storage in the next test, which would find one restored.
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    template = store.get(wanted).model_copy(update={"name": None, "status": Status.CANCELLED, "created_at": tomorrow})
    for number in range(1010):
        store.add(template.model_copy(update={"id": new_id("job"), "sequence": 2 + number}))
    first = api.get("/jobs", params={"name": "needle"}).json()
    second = api.get("/jobs", params={"name": "needle", "cursor": first["next_cursor"]}).json()
    assert (first["data"], [job["id"] for job in second["data"]], second["has_more"]) == ([], [wanted], False)
    for typed in (wanted[:8], f" {wanted[4:12].upper()}"):
        page = api.get("/jobs", params={"search": typed}).json()
        assert (wanted in [job["id"] for job in page["data"]], page["has_more"]) == (True, False)


def test_listing_pages_and_filters(api, spec):
    ids = [
        api.post("/jobs", json=spec | {"name": f"Run {number}", "model": f"m{number % 2}"}).json()["id"]
        for number in range(5)
    ]
    api.post(f"/jobs/{ids[3]}/cancel")

    def listed(**query):
        return [ids.index(job["id"]) for job in api.get("/jobs", params=query).json()["data"]]

    assert listed(status="queued") == [4, 2, 1, 0]
    assert listed(model="m1", status="cancelled") == [3]
    assert listed(name="run 2") == [2]
    page = api.get("/jobs", params={"limit": 2}).json()
    assert page["has_more"]
    assert api.delete(f"/jobs/{ids[3]}").status_code == 204
    assert listed(cursor=page["next_cursor"]) == [2, 1, 0]
    assert not api.get("/jobs", params={"limit": 4}).json()["has_more"]
    assert api.get("/jobs", params={"status": "done"}).status_code == 422


def test_delete_waits_for_the_end_and_frees_storage(api, home, running):
    job_id, _, finish = running
    assert api.delete(f"/jobs/{job_id}").status_code == 409
    finish()
    assert api.post(f"/jobs/{job_id}/cancel").status_code == 409
    assert api.delete(f"/jobs/{job_id}").status_code == 204
    assert not (home / "storage/jobs" / job_id).exists()
    for path in ("", "/logs", "/metrics", "/events", "/artifacts", "/artifacts/x"):
        assert api.get(f"/jobs/{job_id}{path}").json()["error"]["code"] == "not_found"
    assert api.get("/jobs/*").status_code == 404


def test_logs_and_metrics_can_be_followed(api, running):
    job_id, folder, _ = running
    (folder / "train.log").write_text("one\ntwo\n")
    offset = api.get(f"/jobs/{job_id}/logs").headers["X-Next-Offset"]
    (folder / "train.log").write_text("one\ntwo\nthree\n")
    assert api.get(f"/jobs/{job_id}/logs", params={"offset": offset}).text == "three\n"
    assert api.get(f"/jobs/{job_id}/logs", params={"tail": 2}).text == "two\nthree\n"

    rows = [{"kind": kind, "step": step} for kind, step in [("train", 1), ("eval", 1), ("train", 2)]]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"kind": "tr')
    page = api.get(f"/jobs/{job_id}/metrics", params={"limit": 1}).json()
    assert page == {"data": rows[:2], "has_more": True, "next_step": 2}
    assert api.get(f"/jobs/{job_id}/metrics", params={"from_step": 2}).json()["data"] == rows[2:]
    assert api.get(f"/jobs/{job_id}/metrics", params={"kind": "eval"}).json()["data"] == rows[1:2]


def test_artifacts_are_finished_files_inside_the_job(api, home, running, tmp_path):
    job_id, folder, _ = running
    for name in ("model/a b#.json", ".model.1234.partial/config.json", "checkpoints/step-000001/manifest.json"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(name)
    with Client(str(api.base_url)) as client:
        assert [each.path for each in client.artifacts(job_id)] == [
            "checkpoints/step-000001/manifest.json",
            "model/a b#.json",
        ]
        assert [path.read_text() for path in client.download(job_id, tmp_path)] == ["model/a b#.json"]
        with pytest.raises(ClientError, match="no artifact 'adapter'"):
            client.download(job_id, tmp_path, paths=["adapter"])
    (folder / "link").symlink_to(home / "secret")
    for path in (
        "link",
        "%2E%2E/%2E%2E/job.json",
        ".model.1234.partial/config.json",
        "model",
        f"/{home}/secret",
        "a%00",
    ):
        assert api.get(f"/jobs/{job_id}/artifacts/{path}").status_code == 404


def test_events_replay_follow_and_end(api, running):
    job_id, _, finish = running
    names, ids = [], []
    with api.stream("GET", f"/jobs/{job_id}/events") as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        for field, _, value in (line.partition(": ") for line in response.iter_lines()):
            {"event": names, "id": ids}.get(field, []).append(value)
            if value == "progress":
                finish()
    assert names == ["submitted", "placed", "preparing", "prepared", "placed", "started", "progress", "succeeded"]
    again = api.get(f"/jobs/{job_id}/events", headers={"Last-Event-ID": ids[-2]}).text
    assert [line for line in again.splitlines() if line.startswith("event")] == ["event: succeeded"]


def test_streams_share_their_polls_and_each_gets_every_event(api, running, redis_server):
    job_id, _, finish = running

    def reads():
        return sum(each["calls"] for name, each in client.info("commandstats").items() if name.endswith("xrange"))

    with ExitStack() as streams, connect(redis_server.url) as client:
        followed = [streams.enter_context(api.stream("GET", f"/jobs/{job_id}/events")).iter_lines() for _ in range(20)]
        assert all("event: progress" in lines for lines in followed)
        before = reads()
        time.sleep(1)
        assert reads() - before < 20
        finish()
        assert [[line for line in lines if line.startswith("event")] for lines in followed] == [
            ["event: succeeded"]
        ] * 20


def test_the_openapi_examples_are_valid_specs(api, spec):
    document = api.get("/openapi.json").json()
    body = document["paths"]["/jobs"]["post"]["requestBody"]["content"]["application/json"]
    kinds = {kind["$ref"].rpartition("/")[2] for kind in body["schema"]["anyOf"]}
    assert {"Spec", "EvaluateSpec"} <= kinds <= document["components"]["schemas"].keys()
    assert body["examples"].keys() == SPEC_EXAMPLES.keys()
    for example in (each["value"] for each in body["examples"].values()):
        assert api.post("/jobs/validate", json=example | {"data": example["data"] | spec["data"]}).status_code == 200


def test_the_schemas_of_jobs_and_workers_keep_their_published_names(api):
    schemas = api.get("/openapi.json").json()["components"]["schemas"]
    assert [schemas[name]["title"] for name in ("Job", "Worker")] == ["Job", "Worker"]


@pytest.mark.slow
def test_without_redis_the_api_lives_and_says_so_and_no_job_is_lost(tmp_path, monkeypatch):
    with RedisServer(tmp_path) as redis:
        for api in serve(tmp_path, redis.url):
            job = api.post("/jobs", json={"model": "a/b", "data": {"train": {"dataset": "a/b"}}}).json()
            monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")  # Which loopback must bypass.
            states = Client(str(api.base_url)).watch(job["id"], interval=0)
            next(states)
            with frozen([psutil.Process(redis.process.pid)]):
                for path in ("/readyz", f"/jobs/{job['id']}"):
                    began = time.monotonic()
                    assert (api.get(path).status_code, time.monotonic() - began < 10) == (503, True)
            redis.kill()
            assert [api.get(path).status_code for path in ("/healthz", "/readyz", "/jobs")] == [200, 503, 503]
            following = ThreadPoolExecutor(1).submit(list, states)
            with redis:
                wait_until(lambda api=api: api.get("/readyz").is_success)
                assert api.get(f"/jobs/{job['id']}").json() | {"waiting": None} == job
                api.post(f"/jobs/{job['id']}/cancel")
                assert following.result(60)[-1].status == "cancelled"
