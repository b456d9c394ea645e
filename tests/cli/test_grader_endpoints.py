"""`tuneyard train` takes its graders' endpoints from the environment."""

import json

import pytest

from tests.support.grading import graded_by
from tuneyard.cli.local.local_request import local_request
from tuneyard.cli.specs.spec_files import load_spec
from tuneyard.core.spec.parsing import SpecError


def test_a_local_run_gets_only_the_endpoints_that_it_names(tmp_path, monkeypatch):
    (path := tmp_path / "spec.json").write_text(
        json.dumps({"model": "a/b"} | graded_by({"type": "http", "endpoint": "a"}))
    )
    with pytest.raises(SpecError, match=r"evaluation\.graders\.0\.endpoint: there is no http endpoint called a"):
        local_request(load_spec(path, []), tmp_path)
    endpoints = {name: {"url": "https://checker.example", "projects": ["legal"]} for name in "ab"}
    monkeypatch.setenv("TUNEYARD_GRADER_ENDPOINTS", json.dumps(endpoints))
    assert list(local_request(load_spec(path, []), tmp_path).endpoints) == ["a"]
