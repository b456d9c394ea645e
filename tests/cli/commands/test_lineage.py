"""Labels, aliases and lineage, through the commands and a real API. The tests play the worker."""

import json
import secrets
from pathlib import Path

import pytest

from tests.support.api import SPEC, finished_job
from tests.support.jobs import run
from tests.support.sweeps import body
from tuneyard.cli.remote import deleting
from tuneyard.client import ConflictError, InvalidRequestError
from tuneyard.core.runs import Finished

pytestmark = pytest.mark.usefixtures("service")

MODEL = {"model/chat_template.jinja": b"{{ messages }}", "checkpoints/step-000003/manifest.json": b"{}"}


@pytest.fixture
def client(api):
    with api.client() as client:
        yield client


@pytest.fixture
def live(api, client):
    """A new alias, and the job that it points at."""
    alias = client.set_alias(f"bot-{secrets.token_hex(3)}:live", finished_job(api, MODEL)[0])
    return alias.name, alias.job


def test_a_jobs_name_tags_and_notes_can_be_changed(api, client, tuneyard):
    job, tag = client.submit(SPEC | {"name": "first"}, idempotency_key=(key := secrets.token_hex(4))), f"t-{key}"
    shown = tuneyard("edit", job.id, "--name", "best\x1b", "--tag", tag, "--tag", "b", "--notes", "One\nTwo").stdout
    assert all(text in shown for text in ("best\\x1b", f"{tag}, b", "One\n", "Two"))
    edited = json.loads(tuneyard("edit", job.id, "--untag", "b", "--tag", tag, "--json").stdout)
    assert (edited["name"], edited["tags"], edited["notes"]) == ("best\x1b", [tag], "One\nTwo")
    assert [each["id"] for each in json.loads(tuneyard("list", "--tag", tag, "--json").stdout)] == [job.id]
    assert client.submit(SPEC | {"name": "first"}, idempotency_key=key).id == job.id
    assert client.edit(job.id, name="", tags=list("abcdefghijklmnopqrst")).name is None
    with pytest.raises(ConflictError, match="20 tags"):
        client.edit(job.id, add_tags=["u"], notes="Lost")
    for changes in ({"tags": ["a b"]}, {"tags": "ab"}, {"notes": "x" * 10_001}, {"name": "\ud800"}, {"priority": 1}):
        headers = {"Content-Type": "application/json"}
        assert api.call("PATCH", f"/jobs/{job.id}", headers=headers, content=json.dumps(changes)).status_code == 422
    assert client.job(job.id).notes == "One\nTwo"


def test_an_alias_works_wherever_a_job_does_and_is_resolved_at_submission(api, client, tuneyard, live):
    alias, first = live
    file = api.call("POST", "/files", files={"file": ("a.jsonl", b"{}")}).json()["id"]
    everywhere = {
        "model": {"name": f"{alias}@3"},
        "data": {"train": file, "chat_template": alias},
        "loss": {"type": "distill", "teacher": alias},
    }
    Path("spec.json").write_text(json.dumps(everywhere))
    request = {"model": alias, "training_file": file}
    sweep = body(vary={"model": [alias, "a/b"]})
    made = [
        tuneyard("submit", "spec.json").stdout.strip(),
        client.submit({"kind": "evaluate", "model": alias, "data": {"eval": file}}, idempotency_key=alias).id,
        api.call("POST", "/v1/fine_tuning/jobs", json=request).json()["id"],
        client.submit_sweep(**sweep, idempotency_key=alias).jobs[0].id,
    ]
    assert json.loads(tuneyard("status", alias, "--json").stdout)["id"] == first

    tuneyard("aliases", "set", alias, second := finished_job(api, MODEL)[0])
    old = f"job:{first}"
    assert [api.store.get(each).spec.model_names for each in made] == [[f"{old}@3", old, old], [old], [old], [old]]
    assert client.submit({"kind": "evaluate", "model": alias, "data": {"eval": file}}, idempotency_key=alias).id in made
    assert client.submit_sweep(**sweep, idempotency_key=alias).jobs[0].id == made[3]
    assert client.submit(SPEC | {"model": alias}).spec["model"] == f"job:{second}"

    lineage = client.lineage(made[0])
    assert [(each.id, each.key, each.step, each.alias) for each in lineage.parents] == [
        (first, "model", 3, alias),
        (first, "loss.teacher", None, alias),
        (first, "data.chat_template", None, alias),
    ]
    assert [each.filename for each in lineage.files] == ["a.jsonl"]
    assert [each.id for each in client.lineage(first).children] == made[::-1]
    assert [each.id for each in client.file_lineage(file).children] == made[2::-1]
    assert made[1] in tuneyard("lineage", first).stdout


