"""OpenAI's SDK against the API. The tests play the workers through the store."""

import json
import time

import httpx2
import pytest

from tests.support.api import ADMIN_KEY, METRICS_KEY, SPEC, finished_job
from tests.support.jobs import as_holder, release, run, start
from tests.support.openai_sdk import MOST_UPLOAD_BYTES, RATE, ignoring_deprecation, refused, sdk_for, upload
from tuneyard.core.errors import ErrorCode, Failure
from tuneyard.core.jobs import transitions
from tuneyard.core.runs import Advanced, Failed, Finished, Progress, Stopped
from tuneyard.service.http.bodies import MAX_BODY_BYTES

pytestmark = [pytest.mark.slow, ignoring_deprecation]


def ids(items):
    return [item.id for item in items]


def test_files_are_those_of_the_native_routes(api, team):
    content = b"x" * MOST_UPLOAD_BYTES
    file = upload(team.sdk, content, "größe.jsonl")
    assert (file.filename, file.bytes, file.purpose) == ("größe.jsonl", len(content), "fine-tune")
    assert team.files.wait_for_processing(file.id) == team.files.retrieve(file.id) == file
    assert team.files.content(file.id).content == api.call("GET", f"/files/{file.id}/content").content == content

    job = team.jobs.create(model="a/b", training_file=file.id)
    with refused(409, saying=job.id):
        team.files.delete(file.id)
    team.jobs.cancel(job.id)
    assert team.files.delete(file.id).to_dict() == {"id": file.id, "object": "file", "deleted": True}
    with refused(404, saying=file.id):
        team.files.retrieve(file.id)


def test_files_are_paged_in_either_order(team):
    made = [team.job["training_file"], *(upload(team.sdk).id for _ in range(3))]
    assert ids(team.files.list(limit=1, order="asc", purpose="fine-tune")) == made
    pages = list(team.files.list(limit=2).iter_pages())
    assert [(ids(page.data), page.has_more) for page in pages] == [(made[:1:-1], True), (made[1::-1], False)]
    assert ids(team.files.list(purpose="batch")) == []
    team.files.delete(made[0])
    with refused(400, "after", "deleted"):
        team.files.list(after=made[0])
    with refused(400, "limit"):
        team.files.list(limit=0)


def test_an_upload_that_is_refused_stores_nothing(api, team):
    stored = set((api.storage / "files").iterdir())
    with refused(400, "purpose", "'batch' is not supported"):
        upload(team.sdk, purpose="batch")
    with refused(400, "expires_after"):
        upload(team.sdk, expires_after={"anchor": "created_at", "seconds": 3600})
    with refused(413, saying="TUNEYARD_MAX_UPLOAD_BYTES"):
        upload(team.sdk, b"x" * (MOST_UPLOAD_BYTES + 1))
    purpose_last = [("file", ("a.jsonl", b"x" * MAX_BODY_BYTES)), ("purpose", (None, "vision"))]
    assert api.call("POST", "/v1/files", team.key, files=purpose_last).json()["error"]["param"] == "purpose"
    assert set((api.storage / "files").iterdir()) == stored


@pytest.mark.parametrize("in_method", [True, False])
def test_parameters_become_the_spec_and_come_back_as_given(api, team, in_method):
    wanted = {"n_epochs": 3, "batch_size": 4, "learning_rate_multiplier": 1.8}
    method = {"type": "supervised", "supervised": {"hyperparameters": wanted}}
    more = {"validation_file": upload(team.sdk).id, "seed": 0, "metadata": {"run": "7"}}
    given = {"method": method} if in_method else {"hyperparameters": wanted}
    job = team.jobs.create(**team.job, **more, **given, suffix="bot", integrations=[])

    expected = team.job | more | {"method": method, "hyperparameters": wanted, "organization_id": team.name}
    assert {name: job.to_dict()[name] for name in expected} == expected
    assert team.jobs.retrieve(job.id) == job
    spec = api.store.get(job.id).spec
    assert (spec.name, spec.data.eval, spec.metadata) == ("bot", more["validation_file"], {"run": "7"})
    assert spec.training.model_dump(exclude_defaults=True) == {
        "epochs": 3,
        "batch_size": 4,
        "learning_rate": 3.6e-5,
        "seed": 0,
    }


