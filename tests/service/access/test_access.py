"""Keys and projects, on two replicas of the API. The tests play the workers through the store."""

import hashlib
import re
import secrets
from types import SimpleNamespace

import pytest

from tests.support.api import ADMIN_KEY, METRICS_KEY, SPEC, Api
from tests.support.jobs import as_holder, claim, release, run, start, worker
from tests.support.servers import wait_until
from tuneyard.client import ClientError
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.migrations import with_first_defaults
from tuneyard.core.jobs.records import new_id
from tuneyard.core.runs import Finished

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, redis):
    folder = tmp_path_factory.mktemp("access")
    settings = {"admin_key": ADMIN_KEY, "metrics_key": METRICS_KEY, "lease_seconds": 600, "preemption": True}
    with Api(folder, redis.url, **settings) as first, Api(folder, redis.url, **settings) as second:
        yield first, second


@pytest.fixture
def api(replicas):
    return replicas[0]


@pytest.fixture
def store(api):
    return api.store


@pytest.fixture
def team(api):
    """Makes a new project, with a key. Its jobs are cancelled afterwards."""

    def new(**limits):
        with api.client() as admin:
            key = admin.create_key(f"team-{secrets.token_hex(3)}")
            admin.set_limits(key.project, **limits)
        made.append(SimpleNamespace(name=key.project, key=key.secret, key_id=key.id, client=api.client(key.secret)))
        return made[-1]

    made = []
    yield new
    with api.client() as admin:
        for job in admin.jobs(status="queued"):
            admin.cancel(job.id)
    for each in made:
        each.client.close()


def upload(api, key):
    return api.call("POST", "/files", key, files={"file": ("a.jsonl", b"{}")}).json()["id"]


def filled(path, **values):
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], "x"), path)


def test_every_route_but_the_probes_and_links_needs_a_key(api):
    answers = {
        (method, path): {api.call(method, filled(path), key).status_code for key in (None, "tyk_wrong", ADMIN_KEY[:-1])}
        for method, path in [*api.operations(), ("GET", "/yet/to/be/written"), ("GET", "/healthz/x")]
    }
    assert {route for route, statuses in answers.items() if statuses != {401}} == {
        ("GET", "/healthz"),
        ("GET", "/readyz"),
        ("GET", "/downloads/{token}"),
    }
    refusal = api.call("GET", "/jobs", None, headers={"Authorization": f"Basic {ADMIN_KEY}"})
    assert (refusal.json()["error"]["code"], refusal.headers["WWW-Authenticate"]) == ("unauthorized", "Bearer")
    assert "TUNEYARD_API_KEY" in api.cli("list", key="").output


def test_what_each_kind_of_key_may_not_do(api, team):
    def forbidden(key):
        return {(method, path) for method, path in routes if api.call(method, filled(path), key).status_code == 403}

    routes = [route for route in api.operations() if route[1] not in ("/healthz", "/readyz", "/downloads/{token}")]
    metrics = {("GET", "/metrics"), ("GET", "/workers/wanted")}
    assert forbidden(ADMIN_KEY) == set()
    assert forbidden(METRICS_KEY) == set(routes) - metrics
    assert forbidden(team().key) == metrics | {
        ("GET", "/keys"),
        ("POST", "/keys"),
        ("DELETE", "/keys/{key_id}"),
        ("PATCH", "/projects/{name}"),
        ("POST", "/workers/{name}/drain"),
        ("DELETE", "/workers/{name}/drain"),
    }


def test_another_projects_job_or_file_is_as_if_it_did_not_exist(api, team):
    owner, other = team(), team()
    real = {"job_id": owner.client.submit(SPEC).id, "file_id": upload(api, owner.key)}
    absent = {"job_id": new_id("job"), "file_id": new_id("file")}

    def answers(ids):
        routes = [route for route in api.operations() if re.search("job_id|file_id", route[1])]
        responses = [api.call(method, filled(path, **ids), other.key) for method, path in routes]
        for changes in (
            {"data": {"train": ids["file_id"]}},
            {"data": {**SPEC["data"], "eval": [ids["file_id"]]}},
            {"model": f"job:{ids['job_id']}"},
            {"model": f"job:{ids['job_id']}@1"},
            {"loss": {"type": "distill", "teacher": f"job:{ids['job_id']}"}},
        ):
            responses.append(api.call("POST", "/jobs", other.key, json=SPEC | changes))
            assert api.call("POST", "/jobs/validate", owner.key, json=SPEC | changes).is_success == (
                ids is real and "@" not in str(changes)
            )
        return [(each.status_code, re.sub("[0-9a-f]{16}", "", each.text)) for each in responses]

    assert answers(real) == answers(absent)
    assert {status for status, _ in answers(real)} == {404, 422}
    assert owner.client.job(real["job_id"]).status == "queued"
    for path in ("/jobs/{job_id}", "/jobs/{job_id}/logs", "/files/{file_id}"):
        assert [api.call("GET", filled(path, **real), key).status_code for key in (owner.key, ADMIN_KEY)] == [200, 200]


