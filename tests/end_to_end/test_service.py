"""HTTP, Redis, Celery, DeepSpeed and back, with nothing mocked."""

import json
import math
import os
import signal
import subprocess

import httpx
import psutil
import pytest
import yaml
from click.testing import CliRunner
from transformers import AutoTokenizer

from tests.support.cluster import are_gone, planting, ranks_below
from tests.support.openai_sdk import ignoring_deprecation, sdk_for
from tests.support.plain_loop import assert_same_weights, load_plain
from tests.support.rows import chat_rows, read_jsonl, write_jsonl
from tests.support.servers import TUNEYARD, Up, wait_until
from tests.support.training import tiny_spec
from tests.support.twins import ROWS, assert_trained_as_the_plain_loop, long_spec
from tuneyard.cli import main
from tuneyard.client import Client

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def up(models, tmp_path_factory):
    with Up(tmp_path_factory.mktemp("up"), allowed_roots=models("llama").parent) as service:
        yield service


@pytest.fixture
def client(up):
    with Client(up.url) as client:
        yield client


def upload(client, tmp_path, rows=ROWS):
    return client.upload(write_jsonl(tmp_path / "train.jsonl", rows)).id


@ignoring_deprecation
def test_a_job_runs_from_upload_to_a_model_that_loads_and_the_next_job_starts_from_it(up, client, models, tmp_path):
    spec = tiny_spec(models("llama"), upload(client, tmp_path), resources={"gpus_per_node": 2, "zero_stage": 3})
    job_id = client.submit(spec).id
    chained = client.submit(tiny_spec(f"job:{job_id}", spec["data"]["train"], training={"max_steps": 0})).id

    stream = httpx.get(f"{up.url}/jobs/{job_id}/events", timeout=300).text.splitlines()
    assert [line.removeprefix("event: ") for line in stream if line.startswith("event") and "progress" not in line] == [
        *("submitted", "placed", "preparing", "prepared", "placed", "started", "checkpointed", "succeeded")
    ]
    job = assert_trained_as_the_plain_loop(client, job_id, models("llama"), spec, tmp_path)
    assert (job.phase, job.attempt, job.progress.step, job.progress.total_steps) == ("done", 1, 4, 4)
    assert (job.summary.examples, job.checkpoint_step, job.error) == (16, 4, None)
    assert "2 x cpu, ZeRO stage 3" in client.logs(job_id).decode()
    assert AutoTokenizer.from_pretrained(tmp_path / "download/model").chat_template
    assert json.loads((tmp_path / "download/data_report.json").read_text())["rows"] == 16

    with sdk_for(up.url) as sdk:
        jobs, last = sdk.fine_tuning.jobs, client.metrics(job_id)[-1]
        assert jobs.retrieve(job_id).trained_tokens == job.summary.tokens
        assert [event.data["step"] for event in jobs.list_events(job_id, limit=3) if event.type == "metrics"] == [
            4,
            3,
            2,
            1,
        ]
        assert [(each.step_number, each.metrics.train_loss) for each in jobs.checkpoints.list(job_id)] == [
            (4, last["loss"])
        ]

    assert client.wait(chained).status == "succeeded"
    client.download(chained, tmp_path / "chained", paths=["model"])
    assert_same_weights(load_plain(tmp_path / "chained/model"), load_plain(tmp_path / "download/model"), tolerance=0)


def trained_by_sdk(up, client, tmp_path, model, rows, method):
    """The job, its `metrics` events from the first, its last checkpoint, and what `list` and `status` print."""
    with sdk_for(up.url) as sdk:
        jobs = sdk.fine_tuning.jobs
        file = sdk.files.create(file=write_jsonl(tmp_path / "rows.jsonl", rows), purpose="fine-tune").id
        job = client.wait(jobs.create(model=str(model), training_file=file, validation_file=file, method=method).id)
        assert jobs.retrieve(job.id).status == "succeeded", job.error
        events = [each for each in jobs.list_events(job.id, limit=100) if each.type == "metrics"][::-1]
        checkpoint = jobs.checkpoints.list(job.id).data[0]
    shown = [
        CliRunner().invoke(main, words, env={"TUNEYARD_URL": up.url}).stdout
        for words in (["list", "--limit", "1"], ["status", job.id])
    ]
    return job, events, checkpoint.metrics, *shown