def test_auto_and_null_are_the_specs_defaults(api, team):
    auto = dict.fromkeys(("n_epochs", "batch_size", "learning_rate_multiplier"), "auto")
    nulls = dict.fromkeys(("seed", "suffix", "metadata", "validation_file", "integrations"))
    job = team.jobs.create(**team.job, **nulls, hyperparameters=auto, method={"type": "supervised"})
    assert api.store.get(job.id).spec.model_dump(exclude_defaults=True) == {
        "model": "a/b",
        "data": {"train": team.job["training_file"]},
    }
    assert job.hyperparameters.to_dict() == auto
    api.store.apply(job.id, lambda job, _: setattr(job, "progress", Progress(batch_size=2, epochs=4)))
    assert team.jobs.retrieve(job.id).hyperparameters.to_dict() == auto | {"n_epochs": 4, "batch_size": 2}


def test_what_is_wrong_or_not_supported_is_refused_by_name(team):
    def supervised(**hyperparameters):
        return {"method": {"type": "supervised", "supervised": {"hyperparameters": hyperparameters}}}

    for changes, param, saying in [
        ({"method": {"type": "kto"}}, "method.type", "'dpo' or 'reinforcement'"),
        ({"method": {"type": "reinforcement"}}, "method.reinforcement", "with a grader"),
        ({"method": {"type": "supervised", "dpo": {"hyperparameters": {}}}}, "method.dpo", "does not apply"),
        ({"integrations": [{"type": "wandb", "wandb": {"project": "p"}}]}, "integrations", "not supported"),
        ({"extra_body": {"lora": True}}, "lora", "not supported"),
        ({"model": "gpt-4.1-mini-2025-04-14"}, "model", "OpenAI's own"),
        ({"model": "/etc"}, "model", "TUNEYARD_ALLOWED_ROOTS"),
        ({"training_file": "file-0123456789abcdef"}, "training_file", "no uploaded file"),
        ({"validation_file": ""}, "validation_file", "blank"),
        ({"seed": -1}, "seed", "greater than"),
        ({"suffix": "s" * 257}, "suffix", "256"),
        ({"metadata": {"a": 1}}, "metadata.a", "string"),
        ({"hyperparameters": {"batch_size": 0}}, "hyperparameters.batch_size", "above 0"),
        ({"hyperparameters": {"n_epochs": 10**7}}, "hyperparameters.n_epochs", "1000000"),
        (supervised(n_epochs=10**7), "method.supervised.hyperparameters.n_epochs", "1000000"),
        (supervised(beta=0.1), "method.supervised.hyperparameters.beta", "not supported"),
        (supervised(n_epochs=2) | {"hyperparameters": {"n_epochs": 3}}, "hyperparameters", "one place"),
    ]:
        with refused(400, param, saying):
            team.jobs.create(**team.job | changes)
    with refused(413):
        team.jobs.create(**team.job, metadata={"a": "x" * MAX_BODY_BYTES})
    with refused(404, saying="POST /v1/chat/completions is not supported"):
        team.sdk.chat.completions.create(model="a/b", messages=[])
    assert ids(team.jobs.list()) == []
    assert team.jobs.create(**team.job | {"model": "gpt2"}).model == "gpt2"


