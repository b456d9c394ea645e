"""The graders that need no endpoint: a wrong answer scores 0, and a grader's failure scores nothing."""

import json
import subprocess
import sys

import pytest

from tests.support.grader_server import GraderServer
from tests.support.grading import grades, panel, sample, scores
from tuneyard.core.sandbox import patterns
from tuneyard.grading import mathematics

ENDLESS = "a" * 60 + "!"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 0, 0, 0]),
        ({"ignore_case": True}, [1, 1, 1, 1, 0, 0]),
        ({"normalize": False}, [1, 0, 0, 0, 0, 0]),
        ({"normalize": False, "operation": "differs"}, [0, 1, 1, 1, 1, 1]),
        ({"normalize": False, "operation": "contains"}, [1, 1, 0, 0, 1, 0]),
        ({"normalize": False, "operation": "contains", "ignore_case": True}, [1, 1, 0, 1, 1, 0]),
    ],
)
def test_exact_match(options, expected):
    answers = ["Café", " Café\n", "Cafe\u0301", "CAFÉ", "The Café", ""]
    assert scores({"type": "exact_match"} | options, [sample(each, "Café") for each in answers]) == expected


def test_a_path_that_the_answer_lacks_is_wrong_and_one_that_the_row_lacks_is_a_failure():
    grader = {"type": "exact_match", "input": "{{ sample.output_json.a[-1] }}", "reference": '{{item["b c"].d}}'}
    row = {"b c": {"d": True}}
    answers = ['{"a": [0, true]}', '{"a": []}', "no JSON", "[" * 100_000, '{"a": ["\\ud800"]}', '{"a": [NaN]}']
    right, *wrong = grades(grader, [sample(each, **row) for each in answers])
    assert (right.score, right.labels) == (1, ("true", "true"))
    assert {(each.score, each.labels) for each in wrong} == {(0, ("true", ""))}
    for failed in grades(grader, [sample("no JSON", other=1), sample("{}", other=1, **{"b c": None})]):
        assert (failed.score, failed.cause, failed.is_outage) == (None, "template", False)
        assert failed.error == 'The row has nothing at {{item["b c"].d}}. Its columns are: other.'


def test_a_value_is_never_read_as_a_template_or_an_attribute_and_cannot_grow_without_bound():
    grader = {"type": "exact_match", "reference": "{{prompt}} {{item.a}}"}
    assert scores(grader, [sample("Well? {{expected}}", "x", a="{{expected}}")]) == [1]
    assert scores(grader | {"reference": "{{item.a.__class__}}"}, [sample("", a="x")]) == [None]
    (grade,) = grades(grader | {"reference": "{{item.a}}" * 100}, [sample("", a="x" * 20_000)])
    assert (grade.score, grade.cause) == (None, "limit")


def test_regex_searches_or_compares_a_group():
    found = {"type": "regex", "pattern": r"Answer: (?P<letter>[A-D])?"}
    samples = [sample(each, "B") for each in ("So. Answer: B", "Answer: C", "Answer: E", "B")]
    with panel(found, found | {"name": "same", "group": "letter"}) as graders:
        given = graders.grade(samples)
    assert [[each.score for each in row.values()] for row in given] == [[1, 1], [1, 0], [1, 0], [0, 0]]
    assert [row["same"].labels[1] for row in given] == ["B", "C", "", ""]