def test_a_job_is_kept_while_an_alias_names_it_and_the_history_stays(api, client, tuneyard, live):
    alias, first = live
    assert alias in tuneyard("delete", alias, "--yes", status=1).stderr
    client.set_alias(alias, second := finished_job(api, MODEL)[0])
    tuneyard("delete", first)
    assert second in tuneyard("aliases", "list").stdout
    tuneyard("aliases", "delete", alias)
    assert alias not in tuneyard("aliases", "list").stdout
    assert [each["job"] for each in json.loads(tuneyard("aliases", "history", alias, "--json").stdout)] == [
        None,
        second,
        first,
    ]
    page = api.call("GET", f"/aliases/{alias}/history", params={"limit": 2}).json()
    rest = api.call("GET", f"/aliases/{alias}/history", params={"cursor": page["next_cursor"]}).json()
    assert ([each["revision"] for each in page["data"] + rest["data"]], rest["has_more"]) == ([3, 2, 1], False)
    with pytest.raises(InvalidRequestError, match=f"model: there is no alias {alias}"):
        client.submit(SPEC | {"model": alias})
    for name in ("tickets", "job:live", "A:b", "a:b:c", "..:a", "a:b@3", "a:b\n", "a" * 64 + ":b"):
        assert "such as tickets:production" in tuneyard("aliases", "set", name, second, status=1).stderr
    Path("spec.json").write_text(json.dumps(SPEC | {"model": alias}))
    assert "needs the service" in tuneyard("train", "spec.json", "--output", "out", status=1).stderr


def test_a_rerun_is_made_once_and_only_of_inputs_that_were_recorded(api, client, tmp_path):
    commit, path = "1" * 40, tmp_path / "rows.csv"
    first = finished_job(api, {"resolved_spec.json": json.dumps({"model": {"commit": commit}}).encode()})[0]
    again = client.rerun(first, idempotency_key=first)
    assert (again.rerun_of, again.spec["model"]["revision"]) == (first, commit)
    assert client.rerun(first, idempotency_key=first).id == again.id
    with pytest.raises(ConflictError, match="another request"):
        client.rerun(again.id, idempotency_key=first)
    path.write_text("a,b")
    untraced = run(api.store, client.submit(SPEC | {"data": {"train": str(path)}}).id, Finished()).id
    with pytest.raises(ConflictError, match=r"no record of what a/b held; .* what .*rows\.csv held"):
        client.rerun(untraced)


def test_only_a_person_is_asked_before_deleting_what_others_came_from(api, client, tuneyard, monkeypatch):
    def family():
        parent, file = finished_job(api, MODEL)[0], api.call("POST", "/files", files={"file": ("a", next(rows))})
        child = client.submit({"model": f"job:{parent}", "data": {"train": file.json()["id"]}})
        return parent, file.json()["id"], client.cancel(child.id).id

    rows = iter(secrets.token_hex, None)
    parent, file, child = family()
    tuneyard("delete", parent)
    tuneyard("files", "delete", file)
    lineage = client.lineage(child)
    assert (lineage.parents[0].status, lineage.files[0].filename) == (None, None)

    monkeypatch.setattr(deleting, "is_interactive", lambda: True)
    parent, file, child = family()
    sweep = client.submit_sweep(**body(1))
    member = run(api.store, run(api.store, sweep.jobs[0].id, Finished()).id, Finished()).id
    client.cancel(client.submit(SPEC | {"model": f"job:{member}"}).id)
    for command in (["delete", parent], ["files", "delete", file], ["sweeps", "delete", sweep.id]):
        assert "1 job came from" in tuneyard(*command, input="n\n", status=1).stderr
    assert client.lineage(child).parents[0].status == "succeeded"
    assert child in tuneyard("files", "delete", file, input="y\n").stderr
    assert not tuneyard("sweeps", "delete", sweep.id, "--yes").stderr
    assert not tuneyard("delete", parent, child).stderr
