import shutil
import signal
import socket
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from tests.support.cluster import planting
from tests.support.plain_loop import assert_equals_plain_loop, assert_same_weights, load_plain
from tests.support.rows import chat_rows, token_rows, write_jsonl
from tests.support.servers import FORKED, TUNEYARD, Command, free_port, wait_until
from tests.support.tensorboard_files import charted
from tests.support.training import Run, tiny_spec, train
from tuneyard.cli import main
from tuneyard.core import runs


@pytest.fixture
def tuneyard(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def write_spec(folder, spec):
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    return folder / "spec.yaml"


@pytest.mark.slow
def test_train_stops_on_ctrl_c_and_the_same_command_resumes(tuneyard, models, tmp_path):
    folder = tmp_path / "my specs é"
    folder.mkdir()
    rows, out = token_rows(16), tmp_path / "my run"
    write_jsonl(folder / "train.jsonl", rows)
    (folder / "base").symlink_to(models("gpt2"))
    spec = tiny_spec(
        "base",
        "train.jsonl",
        name="run",
        training={"epochs": 10, "learning_rate": 1e-4},
        resources={"gpus_per_node": 2},
    )
    command = Command(["train", write_spec(folder, spec), "--output", "my run"], tmp_path, FORKED)
    command.environment |= planting(tmp_path)
    (brake := tmp_path / "run.brake").touch()
    with command:
        wait_until(lambda: "step 2/40" in command.output)
        assert "another `tuneyard train`" in tuneyard("train", folder / "spec.yaml", "--output", out).output
        assert command.stop(signal.SIGINT) == 130
    stopped_at = runs.checkpoint_steps(out)[-1]
    assert len(Run(out, None).rows()) == stopped_at < 40
    brake.unlink()
    with command:
        assert command.wait() == 0
    assert f"Resuming after step {stopped_at}" in command.output
    assert "2 x cpu" in command.output
    assert_equals_plain_loop(Run(out, None), models("gpt2"), rows, spec)
    assert [step for step, _ in charted(out, "train/loss")] == list(range(1, 41))

    assert tuneyard("export", runs.checkpoint_folder(out, 40), "--output", "again").exit_code == 0
    assert_same_weights(load_plain(tmp_path / "again/model"), load_plain(out / "model"), tolerance=0)


@pytest.mark.slow
def test_a_run_is_repeated_from_its_folder_until_an_input_changes(tuneyard, models, tmp_path):
    def finished(*words):
        with Command(words, tmp_path, FORKED) as command:
            return command.wait(), command.output

    (folder := tmp_path / "specs").mkdir()
    data = write_jsonl(folder / "train.jsonl", token_rows(4))
    spec = write_spec(folder, tiny_spec(models("llama"), "train.jsonl"))
    assert finished("train", spec, "--output", "first", "--set", "training.seed=7")[0] == 0
    spec.unlink()
    assert finished("rerun", "first", "--output", "second")[0] == 0
    first, second = (Run(tmp_path / name, None).json("model/provenance.json") for name in ("first", "second"))
    assert first == second
    write_jsonl(data, token_rows(5))
    status, output = finished("rerun", "first", "--output", "third")
    assert (status, "data.train: train.jsonl has changed" in output) == (3, True)
    data.unlink()
    assert f"Gone: {data}" in tuneyard("rerun", "first", "--output", "third").output
    assert "needs --output" in tuneyard("rerun", "first").output


def test_check_shows_the_plan_without_reading_weights(tuneyard, models, tmp_path):
    base = shutil.copytree(models("llama"), tmp_path / "base")
    (base / "model.safetensors").write_text("not weights")
    write_jsonl(tmp_path / "chats.jsonl", chat_rows(12))
    result = tuneyard("check", write_spec(tmp_path, tiny_spec("base", "chats.jsonl", training={"epochs": 2})))
    assert result.exit_code == 0
    assert "Planned steps: 6 (3 per epoch" in result.output
    assert "Aye." in result.output


def test_text_that_the_terminal_cannot_encode_is_escaped(tuneyard, models, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Café?", "response": "日本"}])
    spec = write_spec(tmp_path, tiny_spec(models("llama"), "rows.jsonl"))
    result = CliRunner(charset="latin-1").invoke(main, ["check", str(spec)], catch_exceptions=False)
    assert "Café?" in result.stdout
    assert r"\u65e5\u672c" in result.stdout


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"trainig": {}}, "the nearest known key is training"),
        ({"data": {"train": "none.jsonl"}}, "data.train: there is no none.jsonl"),
        ({"model": "./none"}, "model: there is no ./none"),
        ({"model": "job:job-1"}, "needs the service"),
        ({}, "would be overwritten"),
    ],
)
def test_train_refuses_before_it_touches_anything(tuneyard, tmp_path, changes, cause):
    (tmp_path / "out/model").mkdir(parents=True)
    write_jsonl(tmp_path / "a.jsonl", [])
    result = tuneyard("train", write_spec(tmp_path, tiny_spec("a/b", "a.jsonl") | changes), "--output", "out")
    assert (result.exit_code, cause in result.output) == (1, True), result.output
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model"]


def test_commands_name_what_they_lack(tuneyard, monkeypatch):
    assert "TUNEYARD_REDIS_URL" in tuneyard("serve").output
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in tuneyard("up", "--port", taken.getsockname()[1], "--home", "home").output
    monkeypatch.setenv("TUNEYARD_URL", f"http://127.0.0.1:{free_port()}")
    assert "tuneyard up" in tuneyard("list").output
    monkeypatch.setenv("TUNEYARD_CPU_SLOTS", "many")
    assert "TUNEYARD_CPU_SLOTS" in tuneyard("worker").output


@pytest.mark.slow
def test_check_export_and_chat_print_none_of_the_libraries_warnings(tuneyard, models, tmp_path):
    spec = tiny_spec(models("llama"), write_jsonl(tmp_path / "chats.jsonl", chat_rows(4)))
    checkpoint = runs.checkpoint_folder(tmp_path / "out", train(spec, tmp_path / "out").summary.steps)
    for words, note in (
        (["check", write_spec(tmp_path, spec), "--gpu", "H100"], ""),
        (["export", checkpoint, "--output", "again"], ""),
        (["chat", "again", "Ahoy", "--max-new-tokens", "2"], "[Cut off after 2 tokens.]\n"),
    ):
        done = subprocess.run([*TUNEYARD, *words], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, note)