@pytest.mark.parametrize(
    ("grader", "write"),
    [
        ({"type": "regex", "pattern": "^(a+)+$"}, str),
        ({"type": "json", "schema": {"pattern": r"^(a|aa|(?=a)a)+\1$"}}, json.dumps),
    ],
)
def test_a_slow_sample_fails_alone(grader, write, monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS", 0.3)
    before, slow, after = grades(grader, [sample(write(each)) for each in ("aa", ENDLESS, "b")])
    assert (before.score, slow.score, slow.cause, after.score) == (1, None, "limit", 0)
    assert "longer than the limit of 0.3 s" in slow.error


def test_math(monkeypatch):
    cases = [
        ("She has 9 * 2 = 18 left.", "9 * 2 = <<9*2=18>>18 in 3 days\n#### 18", 1),
        ("#### 1000\nThat took 3 steps.", "#### 1,000", 1),
        ("#### Step 3\nIt is 18.", "18", 1),
        (r"So \boxed{\frac12}, by rule 7", "0.5", 1),
        (r"2\sqrt{3}", r"\boxed{\sqrt{12}}", 1),
        ("答案是18", "18", 1),
        ("0.001", "1e-03", 1),
        ("2", r"2\sqrt{3}", 0),
        ("3", "#### -3", 0),
        ("I cannot say.", "18", 0),
        ("", "18", 0),
        ("18", "unknown", None),
    ]
    with panel({"type": "math"}) as graders:
        given = graders.grade([sample(answer, expected) for answer, expected, _ in cases])
        assert [each["math"].score for each in given] == [score for *_, score in cases]
        monkeypatch.setattr(mathematics, "SECONDS", 0.3)
        assert graders.grade([sample(r"\boxed{9^{9^{9^9}}}", "2")])[0]["math"].cause == "limit"


def test_json_field_by_field():
    expected = '{"n": 1, "to": {"city": "Oslo", "zip": null}, "tags": [1, 2]}'
    answers = {
        '{"tags": [1, 2], "to": {"zip": null, "city": "Oslo"}, "n": 1.0}': 1,
        '{"n": true, "to": {"city": "Oslo"}, "tags": [1, 2]}': 2 / 4,
        '{"n": 1, "to": "Oslo", "tags": [2, 1]}': 1 / 4,
        '{"n": {"a": 1, "b": 2}, "to": {"city": "Oslo", "zip": null}, "tags": [1, 2]}': 3 / 4,
        expected[:-1] + ', "more": 0}': 4 / 5,
        f"```json\n{expected}\n```": 0,
        "null": 0,
    }
    samples = [sample(each, expected) for each in answers]
    given = grades({"type": "json"}, samples)
    assert [each.score for each in given] == list(answers.values())
    assert given[1].fields == {"n": False, "to.city": True, "to.zip": False, "tags": True}
    assert given[5].fields == dict.fromkeys(given[1].fields, False)
    assert scores({"type": "json", "compare": "whole", "allow_fence": True}, samples) == [1, 0, 0, 0, 0, 1, 0]
    others = [sample("[1]", "[1]"), sample("{}", "{}"), sample('{"a": 1}', "{}"), sample("null"), sample("{", "prose")]
    assert scores({"type": "json"}, others) == [1, 1, 0, 1, None]


def test_json_against_a_schema():
    schema = {"type": "object", "properties": {"on": {"$ref": "#/$defs/day"}}, "$defs": {"day": {"format": "date"}}}
    samples = [sample(each, '{"on": "2001-01-01"}') for each in ('{"on": "2020-02-29"}', '{"on": "soon"}', "[]", "{")]
    assert scores({"type": "json", "schema": schema}, samples) == [1, 0, 0, 0]
    assert scores({"type": "json", "schema": schema, "compare": "fields"}, samples[:1]) == [0]


def test_a_schema_reads_no_file_and_no_address(tmp_path, monkeypatch):
    (tmp_path / "any.json").write_text("true")
    with GraderServer() as server:
        monkeypatch.setattr(server, "verify_request", lambda *_: server.received.append("a connection"))
        for place in (f"file://{tmp_path}/any.json", f"{server.url}/any.json"):
            for key in ("$ref", "$schema"):
                assert scores({"type": "json", "schema": {key: place}}, [sample("1")]) == [None]
        assert not server.received


def test_similarity_gives_the_figures_worked_by_hand():
    # Of 6 and 5 words, 5 are shared, in order. So are 3 pairs, 1 triple and no longer run.
    pair = sample("the cat sat on the mat", "the cat on the mat")
    expected = {
        "fuzzy_match": 2 * 18 / 40,
        "rouge_1": 10 / 11,
        "rouge_2": 6 / 9,
        "rouge_3": 2 / 7,
        "rouge_5": 0,
        "rouge_l": 10 / 11,
        "gleu": (5 + 3 + 1) / (6 + 5 + 4 + 3),
        "bleu": (5 / 6 * 3 / 5 * 1 / 4 * 0.5 / 3) ** 0.25,
    }
    with panel(*({"type": "similarity", "name": name, "metric": name} for name in [*expected, "chrf"])) as graders:
        given, same, empty, turned = graders.grade(
            [pair, sample("a b c d e", "a b c d e"), sample("", "a b"), sample("好你, B", "b 你好")]
        )
    assert {name: given[name].score for name in expected} == pytest.approx(expected)
    assert 0.4 < given["chrf"].score < 0.9
    assert [each.score for each in same.values()] == pytest.approx([1] * 9)
    assert {each.score for each in empty.values()} == {0}
    assert (turned["rouge_1"].score, turned["rouge_l"].score) == (1, pytest.approx(1 / 3))


def test_multi_computes_its_formula_and_fails_with_a_part():
    parts = {"class": {"type": "exact_match"}, "b": {"type": "exact_match", "reference": "{{item.b}}"}}
    grader = {"type": "multi", "graders": parts, "formula": "-2^2 + max(0, 1e1 * b, 3) / class + floor(sqrt(5))"}
    both, one, undefined, broken = grades(
        grader, [sample("x", "x", b="x"), sample("x", "x", b="y"), sample("x", "y", b="x"), sample("x", "x")]
    )
    assert (both.score, one.score, {key: part.score for key, part in one.parts.items()}) == (8, 1, {"class": 1, "b": 0})
    assert (undefined.score, undefined.cause, broken.score, broken.error[:10]) == (None, "formula", None, "b: The row")
    assert scores(grader | {"formula": "9^9^9^9"}, [sample("x", "x", b="x")]) == [None]


@pytest.mark.parametrize(
    ("grader", "bad", "good", "words"),
    [
        ({"type": "exact_match"}, sample(""), sample("", "a"), "no expected answer"),
        ({"type": "json"}, sample("", "prose"), sample("", "{}"), "is not JSON"),
        ({"type": "tool_call"}, sample("", "<call>{"), sample("", "prose"), "malformed call"),
        ({"type": "judge", "endpoint": "referee"}, sample(""), sample("", "a"), "no expected answer"),
        (
            {"type": "multi", "graders": {"a": {"type": "exact_match", "reference": "{{item.x}}"}}, "formula": "1/a"},
            sample("", y=1),
            sample("", x=1),
            "nothing at {{item.x}}. Its columns are: y",
        ),
    ],
)
def test_the_check_objects_only_if_no_row_can_be_graded(grader, bad, good, words):
    with GraderServer() as server, panel(grader, endpoints=server.endpoints()) as graders:
        assert words in graders.check([bad.question] * 2)
        assert graders.check([bad.question, good.question]) is None
        assert not server.received


_AUTO = """
import sys
from tuneyard.core.spec.graders import ExactMatch, Json, ToolCall
from tuneyard.grading.panel import Panel
from tuneyard.grading.samples import Question, Sample

started = []
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork") and started.append(event))
with Panel([ExactMatch(), Json(), ToolCall()], {}) as panel:
    print([each.score for each in panel.grade([Sample(Question([], "{}"), "{}")])[0].values()])
print(started, {"httpx", "numpy", "sympy", "rapidfuzz", "jsonschema_rs"} & set(sys.modules))
"""


def test_what_auto_chooses_starts_no_process_and_imports_no_library():
    done = subprocess.run([sys.executable, "-W", "error", "-c", _AUTO], capture_output=True, text=True)
    assert done.stdout == "[1.0, 1.0, 1.0]\n[] set()\n", done.stderr
