"""From tokens to text, stops and tool calls. Each token here is a byte."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuneyard.core.chats import Ask
from tuneyard.trainer.jobs.serve.answer import Answer

SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALL = '{"name": "weather", "arguments": {"zip": "123", "days": 2}}'
PARAMETERS = "<parameter=zip>\n123\n</parameter>\n<parameter=days>\n2\n</parameter>"


def answered(written, *, stops_itself=True, **options):
    """The pieces, and the end."""
    ask, sent, tokens = Ask(id="a", messages=[], max_tokens=9, **options), [], [*written.encode(), *[0] * stops_itself]

    def after_thought(text):
        return text.rpartition("</think>")[2].lstrip()

    answer = Answer(ask, lambda ids: bytes(ids).decode(errors="replace"), after_thought, sent.append)
    for count in range(1, len(tokens) + 1):
        is_last = count == len(tokens)
        if answer.update(tokens[:count], 7, has_stopped=is_last and stops_itself, is_over=is_last):
            break
    return [piece.text for piece in sent[:-1]], sent[-1]


@given(st.text("ab é🙂", max_size=12), st.text("ab é🙂", min_size=1, max_size=3))
def test_pieces_add_up_to_the_text_before_the_stop(written, stop):
    pieces, end = answered(written, stops=[stop])
    before, found, _ = written.partition(stop)
    assert "".join(pieces) == before
    assert (end.finish_reason, end.completion_tokens) == ("stop", len((before + found).encode()) + (not found))


def test_text_comes_as_soon_as_it_is_certain():
    pieces, end = answered("aé<b<", stops=["<c"], stops_itself=False)
    assert (pieces, end.finish_reason) == (["a", "é", "<b", "<"], "length")


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>", "Let me see."),
        (f"<tool_call>\n<function=weather>\n{PARAMETERS}\n</function>\n</tool_call>", ""),
        (f"[TOOL_CALLS][{CALL}]", ""),
        (CALL, ""),
        ('<|channel|>commentary to=functions.weather json<|message|>{"zip": "123", "days": 2}', ""),
        (f"<think>Not <call>{CALL}</call></think>\n<call>{CALL}</call>", f"<think>Not <call>{CALL}</call></think>"),
    ],
)
def test_a_call_is_taken_out_of_the_text(written, text):
    pieces, end = answered(written, tools=TOOLS)
    assert ("".join(pieces), end.finish_reason) == (text, "tool_calls")
    assert [(each.name, json.loads(each.arguments)) for each in end.calls] == [("weather", {"zip": "123", "days": 2})]


@pytest.mark.parametrize(
    ("written", "options", "reason"),
    [
        (f"<call>{CALL}</call>", {}, "stop"),
        (f"<call>{CALL[:-1]}</call>", {"tools": TOOLS}, "stop"),
        ("1 < 2, {so} to=do ", {"tools": TOOLS}, "stop"),
        (f"<call>{CALL}</call>", {"tools": TOOLS, "stops_itself": False}, "length"),
    ],
)
def test_what_is_no_whole_call_of_an_offered_tool_stays_text(written, options, reason):
    pieces, end = answered(written, **options)
    assert ("".join(pieces), end.calls, end.finish_reason) == (written, [], reason)


def test_calls_can_be_limited_to_one():
    twice = f"<call>{CALL}</call>\n<call>{CALL}</call>"
    assert [len(answered(twice, tools=TOOLS, several_calls=flag)[1].calls) for flag in (True, False)] == [2, 1]