@ignoring_deprecation
def test_openais_sdk_trains_on_pairs(up, client, models, tmp_path):
    rows = [
        {
            "input": {"messages": chat["messages"][:1], "tools": [], "parallel_tool_calls": True},
            "preferred_output": [{"role": "assistant", "content": f"Aye, so it is, and {number} too."}],
            "non_preferred_output": [{"role": "assistant", "content": "Nope"}],
        }
        for number, chat in enumerate(chat_rows(8))
    ]
    wanted = {"beta": 0.5, "n_epochs": 2, "batch_size": 4, "learning_rate_multiplier": 3000}
    method = {"type": "dpo", "dpo": {"hyperparameters": wanted}}
    job, events, last, listed, status = trained_by_sdk(up, client, tmp_path, models("llama"), rows, method)

    before, first = (each.data for each in events[:2])
    assert [before["full_valid_loss"], first["train_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert (before["full_valid_error_rate"], first["train_error_rate"]) == (0.5, 0.5)
    loss = job.summary.exported_eval.eval_objective
    assert (last.step, last.full_valid_loss, last.full_valid_error_rate, loss < 0.5) == (4, loss, 0, True)
    assert f" {loss:.4f} " in listed
    assert "1.000 preference accuracy" in listed
    assert status.count(f"eval loss {loss:.4f}  preference accuracy 1.0000") == 2


@ignoring_deprecation
def test_openais_sdk_trains_on_a_graders_rewards(up, client, models, tmp_path):
    # Keys that supervised data would take for parts of the chat are only the grader's here.
    item = {"answer": "e", "system": "unseen", "weight": 0, "explanation": "why", "score": 3}
    rows = [{"messages": [{"role": "developer", "content": "Hi"}, chat["messages"][0]]} | item for chat in chat_rows(4)]
    texts = {"input": "{{ sample.output_text }}", "reference": "{{ item.answer }}"}
    grader = {"type": "string_check", "name": "has it", "operation": "ilike"} | texts
    wanted = {"n_epochs": 2, "batch_size": 2, "compute_multiplier": 2, "eval_interval": 3, "eval_samples": 3}
    method = {"type": "reinforcement", "reinforcement": {"grader": grader, "hyperparameters": wanted}}
    model = models("llama", eos_token_id=list(range(0, 259, 24)))
    job, events, last, listed, status = trained_by_sdk(up, client, tmp_path, model, rows, method)

    metrics, score = client.metrics(job.id), job.summary.scores["has_it"]
    rewards = [row["reward"] for row in metrics if row["kind"] == "train"]
    assert [each.data["train_reward_mean"] for each in events if "training reward" in each.message] == rewards
    assert [each.data["step"] for each in events if "full validation reward" in each.message] == [0, 3, 4]
    assert any(row.get("grad_norm") for row in metrics)
    assert (last.full_valid_loss, last.full_valid_reward_mean, score.count) == (None, score.model, 3)
    assert f"{score.model:.3f} has_it" in listed
    assert f"reward {rewards[-1]:.4f}  eval reward {score.model:.4f}" in status

    card, rollouts = sorted(client.download(job.id, tmp_path / "got", paths=["model/README.md", "rollouts.jsonl"]))
    answers = read_jsonl(rollouts)[0]["answers"]
    assert [each["reward"] for each in answers] == ["e" in each["answer"].lower() for each in answers]
    assert len(answers) == 16
    assert f"training reward went from {rewards[0]:.4f} to {rewards[-1]:.4f}" in card.read_text()
    assert ('"exact_match"' in card.read_text(), "item.answer" in card.read_text()) == (True, False)


def test_a_running_job_streams_its_outputs_and_cancel_ends_its_ranks(up, client, models, tmp_path):
    data = upload(client, tmp_path)
    job_id = client.submit(tiny_spec(models("llama"), data, training={"max_steps": 10**6})).id
    wait_until(lambda: client.job(job_id).checkpoint_step)
    assert client.job(job_id).status == "running"
    assert "step 1/1000000" in client.logs(job_id).decode()
    assert client.metrics(job_id)[3]["step"] == 4
    wait_until(lambda: any(each.path.endswith("manifest.json") for each in client.artifacts(job_id)))
    (worker,) = httpx.get(f"{up.url}/workers").json()["data"]
    assert (worker["jobs"], worker["slots"], worker["free_slots"]) == ([job_id], 2, 1)
    (rank,) = ranks_below(up.process.pid)
    assert "TUNEYARD_REDIS_URL" not in rank.environ()

    client.cancel(job_id)
    job = client.wait(job_id)
    assert (job.status, are_gone([rank])) == ("cancelled", True)
    assert job.checkpoint_step == job.progress.step == len(client.metrics(job_id))

    exported = client.submit(tiny_spec(f"job:{job_id}@{job.checkpoint_step}", data, training={"max_steps": 0}))
    assert client.wait(exported.id).status == "succeeded"


def test_a_job_that_cannot_succeed_fails_once_with_advice(client, models, tmp_path):
    data = upload(client, tmp_path)
    too_long = upload(client, tmp_path, [{"prompt": "long " * 50, "response": "short"}])
    expected = {
        ("model_not_found", 0): tiny_spec("nobody/nothing", data),
        ("no_targets", 0): tiny_spec(models("llama"), too_long) | {"data": {"train": too_long, "max_length": 64}},
        ("non_finite_loss", 1): tiny_spec(models("llama"), data, training={"learning_rate": 1e12, "epochs": 5}),
    }
    for (code, attempt), job_id in {outcome: client.submit(spec).id for outcome, spec in expected.items()}.items():
        job = client.wait(job_id)
        assert (job.status, job.error.code, job.attempt) == ("failed", code, attempt)
        assert "Traceback" in client.logs(job_id).decode()
        assert "\n  File" not in job.error.message


def test_the_cli_submits_follows_and_downloads(up, models, tmp_path):
    def tuneyard(*arguments):
        environment = os.environ | {"TUNEYARD_URL": up.url}
        return subprocess.run([*TUNEYARD, *arguments], env=environment, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "specs").mkdir()
    write_jsonl(tmp_path / "specs/chats.jsonl", chat_rows(6))
    (tmp_path / "specs/job.yaml").write_text(
        yaml.safe_dump(tiny_spec(models("llama"), "chats.jsonl", name="[red]\x1b"))
    )
    submitted = tuneyard("submit", "specs/job.yaml", "--follow")
    assert submitted.returncode == 0, submitted.stderr
    job_id = submitted.stdout.strip()
    assert "succeeded  step 2/2" in tuneyard("status", job_id).stdout
    assert r"[red]\x1b" in tuneyard("list", "--status", "succeeded").stdout
    assert "passed its reload check" in tuneyard("logs", job_id, "--follow").stdout
    assert tuneyard("download", job_id, "model").returncode == 0
    assert load_plain(tmp_path / job_id / "model").config.model_type == "llama"
    assert "already succeeded" in tuneyard("cancel", job_id).stderr
    assert tuneyard("delete", job_id).returncode == 0
    gone = tuneyard("status", job_id)
    assert (gone.returncode, gone.stderr) == (1, f"Error: There is no job '{job_id}'.\n")


def test_a_job_outlives_its_rank_its_worker_and_ctrl_c(models, tmp_path):
    def progress_in(attempt):
        def has_new_checkpoint():
            job = client.job(job_id)
            assert not job.status.has_ended, job
            return job.attempt == attempt and job.phase == "training" and job.checkpoint_step

        wait_until(has_new_checkpoint)
        return ranks_below(service.process.pid)

    service = Up(tmp_path, allowed_roots=models("llama").parent, lease_seconds=6, pass_env="PLANTED_*")
    service.environment |= planting(tmp_path)
    (brake := tmp_path / "job.brake").touch()
    with Client(service.url) as client:
        with service:
            spec = long_spec(client, models("llama"), tmp_path, "job", resources={"gpus_per_node": 2}, max_attempts=5)
            job_id = client.submit(spec).id

            ranks = progress_in(1)
            ranks[1].kill()
            wait_until(lambda: are_gone(ranks))

            ranks = progress_in(2)
            os.kill(httpx.get(f"{service.url}/workers").json()["data"][0]["pid"], signal.SIGKILL)
            wait_until(lambda: are_gone(ranks))

            progress_in(3)
            everything = psutil.Process(service.process.pid).children(recursive=True)
            assert service.stop(signal.SIGINT) == 0
            assert are_gone(everything)

        service.log.unlink()
        brake.unlink()
        with service:
            assert assert_trained_as_the_plain_loop(client, job_id, models("llama"), spec, tmp_path).attempt == 4
            events = httpx.get(f"{service.url}/jobs/{job_id}/events").text
    assert events.index("killed by SIGKILL") < events.index("worker_lost") < events.index("shutting down")
