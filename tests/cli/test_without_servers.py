"""A host that only trains has none of the service's libraries."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.support.rows import chat_rows, write_jsonl
from tests.support.training import tiny_spec

_ABSENT = ["celery", "kombu", "redis", "boto3", "botocore", "fastapi", "starlette", "uvicorn", "prometheus_client"]
# All in one process, which imports the libraries once.
_COMMANDS = """
import json, sys
from click.testing import CliRunner
from tuneyard.cli import main

results = [CliRunner().invoke(main, words, catch_exceptions=False) for words in json.loads(sys.argv[1])]
print(json.dumps([[result.exit_code, result.output] for result in results]))
"""


@pytest.mark.slow
def test_the_local_commands_need_no_queue_bucket_or_web_server(models, tmp_path):
    # Python imports it at start-up, in the ranks too.
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({_ABSENT}))")
    spec = tiny_spec(models("llama"), write_jsonl(tmp_path / "chats.jsonl", chat_rows(4)))
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    local = [
        ["train", "spec.yaml", "--output", "run"],
        ["check", "spec.yaml"],
        ["export", "run/checkpoints/step-000001", "--output", "again"],
        ["chat", "again", "Ahoy", "--max-new-tokens", "2"],
    ]
    lacking = {"celery": ["worker"], "boto3": ["check", "spec.yaml", "--set", "data.train=s3://bucket/chats.jsonl"]}
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])),
        "TUNEYARD_CACHE": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-c", _COMMANDS, json.dumps([*local, *lacking.values()])]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert [status for status, _ in results] == [0, 0, 0, 0, 1, 1], results
    assert (tmp_path / "run/model/model.safetensors").exists()
    for module, (_, output) in zip(lacking, results[len(local) :], strict=True):
        assert f"needs {module}, which comes with the `worker` extra" in output