def test_a_jobs_life_with_a_pause(api, team):
    def state():
        newest = team.jobs.list_events(job_id, limit=1).data[0]
        return team.jobs.retrieve(job_id).status, newest.data["type"]

    job_id = team.jobs.create(**team.job).id
    assert state() == ("validating_files", "submitted")
    assert team.jobs.pause(job_id).status == "queued"
    assert state() == ("queued", "paused")
    assert team.jobs.resume(job_id).status == "validating_files"
    run(api.store, job_id, Finished())
    assert state() == ("queued", "prepared")
    start(api.store, job_id)
    training = Advanced(phase="training", progress=Progress(seconds_left=3600))
    as_holder(api.store, job_id, transitions.publish, advanced=training)
    assert team.jobs.pause(job_id).estimated_finish == pytest.approx(time.time() + 3600, abs=60)
    assert state() == ("running", "pause_requested")
    with refused(409, saying="Wait until it has stopped"):
        team.jobs.resume(job_id)
    release(api.store, job_id, Stopped())
    assert team.jobs.retrieve(job_id).estimated_finish is None
    assert state() == ("queued", "paused")
    team.jobs.resume(job_id)
    assert state() == ("queued", "resumed")
    assert team.jobs.retrieve(job_id).fine_tuned_model is None
    run(api.store, job_id, Finished())
    job = team.jobs.retrieve(job_id)
    assert (job.status, job.finished_at >= job.created_at) == ("succeeded", True)
    with refused(409, saying="already succeeded"):
        team.jobs.cancel(job_id)
    child = team.jobs.create(**team.job | {"model": job.fine_tuned_model})
    assert api.store.get(child.id).parents == [(job_id, None)]
    assert team.jobs.cancel(child.id).status == "cancelled"


def test_a_failure_names_the_parameter_at_fault(api, team):
    validation = upload(team.sdk).id
    for code, message, param in [
        ("data_invalid", f"{team.job['training_file']} (a.jsonl), line 2", "training_file"),
        ("data_invalid", f"{validation} (a.jsonl), line 2", "validation_file"),
        ("no_targets", "No row of data.eval has a token", "validation_file"),
        ("model_not_found", "No such model", "model"),
        ("non_finite_loss", "It diverged", None),
    ]:
        job_id = team.jobs.create(**team.job, validation_file=validation).id
        run(api.store, job_id, Failed(failure=Failure(code=ErrorCode(code), message=message)))
        assert team.jobs.retrieve(job_id).error.to_dict() == {"code": code, "message": message, "param": param}
        assert team.jobs.list_events(job_id).data[0].level == "error"


def test_jobs_are_paged_and_filtered_and_native_ones_are_among_them(api, team):
    native = SPEC | {"training": {"epochs": 0.5, "learning_rate": 1e308}, "metadata": {"size": [1]}}
    made = [api.call("POST", "/jobs", team.key, json=native).json()["id"]]
    made += [team.jobs.create(**team.job, metadata=each).id for each in ({"a": "1"}, {}, {"a": "1", "b": ""}, {})]
    assert ids(team.jobs.list(limit=2)) == made[::-1]
    assert ids(team.jobs.list(limit=1, metadata={"a": "1"})) == [made[3], made[1]]
    assert ids(team.jobs.list(metadata={"a": "1", "b": ""})) == [made[3]]
    assert ids(team.jobs.list(extra_query={"metadata": "null"})) == [made[4], made[2]]
    (job,) = team.jobs.list(metadata={"size": "[1]"})
    assert (job.id, job.training_file, job.hyperparameters.n_epochs) == (made[0], "a/b", None)


