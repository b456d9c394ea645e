"""Sweeps through the API, the client and the command line. The tests play the workers."""

import json
import re
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.api import ADMIN_KEY, Api
from tests.support.jobs import failed, run
from tests.support.servers import RedisServer, wait_until
from tests.support.stored import opened
from tests.support.sweeps import SPEC, body, finish
from tuneyard.client import ConflictError
from tuneyard.core.jobs.records import new_id
from tuneyard.core.redis import keys
from tuneyard.core.redis.connections import connect
from tuneyard.service.routes.sweeps import EXAMPLES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps")
    with RedisServer(folder) as redis, Api(folder, redis.url, admin_key=ADMIN_KEY, lease_seconds=600) as api:
        api.redis = redis
        yield api


@pytest.fixture
def new_key(api):
    def new_key(**limits):
        key = api.call("POST", "/keys", json={"project": f"team-{secrets.token_hex(3)}"}).json()
        api.call("PATCH", f"/projects/{key['project']}", json=limits).raise_for_status()
        return key["secret"]

    return new_key


def job_ids(api, key):
    return [job["id"] for job in api.call("GET", "/jobs", key).json()["data"]]


def test_a_sweep_is_made_once_ranked_cancelled_and_deleted(api, new_key, tmp_path):
    key, once = new_key(), {"Idempotency-Key": "k"}
    answer = api.call("POST", "/sweeps", key, once, json=body(4))
    made = answer.json()
    ids = [job["id"] for job in made["jobs"]]
    assert (answer.status_code, answer.headers["Location"], made["best"]) == (201, f"/sweeps/{made['id']}", None)
    assert api.call("POST", "/sweeps", key, once, json=dict(reversed(body(4).items()))).json() == made
    assert api.call("POST", "/sweeps", key, once, json=body(2)).status_code == 409
    assert job_ids(api, key) == ids[::-1]

    for job_id, loss in zip(ids, (2, 1, 3), strict=False):
        finish(api.store, opened(api.storage), tmp_path, job_id, loss, eval_loss_error=0.01)
    with api.client(key) as client:
        sweep = client.sweep(made["id"])
        assert (sweep.status, sweep.best, sweep.within_noise) == ("running", ids[1], False)
        assert [each.values for each in sweep.ranking] == [{"training.seed": seed} for seed in (1, 0, 2)]
        assert client.job(ids[1]).sweep == sweep.id
        with pytest.raises(ConflictError, match="Cancel"):
            client.delete_sweep(sweep.id)
        client.delete(ids[1])
        sweep = client.cancel_sweep(sweep.id)
        assert [job.status for job in sweep.jobs] == ["succeeded", "deleted", "succeeded", "cancelled"]
        assert (sweep.status, sweep.best, sweep.jobs[3].message) == ("cancelled", ids[0], "Its sweep was cancelled.")
        client.delete_sweep(sweep.id)
        assert (list(client.sweeps()), list(client.jobs())) == ([], [])


def test_one_member_that_a_job_could_not_be_refuses_them_all(api, new_key):
    key = new_key(max_priority=0, gpu_quota=2, max_queued_jobs=3)
    for vary, words in (
        ({"priority": [0, 5]}, "may ask for 0 at most (in the member with priority=5)"),
        ({"resources.gpus_per_node": [2, 4]}, "have the quota raised (in the member with resources.gpus_per_node=4)"),
        ({"model": ["a/b", "/etc"]}, "(in the member with model=/etc)"),
        ({"training.seed": [1, 2, 3, 4]}, "may have 3, so there is no room for 4 more"),
    ):
        refusal = api.call("POST", "/sweeps", key, json=body(vary=vary))
        assert (refusal.status_code, words in refusal.text) == (409 if "room" in words else 422, True), refusal.text
    assert job_ids(api, key) == []
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: api.call("POST", "/sweeps", key, json=body(2)).status_code, range(4))
    assert (sorted(answers), len(job_ids(api, key))) == ([201, 409, 409, 409], 2)


def test_another_projects_sweep_is_as_if_it_did_not_exist(api, new_key):
    owner, other = new_key(), new_key()
    made = [api.call("POST", "/sweeps", owner, json=each["value"]).json() for each in EXAMPLES.values()]

    def answers(sweep_id):
        routes = [(method, path) for method, path in api.operations() if "sweep_id" in path]
        responses = [api.call(method, path.format(sweep_id=sweep_id), other) for method, path in routes]
        return [(each.status_code, re.sub("[0-9a-f]{16}", "", each.text)) for each in responses]

    assert answers(made[0]["id"]) == answers(new_id("sweep"))
    assert [status for status, _ in answers(made[0]["id"])] == [404] * 3
    for query in ("", f"?project={made[0]['project']}"):
        assert api.call("GET", f"/sweeps{query}", other).json()["data"] == []
    first = api.call("GET", f"/sweeps?project={made[0]['project']}&limit=1").json()
    second = api.call("GET", f"/sweeps?cursor={first['next_cursor']}", owner).json()
    assert [each["counts"] for each in first["data"] + second["data"]] == [{"queued": 8}, {"queued": 4}]
    assert not second["has_more"]


