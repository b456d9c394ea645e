"""The `judge` and `http` graders, against a real server."""

import datetime
import logging
import socket
import threading

import pytest

from tests.support.grader_server import KEY, GraderServer, completion
from tests.support.grading import grades, panel, sample, scores
from tuneyard.grading import calling

JUDGE = {"type": "judge", "endpoint": "referee"}
HTTP = {"type": "http", "endpoint": "checker"}


@pytest.fixture
def server(monkeypatch, caplog):
    monkeypatch.setattr(calling, "RETRY_SECONDS", (0, 0))
    caplog.set_level(logging.DEBUG)
    with GraderServer() as server:
        yield server
    assert not [each for each in caplog.get_records("call") if "127.0.0.1" in each.getMessage()]


def echoing(server):
    """The judge replies with the answer."""
    server.judge = lambda messages: messages[0]["content"]
    return JUDGE | {"prompt": [{"role": "system", "content": "{{sample.output_text}}"}]}


def test_a_judge_is_sent_its_prompt_and_parameters(server):
    grader = JUDGE | {"prompt": "{{prompt}}|{{sample.output_json.a}}", "range": [-1, 5], "seed": 3, "max_tokens": None}
    asked, malformed = grades(grader, [sample('{"a": "é"}'), sample("{")], server.endpoints())
    assert (asked.score, asked.usage["total_tokens"], malformed.score) == (1, 10, -1)
    (request,) = server.received
    (message,) = request.body.pop("messages")
    assert request.body == {"model": "judge-model", "temperature": 0, "seed": 3}
    assert message["content"].startswith("Well?|é\n\n")
    assert "from -1 (worst) to 5 (best)" in message["content"]


def test_a_verdict_is_a_clear_score_or_a_failure(server):
    verdicts = {
        "4": 4,
        "I give it 3.5/5.": 3.5,
        "2 of 3 steps hold, so a score: 2 is low. **Final score:** 4 out of 5\nThe result = 1": 4,
        '```json\n{"why": "step 2", "score": 3}\n```': 3,
        "<think>Score: 1</think>2": 2,
        "Score: 100": 5,
        "Score: -2": 1,
        "Score: 3,5": None,
        "Step 2 is wrong. Score: none": None,
        "Between 2 and 3": None,
        "Fine": None,
        "NaN": None,
        "": None,
    }
    given = grades(echoing(server) | {"range": [1, 5]}, list(map(sample, verdicts)), server.endpoints())
    assert [each.score for each in given] == list(verdicts.values())
    assert not any(each.is_outage for each in given)
    labelled = echoing(server) | {"labels": {"polite": 1, "not polite": 0}}
    replies = ["Polite.", "It is polite at first.\nLabel: **not polite**", "rather polite"]
    assert scores(labelled, list(map(sample, replies)), server.endpoints()) == [1, 0, None]


def test_a_service_is_sent_the_row_and_the_answer(server):
    row = {"on": datetime.date(2020, 1, 2), "size": float("nan")}
    assert scores(HTTP, [sample("4", "4", **row), sample("5", "4", **row)], server.endpoints(concurrency=1)) == [1, 0]
    body = server.received[0].body
    assert body.pop("sample").items() >= {"output_text": "4", "output_json": 4, "output_tools": []}.items()
    assert body == {
        "grader": "http",
        "messages": [{"role": "user", "content": "Well?"}],
        "prompt": "Well?",
        "expected": "4",
        "item": {"on": "2020-01-02", "size": None},
    }


@pytest.mark.parametrize(
    ("grader", "reply", "words"),
    [
        (HTTP, (200, {"score": "high"}), "no score"),
        (HTTP, (200, b'{"score": 1e999}'), "no score"),
        (HTTP, (200, b" " * (2 << 20) + b"1"), "over 1 MiB"),
        (HTTP, (422, {"error": f"no tests for {KEY} at 127.0.0.1"}), "no tests for [hidden] at [hidden]"),
        (JUDGE, (200, b"<html>\x1b"), "no chat completion. It was: <html>\\x1b"),
        (JUDGE, (200, completion("In step 1", "length")), "raise the grader's max_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reply_fails_its_sample_and_is_no_outage(server, grader, reply, words):
    server.reply = lambda _: reply
    given = grades(grader, [sample("a", "a")] * 2, server.endpoints(concurrency=1))
    assert [(each.score, each.is_outage, words in each.error) for each in given] == [(None, False, True)] * 2
    assert len(server.received) == 2


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (429, 3), (401, 1), (404, 1), (307, 1), (None, 3)])
def test_an_endpoint_that_is_down_costs_one_samples_tries_and_is_asked_again_later(server, status, tries):
    def reply(_):
        if status is None:
            server.is_closing.wait()
        return status or 500, {"error": KEY}, ("Location", f"{server.url}/elsewhere")

    server.reply = reply
    with panel(HTTP, endpoints=server.endpoints(concurrency=1, timeout_seconds=60 if status else 0.5)) as graders:
        (grade,) = {each["http"] for each in graders.grade([sample("a", "a")] * 50)}
        assert (grade.score, grade.is_outage, len(server.received)) == (None, True, tries)
        assert (str(status or "no reply") in grade.error, KEY in grade.error) == (True, False)
        del server.reply
        assert graders.grade([sample("a", "a")])[0]["http"].score == 1


def test_a_refused_connection_is_an_outage_that_hides_the_address(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoints = server.endpoints(url=f"http://127.0.0.1:{unused.getsockname()[1]}")
        multi = {"type": "multi", "graders": {"a": {"type": "json"}, "b": JUDGE}, "formula": "a + b"}
        (grade,) = grades(multi, [sample("a", "a")], endpoints)
    assert (grade.is_outage, "referee cannot be reached" in grade.error, "127." in grade.error) == (True, True, False)


def test_a_passing_fault_is_retried(server):
    server.reply = lambda _: (200, 0.5) if len(server.received) > 2 else (503, {}, ("Retry-After", "0"))
    assert scores(HTTP, [sample("a")], server.endpoints()) == [0.5]


def test_requests_run_at_once_up_to_the_limit_and_keep_their_order(server):
    together, running, counts = threading.Barrier(3), set(), []

    def score(body):
        running.add(number := body["sample"]["output_json"])
        together.wait(30)
        counts.append(len(running))
        together.wait(30)
        running.remove(number)
        return number

    server.score = score
    assert scores(HTTP, [sample(str(each)) for each in range(12)], server.endpoints(concurrency=3)) == list(range(12))
    assert set(counts) == {3}


def test_the_caller_can_stop_the_wait_and_go_on(server):
    def between():
        if server.received:
            raise KeyboardInterrupt

    server.score = lambda _: server.is_closing.wait()
    with panel(HTTP, endpoints=server.endpoints(concurrency=1)) as graders:
        with pytest.raises(KeyboardInterrupt):
            graders.grade([sample("a")] * 5, between)
        del server.score
        assert graders.grade([sample("a", "a")])[0]["http"].score == 1
    assert len(server.received) == 2
