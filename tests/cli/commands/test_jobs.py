"""The commands for a service's jobs, against a real API. The tests play the worker."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support.api import SPEC, finished_job, running_job
from tests.support.jobs import add, as_holder, failed, release, run, spec, start
from tests.support.servers import wait_until
from tuneyard.cli.commands.jobs import STATUSES
from tuneyard.core.jobs import transitions
from tuneyard.core.jobs.records import Status
from tuneyard.core.runs import Advanced, Finished, Progress, Stopped

pytestmark = pytest.mark.usefixtures("service")

IN_A_TERMINAL = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm", "COLUMNS": "120"}


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    return path


def uploads(api):
    return {file["id"]: file for file in api.call("GET", "/files").json()["data"]}


def newest(api):
    return api.call("GET", "/jobs").json()["data"][0]["id"]


def advance(api, job_id, **progress):
    as_holder(
        api.store, job_id, transitions.publish, advanced=Advanced(phase="training", progress=Progress(**progress))
    )


def test_submit_uploads_each_file_once_and_completes_names(tuneyard, api):
    parent, _ = finished_job(api, {"model/config.json": b"{}"})
    write("my specs/a.csv", "beside the spec")
    write("my specs/b.csv", "also beside the spec")
    write("b.csv", "here")
    compression = {"type": "quantize", "calibration": {"data": "a.csv"}}
    document = {"model": f"job:{parent[4:12]}", "data": {"train": ["a.csv"]}, "compression": compression}
    before = uploads(api)
    result = tuneyard("submit", write("my specs/s.yaml", document), "--set", "data.eval=b.csv", "--set", "name=2024")
    job, files = api.store.get(result.stdout.strip()), uploads(api)
    (train,) = job.spec.data_sources["data.train"]
    assert (job.name, job.spec.models["model"].name) == ("2024", f"job:{parent}")
    assert (files[train]["bytes"], files[job.spec.data.eval]["bytes"]) == (len("beside the spec"), len("here"))
    assert (job.spec.compression.calibration.data, len(files) - len(before)) == (train, 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("training.epoch=2", "the nearest known key is training.epochs"),
        ("data.eval=none.csv", "data.eval: there is no none.csv"),
        ("model=/outside/the/roots", "TUNEYARD_ALLOWED_ROOTS"),
        ("model=job:job-0000000000000000", "job-0000000000000000"),
    ],
)
def test_a_refused_spec_uploads_nothing(tuneyard, api, change, cause):
    before, path = uploads(api), write("s.yaml", {"model": "a/b", "data": {"train": write("a.csv", "rows")}})
    result = tuneyard("submit", path, "--set", change, status=1)
    assert (cause in result.stderr, result.stdout, uploads(api)) == (True, "", before), result.stderr


@pytest.mark.parametrize(("ending", "status"), [("succeeded", 0), ("failed", 3), ("cancelled", 4)])
def test_following_exits_as_the_job_ends(tuneyard, api, during_waits, ending, status):
    def end():
        if ending == "cancelled":
            api.store.apply(newest(api), transitions.cancel)
        outcome = {"succeeded": Finished(), "failed": failed("non_finite_loss"), "cancelled": Stopped()}[ending]
        release(api.store, newest(api), outcome)

    during_waits += [lambda: run(api.store, newest(api), Finished()), lambda: start(api.store, newest(api)), end]
    result = tuneyard("submit", write("s.yaml", SPEC), "--follow", "--json", status=status)
    job = json.loads(result.stdout)
    assert (job["status"], job) == (ending, api.call("GET", f"/jobs/{job['id']}").json())
    assert result.stderr.splitlines()[0] == job["id"]
    for command in ("status", "logs"):
        tuneyard(command, job["id"], "--follow", status=status)
    assert ("[non_finite_loss]" in tuneyard("status", job["id"]).stdout) == (ending == "failed")


@pytest.mark.slow
def test_submit_follows_through_a_restart_of_the_api(tuneyard, api, during_waits, caplog):
    ids = []

    def start_and_lose_the_api():
        ids.append(newest(api))
        start(api.store, run(api.store, ids[0], Finished()).id, seconds=600)
        api.kill()

    during_waits += [start_and_lose_the_api, lambda: advance(api, ids[0], step=7, total_steps=9, loss=1.5), api.start]
    during_waits.append(lambda: release(api.store, ids[0], Finished()))
    result = tuneyard("submit", write("s.yaml", SPEC), "--follow")
    assert result.stdout == f"{ids[0]}\n"
    assert "training  step 7/9  loss 1.5000" in result.stderr
    assert "The service is away" in caplog.text


def test_ctrl_c_leaves_a_followed_job_running(tuneyard, api, during_waits):
    def interrupt():
        raise KeyboardInterrupt

    job_id, _ = running_job(api)
    during_waits.append(interrupt)
    assert f"tuneyard status {job_id} --follow" in tuneyard("status", job_id, "--follow", status=130).stderr
    assert (api.store.get(job_id).status, api.store.get(job_id).stop_reason) == ("running", None)


def test_bars_are_drawn_in_a_terminal_only(tuneyard, api, during_waits):
    job_id, folder = running_job(api)
    (folder / "weights").write_bytes(bytes(2000))
    advance(api, job_id, step=3, total_steps=4, loss=0.25)
    during_waits.append(lambda: release(api.store, job_id, Finished()))
    commands = {
        ("status", job_id, "--follow"): "step 3/4  loss 0.2500",
        ("download", job_id): "2.0/2.0 kB",
        ("files", "upload", write("[red].csv", "x" * 3000)): "Uploading [red].csv",
    }
    for words, text in commands.items():
        drawn = tuneyard(*words, env=IN_A_TERMINAL)
        assert ("━" in drawn.stderr, text in drawn.stderr, "━" in drawn.stdout) == (True, True, False), drawn.stderr
        assert not re.search("[━\x1b]", tuneyard(*words).output)


def test_pause_and_cancel_wait_until_the_job_has_stopped(tuneyard, api, during_waits):
    job_id, _ = running_job(api)
    during_waits.append(lambda: release(api.store, job_id, Stopped()))
    assert json.loads(tuneyard("pause", job_id, "--json").stdout)["status"] == "paused"
    assert "only keys under resources" in tuneyard("resume", job_id, "--set", "training.epochs=2", status=2).stderr
    tuneyard("resume", job_id, "--set", "resources={gpus_per_node: 2}")
    assert api.store.get(job_id).spec.resources.gpus_per_node == 2
    start(api.store, job_id)
    tuneyard("delete", job_id, status=1)
    during_waits.append(lambda: release(api.store, job_id, Stopped()))
    assert "cancelled" in tuneyard("cancel", job_id).stdout
    assert tuneyard("delete", job_id, job_id[4:12]).stdout == f"Deleted {job_id}.\n"


def test_a_prefix_stands_for_exactly_one_id(tuneyard, api):
    ids = [api.store.submit(f"job-abcde{digit}0000000000", spec(), None).id for digit in "01"]
    for name in ("abcde1", "job-abcde1", "ABCDE1", "job:abcde1"):
        assert json.loads(tuneyard("status", name, "--json").stdout)["id"] == ids[1]
    assert ", ".join(ids[::-1]) in tuneyard("cancel", "abcde", status=1).stderr
    assert "no job begins" in tuneyard("cancel", "abcde2", status=1).stderr
    for name in ("", "abc", "job-", "abc*"):
        assert "at least its first 4 digits" in tuneyard("cancel", name, status=1).stderr
    assert not any(api.store.get(each).cancel_requested for each in ids)

    request = {"_TUNEYARD_COMPLETE": "bash_complete", "COMP_WORDS": "tuneyard logs abcde", "COMP_CWORD": "2"}
    completed = tuneyard(env=request, prog_name="tuneyard").stdout.split()
    assert completed == [f"plain,{each.removeprefix('job-')}" for each in ids[::-1]]


def test_a_table_has_an_aligned_line_per_job_with_names_as_text(tuneyard, api):
    ids = [add(api.store, model="a/table", name=name) for name in ("日本語", "[bold]a\x1b[2J\nb", "x" * 100)]
    api.store.apply(ids[0], transitions.cancel)
    heading, long, odd, wide = tuneyard("list", "--model", "a/table").stdout.splitlines()
    assert [line.split()[0] for line in (wide, odd, long)] == ids
    assert r"[bold]a\x1b[2J\nb" in odd
    assert heading.index("Status") == long.index("queued") == odd.index("queued") == wide.index("cancelled") + 3
    queued = tuneyard("list", "--model", "a/table", "--status", "queued", "--limit", 1, "--json")
    assert ([job["id"] for job in json.loads(queued.stdout)], "--limit 0" in queued.stderr) == ([ids[2]], True)
    assert tuple(Status) == STATUSES


@pytest.mark.parametrize(
    ("figures", "listed", "told"),
    [
        (
            {"eval_loss": 3, "eval_objective": 0.6, "eval_preference_accuracy": 0.75},
            "0.7000 0.6000 0.750 preference accuracy",
            "loss 0.7000  eval loss 0.6000  preference accuracy 0.7500",
        ),
        ({"reward": 0.5, "eval_reward": 0}, "0.7000 0.000 reward", "reward 0.5000  eval reward 0.0000"),
        ({"reward": 0.5}, "0.7000 0.500 training reward", "reward 0.5000"),
    ],
)
def test_a_running_job_shows_the_figures_that_its_loss_is_judged_by(tuneyard, api, figures, listed, told):
    job_id, _ = running_job(api)
    advanced = Advanced(phase="training", progress=Progress(step=1, total_steps=2, loss=0.7, **figures))
    as_holder(api.store, job_id, transitions.publish, advanced=advanced)
    assert listed in " ".join(tuneyard("list", "--limit", 1).stdout.split())
    assert told in tuneyard("status", job_id).stdout
    release(api.store, job_id, Finished())


def test_status_says_why_a_job_waits(tuneyard, api):
    job_id = add(api.store)
    reason = wait_until(lambda: api.call("GET", f"/jobs/{job_id}").json()["waiting"])["message"]
    assert reason in tuneyard("status", job_id).stdout


def test_download_and_logs_give_the_bytes_as_they_are(tuneyard, api):
    artifacts = {"model/a b#.json": b"{}", "checkpoints/step-000001/c": b"c", "train.log": b"one\n\xff\x1b two\n"}
    job_id, _ = finished_job(api, artifacts)
    assert tuneyard("logs", job_id, "--tail", 1).stdout_bytes == b"\xff\x1b two\n"
    assert json.loads(tuneyard("download", job_id, "--json").stdout) == [
        f"{job_id}/model/a b#.json",
        f"{job_id}/train.log",
    ]
    tuneyard("download", job_id, ".", "--output", "all")
    assert {name: Path("all", name).read_bytes() for name in artifacts} == artifacts
    assert "It has: checkpoints, model, train.log" in tuneyard("download", job_id, "mod", status=1).stderr
