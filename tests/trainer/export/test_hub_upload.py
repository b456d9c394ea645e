"""Uploads, by the hub's real client to a mock."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.support.hub import use_hub
from tests.support.writable_hub import Repo, WritableHub
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import ToHub
from tuneyard.trainer.export.hub_upload import upload

TOKEN = "hf_of_the_team"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with WritableHub({TOKEN: "team"}) as hub:
        use_hub(monkeypatch, hub.url, tmp_path / "cache")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("time.sleep", lambda _: None)
        yield hub


@pytest.fixture
def folder(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    (folder / "README.md").write_text("A card")
    return folder


def send(folder, repo="team/bot", token=TOKEN, **options):
    warnings = []
    reporter = SimpleNamespace(warn=lambda _, message: warnings.append(message))
    return upload(folder, ToHub(repo=repo, **options), token, reporter), warnings


def test_a_new_repository_is_private_and_gets_the_model_alone_once(hub, folder):
    model = {path.name: path.read_bytes() for path in folder.iterdir()}
    for name in (".env", "customers.csv", "train.json", "script.py", "licenses.csv"):
        (folder / name).write_text("Not for the hub")
    (first, _), (again, _) = send(folder), send(folder)
    repo = hub.repos["team/bot"]
    assert (repo.private, repo.commits) == (True, 1)
    assert repo.files == Repo(True).files | model
    assert (first.changed, again.changed, first.commit, again.commit) == (True, False, repo.head, repo.head)


def test_a_public_repository_gets_nothing_unless_that_is_asked_for(hub, folder):
    repo = hub.repos["team/bot"] = Repo(private=False)
    with pytest.raises(RunError, match="is public") as refusal:
        send(folder)
    assert (refusal.value.code, repo.commits, hub.blobs) == (ErrorCode.UPLOAD_REFUSED, 0, {})
    assert (send(folder, private=False)[0].private, repo.commits) == (False, 1)
    send(folder, "team/new", private=False)
    assert not hub.repos["team/new"].private


def test_a_private_repository_stays_so_and_loses_only_an_earlier_models_files(hub, folder):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json", "vocab.json"]
    kept = ["notes.md", "bot.gguf", "model-v1/model.safetensors", "old/config.json"]
    repo = hub.repos["team/bot"] = Repo(True, dict.fromkeys([*stale, *kept], b"earlier"))
    report, (warning,) = send(folder, private=False)
    assert (report.private, "stays so" in warning) == (True, True)
    assert repo.files.keys() == {*kept, *(path.name for path in folder.iterdir())}


@pytest.mark.parametrize(("repo", "token"), [("team/bot", "hf_that_was_revoked"), ("others/bot", TOKEN)])
def test_a_refusal_fails_the_job_without_the_token(hub, folder, repo, token):
    with pytest.raises(RunError, match="TUNEYARD_HUB_TOKENS") as refusal:
        send(folder, repo, token)
    assert (refusal.value.code, token in str(refusal.value), hub.repos) == (ErrorCode.UPLOAD_REFUSED, False, {})


@pytest.mark.parametrize(("where", "status"), [("/commit/", 503), ("/blobs/", 503), ("/create", 429)])
def test_after_a_lost_answer_the_job_waits_and_then_commits_once(hub, folder, where, status):
    hub.fault = lambda path: where in path and status
    with pytest.raises(RunError) as outage:
        send(folder)
    assert (outage.value.code, outage.value.is_rate_limit) == (ErrorCode.HUB_UNREACHABLE, False)
    hub.fault = None
    assert (send(folder)[0].commit, hub.repos["team/bot"].commits) == (hub.repos["team/bot"].head, 1)