def test_an_alias_is_its_projects_own(api, team, store):
    one, two = team(), team()
    job_id = run(store, run(store, one.client.submit(SPEC).id, Finished()).id, Finished()).id

    def answers():
        routes = [(method, filled(path, alias="bot:live")) for method, path in api.operations() if "alias" in path]
        calls = [(*route, query) for route in routes for query in ({}, {"project": one.name})]
        responses = [api.call(*route, two.key, params=query, json={"job": job_id}) for *route, query in calls]
        responses.append(api.call("POST", "/jobs", two.key, json=SPEC | {"model": "bot:live"}))
        return [(each.status_code, each.text) for each in responses]

    before = answers()
    assert one.client.set_alias("bot:live", job_id).changed_by == one.key_id
    assert answers() == before
    assert [text for status, text in before if status not in (404, 422)] == ['{"data":[]}']
    assert f"belongs to {one.name}" in api.cli("aliases", "set", "bot:next", job_id).output
    assert api.cli("aliases", "set", "bot:next", "bot:live", "--project", one.name).exit_code == 0
    assert [(each.name, each.job) for each in one.client.aliases()] == [("bot:live", job_id), ("bot:next", job_id)]


def test_listings_and_idempotency_keys_are_each_projects_own(api, team):
    one, two = team(), team()
    jobs = [each.client.submit(SPEC | {"name": "same"}, idempotency_key="k").id for each in (one, two, one)]
    files = [upload(api, each.key) for each in (one, two)]
    assert jobs[0] == jobs[2] != jobs[1]

    def listed(path, key=one.key):
        return [each.get("id") or each["name"] for each in api.call("GET", path, key).json()["data"]]

    for query in ("", "?status=queued", "?model=a/b", "?name=same", f"?project={one.name}"):
        assert listed(f"/jobs{query}") == jobs[:1]
    assert listed(f"/jobs?project={two.name}") == []
    assert (listed("/files"), listed("/projects")) == (files[:1], [one.name])
    assert api.call("GET", f"/projects/{two.name}", one.key).status_code == 404

    assert (listed("/jobs", ADMIN_KEY)[:2], listed("/files", ADMIN_KEY)[:2]) == (jobs[1::-1], files[::-1])
    assert listed(f"/jobs?project={two.name}", ADMIN_KEY) == jobs[1:2]
    assert {"default", one.name, two.name} <= set(listed("/projects", ADMIN_KEY))
    assert files[0] in api.cli("files", "list", key=one.key).output
    assert api.cli("files", "delete", files[0], key=one.key).exit_code == 0
    assert list(one.client.files()) == []


def test_a_key_from_the_cli_works_on_every_replica_until_it_is_revoked(replicas, redis):
    api, other = replicas
    made = api.cli("keys", "create", "--project", "support", "--name", "[bold]Ada\x1b")
    secret, key_id = made.stdout.strip(), re.search("key-[0-9a-f]{16}", made.stderr)[0]
    assert other.call("GET", "/jobs", secret).status_code == 200
    assert re.search(rf"{key_id} +\[bold\]Ada\\x1b +support +project", other.cli("keys", "list").output)

    stored = b"".join(path.read_bytes() for path in api.storage.rglob("*") if path.is_file())
    assert hashlib.sha256(secret.encode()).hexdigest().encode() in stored
    assert secret not in api.cli("keys", "revoke", secret).output
    assert "keys list" in api.cli("keys", "revoke", new_id("key")).output
    assert api.cli("keys", "revoke", key_id).exit_code == 0
    assert api.call("GET", "/jobs", secret).status_code == 401
    wait_until(lambda: other.call("GET", "/jobs", secret).status_code == 401, 10)
    assert re.search(f"{key_id}.*revoked", other.cli("keys", "list").output)

    assert f"{key_id} was revoked by TUNEYARD_ADMIN_KEY" in api.output
    seen = stored.decode(errors="replace") + api.output + other.output + api.call("GET", "/keys").text
    assert [key for key in (secret, ADMIN_KEY, METRICS_KEY) if key in seen] == []


def test_bad_names_and_limits_are_refused(api):
    for project in ("../x", "Team", "a b", "a.b", "", "a" * 64, "a\n"):
        assert api.call("POST", "/keys", json={"project": project}).status_code == 422
    for body in ({"gpu_quota": -1}, {"gpu_quota": "4"}, {"quota": 4}, {"max_priority": 1.5}):
        assert api.call("PATCH", "/projects/new", json=body).status_code == 422
    assert api.call("GET", "/projects/new").status_code == 404
    assert "lower-case" in api.cli("projects", "set", "Team").output
    assert "--project NAME or --admin" in api.cli("keys", "create").output
    with pytest.raises(ClientError) as refusal:
        api.client("tyk_first\nsecond")
    assert "first" not in str(refusal.value)