def test_the_api_finishes_a_cancellation_that_another_replica_began(api, new_key):
    key = new_key()
    sweep_id = api.call("POST", "/sweeps", key, json=body()).json()["id"]
    connect(api.redis.url).zadd(keys.CANCELLING, {sweep_id: 0})
    wait_until(lambda: api.call("GET", f"/sweeps/{sweep_id}", key).json()["counts"] == {"cancelled": 3}, 30)


def test_the_command_uploads_each_file_once_and_prints_the_ranking(api, new_key, tmp_path, monkeypatch):
    key = new_key()
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "specs").mkdir()
    for path in (folder / "held.csv", folder / "a.csv", tmp_path / "b.csv"):
        path.write_text("text\nSome.\n")
    spec = {"name": "a.csv", "model": "a/b", "data": {"train": [{"source": "a.csv"}], "eval": "held.csv"}}
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"spec": spec, "vary": {"training.learning_rate": [1e-5, 1e-4]}}))

    wrong = api.cli("sweep", "specs/sweep.yaml", "--vary", "adapter.rank=0,4", key=key)
    assert (wrong.exit_code, "adapter.rank=0" in wrong.output) == (1, True)
    words = ("--vary", "data.train.0.source=a.csv,b.csv", "--set", "training.epochs=2")
    sweep_id = api.cli("sweep", "specs/sweep.yaml", *words, key=key).stdout.strip()
    with api.client(key) as client:
        uploads = [(file.id, file.filename) for file in client.files()]
        jobs = [client.job(job.id) for job in client.sweep(sweep_id).jobs]
    assert sorted(name for _, name in uploads) == ["a.csv", "b.csv", "held.csv"]
    assert [dict(uploads)[job.spec["data"]["train"][0]["source"]] for job in jobs] == ["a.csv", "b.csv"] * 2
    assert (jobs[0].spec["training"]["epochs"], jobs[0].name.partition(":")[0]) == (2, "a.csv")

    run(api.store, jobs[0].id, failed("non_finite_loss"))
    for job, count in zip(jobs[1:], (2, 19, 20), strict=True):
        finish(api.store, opened(api.storage), tmp_path, job.id, 1, grades=[1] * count + [0] * (30 - count))
    shown = api.cli("sweeps", "show", sweep_id[6:12], "--follow", key=key)
    lines = shown.stdout.splitlines()
    assert (shown.exit_code, [line.split()[1] for line in lines[2:5]]) == (0, [job.id for job in jobs[:0:-1]])
    assert ["within the noise" in line for line in lines[2:5]] == [False, True, False]
    assert (lines[-3], lines[-1]) == (f"{jobs[0].id}: Because of non_finite_loss.", f"Best: {jobs[3].id}")
    assert "1 failed, 3 succeeded" in api.cli("sweeps", "list", key=key).stdout
    assert "already succeeded" in api.cli("sweeps", "cancel", sweep_id, key=key).output
    assert api.cli("sweeps", "delete", sweep_id, key=key).stdout == f"Deleted {sweep_id}.\n"


def test_the_command_samples_from_ranges_and_cancels(api, new_key, tmp_path):
    key, path = new_key(), tmp_path / "spec.json"
    path.write_text(json.dumps(SPEC))
    assert api.cli("sweep", str(path), key=key).exit_code == 2
    typed = ("training.learning_rate=1e-5..1e-3:log", "adapter.rank=4..64:log:int", "loss=[{type: gem}, {}]")
    words = [word for each in typed for word in ("--vary", each)]
    made = api.cli("sweep", str(path), *words, "--sample", "3", "--seed", "7", "--stop-early", "--json", key=key)
    vary = {
        "training.learning_rate": {"min": 1e-5, "max": 1e-3, "scale": "log"},
        "adapter.rank": {"min": 4, "max": 64, "scale": "log", "integer": True},
        "loss": [{"type": "gem"}, {}],
    }
    sweep, twin = json.loads(made.stdout), api.call("POST", "/sweeps", key, json=body(vary=vary, sample=3, seed=7))
    assert [job["values"] for job in sweep["jobs"]] == [job["values"] for job in twin.json()["jobs"]]
    assert sweep["stop_early"] == {"after": 0.25, "min_peers": 2}
    assert "3 cancelled" in api.cli("sweeps", "cancel", sweep["id"], key=key).stdout
    assert api.cli("sweeps", "show", sweep["id"], "-f", key=key).exit_code == 4