def test_events_and_checkpoints_page_to_their_ends_while_the_job_writes(api):
    jobs = sdk_for(api.url, ADMIN_KEY).fine_tuning.jobs
    job_id, folder = finished_job(api, {"data_report.json": b"{}"})
    stored = [event for _, event in api.store.events(job_id)]
    # The last step shares its microsecond with an event.
    times = [stored[-1].time.timestamp() - (5 - step) * 1e-6 for step in range(1, 6)]
    rows = [{"kind": "train", "step": step, "loss": 9 - step, "time": time} for step, time in enumerate(times, 1)]
    rows.append({"kind": "eval", "step": 5, "eval_loss": 0.5, "eval_accuracy": 0.25, "time": times[-1] + 1})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"kind": "tr')

    events = jobs.list_events(job_id, limit=100).data
    assert [event.data.get("type") or event.data["step"] for event in events] == [
        *(5, 5, "succeeded", 4, 3, 2, 1),
        *(event.type for event in stored[-2::-1]),
    ]
    assert [event.data["train_loss"] for event in events if event.type == "metrics"] == [None, 4, 5, 6, 7, 8]
    first_page = jobs.list_events(job_id, limit=1)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(f'ain", "step": 6, "loss": 1, "time": {times[-1] + 2}}}\n')
    assert list(first_page) == events

    for step in (2, 4, 5):
        (folder / f"checkpoints/step-{step:06d}").mkdir(parents=True)
    first_page = jobs.checkpoints.list(job_id, limit=1)
    (folder / "checkpoints/step-000005").rmdir()
    assert [
        (each.fine_tuned_model_checkpoint, each.metrics.train_loss, each.metrics.full_valid_loss) for each in first_page
    ] == [(f"job:{job_id}@5", 4, 0.5), (f"job:{job_id}@4", 5, None), (f"job:{job_id}@2", 7, None)]
    for listing in (jobs.list_events, jobs.checkpoints.list):
        with refused(400, "after"):
            listing(job_id, after="other")


def test_a_retry_after_a_lost_answer_does_the_work_once(api, team):
    def lose_first_answer(response):
        if response.request.headers["x-stainless-retry-count"] == "0":
            raise httpx2.ReadError("lost")

    unlucky = sdk_for(api.url, team.key, event_hooks={"response": [lose_first_answer]}).fine_tuning.jobs
    cancelled = team.jobs.cancel(team.jobs.create(**team.job).id)
    job = unlucky.create(**team.job)
    assert ids(team.jobs.list()) == [job.id, cancelled.id]
    assert [unlucky.pause(job.id).status, unlucky.resume(job.id).status] == ["queued", "validating_files"]

    # A retry whose first try never arrived, a deliberate repeat, and a repeat under one key.
    retry, keyed = {"x-stainless-retry-count": "1"}, {"Idempotency-Key": "k"}
    later = [team.jobs.create(**team.job, seed=1, extra_headers=each).id for each in (retry, {}, keyed, keyed)]
    assert later[2] == later[3]
    assert ids(team.jobs.list()) == [*later[2::-1], job.id, cancelled.id]
    with refused(409, saying="another spec"):
        team.jobs.create(**team.job, extra_headers=keyed)


def test_a_project_reaches_only_its_own_and_keeps_to_its_limits(api, team, new_team):
    job_id, file_id = team.jobs.create(**team.job).id, team.job["training_file"]
    other = new_team(max_priority=-5)
    assert (ids(other.jobs.list()), ids(other.files.list())) == ([], [other.job["training_file"]])
    for param, call in [
        ("after", lambda: other.jobs.list(after=job_id)),
        ("after", lambda: other.files.list(after=file_id)),
        ("training_file", lambda: other.jobs.create(**team.job)),
        ("model", lambda: other.jobs.create(**other.job | {"model": f"job:{job_id}"})),
    ]:
        with refused(400, param):
            call()
    assert api.call("POST", "/v1/fine_tuning/jobs", other.key, {"x-stainless-retry-count": "1"}, json=team.job).is_error

    job = other.jobs.create(**other.job)
    assert api.store.get(other.jobs.pause(job.id).id).spec.priority == -5
    api.call("PATCH", f"/projects/{other.name}", json={"gpu_quota": 0})
    for call in (lambda: other.jobs.create(**other.job), lambda: other.jobs.resume(job.id)):
        with refused(400, "resources", "quota"):
            call()


def test_the_gates_refusals_are_in_openais_form(api, team):
    with refused(401, saying="unknown or revoked"):
        sdk_for(api.url, "wrong").files.list()
    with refused(403, saying="metrics key"):
        sdk_for(api.url, METRICS_KEY).files.list()
    impatient = team.sdk.with_options(max_retries=0)
    with refused(429, saying=f"{RATE} requests"):
        any(impatient.files.list(purpose="none").data for _ in range(5000))
    assert ids(team.files.list()) == [team.job["training_file"]]
