"""Schemathesis against the service's own OpenAPI document. `make fuzz` is the long run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.api import ADMIN_KEY, SPEC, Api, finished_job
from tests.support.jobs import worker

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
SEED = os.environ.get("FUZZ_SEED", "0")
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
ARTIFACTS = {"train.log": b"one\ntwo\n", "metrics.jsonl": b'{"kind": "train", "step": 1, "loss": 2, "time": 1}\n'}


@pytest.mark.slow
@pytest.mark.timeout(600 + 10 * EXAMPLES)
def test_no_request_gets_a_500_or_an_answer_that_is_not_documented(tmp_path, redis_url):
    with Api(tmp_path, redis_url, admin_key=ADMIN_KEY, rate_limit=0) as api, api.client() as client:
        finished, _ = finished_job(api, ARTIFACTS)
        failed, file = client.cancel(client.submit(SPEC).id).id, client.upload(__file__).id
        sweep = client.submit_sweep(SPEC | {"data": {"train": file, "eval": file}}, {"training.seed": [1, 2]}).id
        api.store.workers.announce(worker("w"))
        link = api.call("POST", f"/jobs/{finished}/links?path=train.log").json()["url"]
        # With made-up ids, nearly every request would end at a 404.
        (tmp_path / "schemathesis.toml").write_text(f"""
            [[operations]]
            include-path-regex = "/links$|^/downloads/"
            parameters = {{ job_id = "{finished}", path = "train.log", token = "{link.rpartition("/")[2]}" }}

            [[operations]]
            include-method = "GET"
            parameters = {{ job_id = "{finished}", file_id = "{file}", sweep_id = "{sweep}", path = "train.log" }}

            [[operations]]
            include-method = "POST"
            parameters = {{ job_id = "{failed}", sweep_id = "{sweep}" }}

            [[operations]]
            include-path = "/workers/{{name}}/drain"
            parameters = {{ name = "w" }}
        """)
        options = {
            "checks": CHECKS,
            "phases": "examples,coverage,fuzzing" if EXAMPLES else "examples,fuzzing",
            "max-examples": EXAMPLES or 20,
            "seed": SEED,
            "header": f"Authorization: Bearer {ADMIN_KEY}",
            "suppress-health-check": "all",
            "generation-database": "none",
        }
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json", "--no-color"]
        done = subprocess.run(
            [*command, *(f"--{name}={value}" for name, value in options.items())],
            cwd=tmp_path,
            env=os.environ | {"no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        assert f"Tested: {len(api.operations())}\n" in done.stdout
    assert "Traceback" not in api.output
