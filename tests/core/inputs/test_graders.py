"""What is refused at submission, and what becomes of the operator's endpoints."""

import json

import pytest
from pydantic import ValidationError

from tests.support.grading import graded_by
from tests.support.jobs import spec
from tests.support.stored import opened
from tuneyard.core.inputs.locations import Locator
from tuneyard.core.redaction import Redactor
from tuneyard.core.sandbox import patterns
from tuneyard.core.settings import Settings
from tuneyard.core.spec.parsing import SpecError, parse_spec

KEY = "sk-0123456789"
ENDPOINTS = {
    "referee": {"url": "https://judge.example/v1", "key": KEY, "model": "m"},
    "private": {"url": "https://judge.example/v1", "model": "m", "projects": ["legal"]},
    "checker": {"url": "https://checker.example"},
}
JUDGE, MULTI = {"type": "judge", "endpoint": "referee"}, {"type": "multi", "graders": {"a": {"type": "math"}}}


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEYARD_GRADER_ENDPOINTS", json.dumps(ENDPOINTS))
    locator = Locator(Settings(), opened(tmp_path), None)
    return lambda *graders, project="default": locator.locate(spec(**graded_by(*graders)), project)


@pytest.mark.parametrize(
    ("grader", "key", "words"),
    [
        ({"type": "python"}, "type", '"multi"'),
        ({"type": "exact_match", "input": "{{ 7 * 7 }}"}, "input", "no path"),
        ({"type": "exact_match", "input": "{{sample.text}}"}, "input", "output_text"),
        ({"type": "exact_match", "reference": "{{item.a}"}, "reference", "not closed"),
        ({"type": "exact_match", "reference": "{{prompt}}" * 101}, "reference", "100 placeholders"),
        ({"type": "regex", "pattern": "("}, "pattern", "no regular expression"),
        ({"type": "regex", "pattern": "(" * 5000 + ")" * 5000}, "pattern", "no regular expression"),
        ({"type": "regex", "pattern": "(a)", "group": 2}, "group", "which has 1"),
        ({"type": "regex", "pattern": "a", "reference": "b"}, "group", "is required"),
        ({"type": "json", "schema": {"type": "word"}}, "schema", "JSON Schema"),
        ({"type": "json", "schema": {"$ref": "other.json"}}, "schema", "nothing outside itself"),
        ({"type": "json", "json_schema": {}}, "json_schema", "evaluation.graders.schema"),
        ({"type": "similarity", "metric": "meteor"}, "metric", "meteor is not supported"),
        (JUDGE | {"url": "https://judge.example"}, "url", "unknown key"),
        (JUDGE | {"endpoint": "https://judge.example"}, "endpoint", "a name"),
        (JUDGE | {"endpoint": "private"}, "endpoint", "no judge endpoint called private; choose from referee, or"),
        (JUDGE | {"type": "http"}, "endpoint", "choose from checker, or"),
        (JUDGE | {"prompt": "Is it good?"}, "prompt", "never shows"),
        (JUDGE | {"prompt": [{"role": "tool", "content": ""}]}, "prompt.0.role", "'user'"),
        (JUDGE | {"range": [1, 1]}, "range", "higher"),
        (JUDGE | {"labels": {"good": 2, "bad": 0}}, "labels", "outside range"),
        (MULTI | {"formula": "a + b"}, "formula", "uses b"),
        *(
            (MULTI | {"formula": each}, "formula", "a formula")
            for each in ("a.real", "open(a)", "a if a else 1", "a//1")
        ),
        (MULTI | {"formula": "-" * 999 + "a"}, "formula", "deep"),
        (MULTI | {"formula": "a", "graders": {"a": MULTI}}, "graders.a.type", "should be"),
        (MULTI | {"formula": "a", "graders": {"a": JUDGE | {"endpoint": "x"}}}, "graders.a.endpoint", "called x"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flawed_grader_is_refused_at_its_key(submit, grader, key, words):
    with pytest.raises(SpecError) as caught:
        submit(grader)
    (problem,) = caught.value.problems
    assert (problem.field, words in problem.message) == (f"evaluation.graders.0.{key}", True), problem


def test_a_pattern_that_is_slow_to_compile_is_refused(submit, monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS", 0.2)
    with pytest.raises(SpecError, match="longer than the limit"):
        submit({"type": "regex", "pattern": "(?i)" + "[ -\uffff]" * 1900})


def test_sound_graders_are_accepted_and_survive_a_dump(submit):
    graders = [
        JUDGE | {"endpoint": "private", "prompt": [{"role": "user", "content": "{{sample.output_text}}"}]},
        {"type": "json", "schema": {"type": "object"}},
        MULTI | {"formula": "a", "graders": {"a": {"type": "regex", "pattern": "(?P<n>a)", "group": "n"}}},
    ]
    assert submit(*graders, project="legal") == {}
    given = spec(**graded_by(*graders))
    assert parse_spec(json.loads(given.model_dump_json(warnings="error"))) == given
    assert given.model_dump(exclude_unset=True)["evaluation"]["graders"] == graders


def test_the_setting_shows_no_key(monkeypatch):
    monkeypatch.setenv("TUNEYARD_GRADER_ENDPOINTS", text := json.dumps(ENDPOINTS))
    assert (KEY in repr(Settings()), Settings().grader_endpoints["referee"].key) == (False, KEY)
    assert Redactor({"TUNEYARD_GRADER_ENDPOINTS": text}).clean(f"Bearer {KEY}") == "Bearer [hidden]"
    flawed = {
        text[:-1]: "should be like",
        text.replace("https", "ftp"): "referee.url",
        text.replace("sk-", "sk- "): ".key",
    }
    for value, words in flawed.items():
        monkeypatch.setenv("TUNEYARD_GRADER_ENDPOINTS", value)
        with pytest.raises(ValidationError, match=words) as caught:
            Settings()
        assert "0123456789" not in str(caught.value)