def test_a_spec_beyond_its_projects_limits_is_refused(api, team):
    one = team()
    assert api.cli("projects", "set", one.name, "--gpu-quota", "4", "--max-priority", "5").exit_code == 0

    def refused_field(path="/jobs", **body):
        problems = api.call("POST", path, one.key, json=body).json().get("error") or {"problems": [{"field": None}]}
        return problems["problems"][0]["field"]

    too_large = {"gpus_per_node": 3, "nodes": 2}
    assert (refused_field(**SPEC, priority=6), refused_field(**SPEC, resources=too_large)) == ("priority", "resources")
    job = one.client.submit(SPEC | {"priority": 5, "resources": {"gpus_per_node": 4}})
    one.client.pause(job.id)
    assert refused_field(f"/jobs/{job.id}/resume", resources=too_large) == "resources"
    api.cli("projects", "set", one.name, "--gpu-quota", "none")
    assert refused_field(f"/jobs/{job.id}/resume", resources=too_large) is None
    assert refused_field(**SPEC, priority=6) == "priority"


@pytest.mark.parametrize("route", ["/jobs", "/v1/fine_tuning/jobs"])
@pytest.mark.parametrize("stop", ["pause", "cancel"])
def test_a_resumed_job_comes_down_to_its_projects_highest_priority(api, team, store, route, stop):
    one = team()
    high, low = (one.client.submit(SPEC | {"priority": priority}).id for priority in (9, 1))
    api.call("PATCH", f"/projects/{one.name}", json={"max_priority": 2})
    for job_id in (high, low):
        for action in (stop, "resume"):
            api.call("POST", f"{route}/{job_id}/{action}", one.key).raise_for_status()
    assert {each.job_id: each.priority for each in store.tickets() if each.project == one.name} == {high: 2, low: 1}
    assert ["priority is now 2" in store.events(job_id)[-1][1].message for job_id in (high, low)] == [True, False]


def test_a_repeated_submission_finds_its_job_though_the_spec_would_now_be_refused(api, team):
    one, spec = team(), SPEC | {"priority": 9}
    job = one.client.submit(spec, idempotency_key="k")
    api.call("PATCH", f"/projects/{one.name}", json={"max_priority": 2})
    assert one.client.submit(spec, idempotency_key="k").id == job.id
    assert api.call("POST", "/jobs", one.key, {"Idempotency-Key": "new"}, json=spec).status_code == 422


def test_a_repeated_submission_finds_its_job_after_an_upgrade_that_changes_the_defaults(team, store):
    one = team()
    job = one.client.submit(with_first_defaults(SPEC), idempotency_key="k")
    assert one.client.submit(SPEC, idempotency_key="k").id == job.id


def test_replicas_keep_to_a_quota_and_tell_no_project_of_anothers_jobs(replicas, team, store):
    capped, free = team(gpu_quota=2), team()
    # Left alone, the other replica hears of a new quota up to half a second later.
    assert replicas[1].call("GET", f"/projects/{capped.name}").json()["gpu_quota"] == 2

    def ready(client, **changes):
        job_id = client.submit(SPEC | changes).id
        return run(store, job_id, Finished()).id

    def take_up(job_id):
        claim(store, job_id, wait_until(lambda: store.get(job_id).lease, 10).token, seconds=600)

    first, second, third = (ready(capped.client) for _ in range(3))
    urgent = ready(free.client, priority=1, resources={"gpus_per_node": 3})
    free.client.pause(urgent)
    store.workers.announce(worker("w", slots=4))
    try:
        take_up(first)
        take_up(second)
        wait_until(lambda: getattr(capped.client.job(third).waiting, "code", None) == "quota", 10)
        assert capped.client.projects()[0].gpus_in_use == 2
        assert [(each.free_slots, each.jobs) for each in free.client.workers()] == [(2, [])]
        release(store, first, Finished())
        take_up(third)

        free.client.resume(urgent)
        wait_until(lambda: store.get(third).stop_reason, 10)
        assert store.events(third)[-1][1].message.startswith("A job of another project")
    finally:
        store.workers.withdraw("w")


def test_keys_limits_and_gpu_time_outlive_redis_and_deleted_jobs(replicas, team, store, redis):
    api, other = replicas
    one, gone = team(gpu_quota=3), team()
    api.cli("keys", "revoke", gone.key_id)
    used = []
    for _ in range(2):
        job_id = one.client.submit(SPEC | {"resources": {"gpus_per_node": 3}}, idempotency_key=str(len(used))).id
        run(store, job_id, Finished())
        start(store, job_id)
        as_holder(store, job_id, transitions.renew, seconds=60)
        release(store, job_id, Finished())
        used.append(one.client.job(job_id))
        assert used[-1].gpu_seconds == pytest.approx(3 * used[-1].running_seconds) != 0
    one.client.delete(used[0].id)
    (before,) = one.client.projects()
    assert before.gpu_seconds == pytest.approx(sum(job.gpu_seconds for job in used), abs=0.001)

    other.kill()
    redis.lose_data()
    other.start()
    with other.client(one.key) as client:
        assert client.projects() == [before]
        assert [job.id for job in client.jobs()] == [used[1].id]
        assert client.submit(SPEC | {"resources": {"gpus_per_node": 3}}, idempotency_key="1").id == used[1].id
    assert other.call("GET", "/jobs", gone.key).status_code == 401
