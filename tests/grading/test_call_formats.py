"""Calls are read back from what real chat templates write."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2.sandbox import SandboxedEnvironment

from tests.support.grading import sample, scores
from tuneyard.grading.call_formats import find_calls, same_calls, typed_arguments

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
ARGUMENTS = {"city": 'São "P", {a:1}\nb', "days": 3, "exact": True, "zip": "12", "more": {"hours": [1.5, "x"]}}
CALLS = [{"name": "forecast", "arguments": ARGUMENTS}, {"name": "clock.now", "arguments": {}}]
# One of each form. These take a single call, and those the arguments as text.
TEMPLATES = ["qwen3", "qwen3_coder", "qwen3_coder_v2", "glm4moe", "glm5", "gemma4", "mistral_medium_3_5", "inkling"]
TEMPLATES += ["olmo3_instruct", "muse_glimmer", "deepseekv4_1_flash"]
SINGLE, AS_TEXT = ["llama3_1", "gptoss"], ["deepseekv3", "deepseekv3_v6"]


def written(name, calls):
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    if name in AS_TEXT:
        calls = [each | {"arguments": json.dumps(each["arguments"])} for each in calls]
    made = [{"id": "123456789", "type": "function", "function": each} for each in calls]
    messages = [{"role": "user", "content": "ASKED"}, {"role": "assistant", "content": "", "tool_calls": made}]
    template = environment.from_string((FOLDER / f"{name}.jinja").read_text())
    text = template.render(messages=messages, tools=None, bos_token="", eos_token="", strftime_now=str)
    return text.partition("ASKED")[2].rpartition("<|end_header_id|>")[2]


@pytest.mark.parametrize("name", TEMPLATES + SINGLE + AS_TEXT)
def test_a_templates_calls_are_read_back_and_damage_never_raises(name):
    calls = CALLS[:1] if name in SINGLE else CALLS
    text = written(name, calls)
    found = find_calls(text)
    assert same_calls(found, calls, ordered=True)
    assert typed_arguments(found[0]) | {"zip": "12"} == ARGUMENTS
    for key, other in {"days": 4, "exact": 1, "zip": "13", "city": "São", "more": {"hours": [1.5]}, "new": 0}.items():
        assert not same_calls(found, [calls[0] | {"arguments": ARGUMENTS | {key: other}}, *calls[1:]])
    assert not find_calls(text[: text.index("1.5")])
    draws = random.Random(0)
    for _ in range(100):
        start, end = sorted(draws.sample(range(len(text)), 2))
        for damaged in (text[:start] + text[end:], text[:end] + text[start:]):
            json.dumps([typed_arguments(each) for each in find_calls(damaged) or []], allow_nan=False)


@pytest.mark.parametrize(
    "text",
    [
        'Let me see.\n<call>{"name": "f", "arguments": {"a": "</call>"}}</call>',
        '<tool_call>{"name": "f", "arguments": "{\\"a\\": \\"</call>\\"}"}</tool_call>',
        '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "</call>"}, "id": "123456789"}]',
        '[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{"a": "</call>"}',
        '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": "</call>"}}',
        '<function=f>{"a": "</call>"}</function>',
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "</call>"}',
        "<start_function_call>call:f{a:<escape></call><escape>}<end_function_call>",
        "<|tool_call_start|>[f(a='</call>')]<|tool_call_end|>",
        '[{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\\"a\\": \\"</call>\\"}"}}]',
    ],
)
def test_further_forms(text):
    assert find_calls(text) == [{"name": "f", "arguments": {"a": "</call>"}}]


def tagged(*names, **arguments):
    return "".join(f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>" for name in names)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [1, 1, 0, 0, 0, 0]), ({"ordered": True}, [1, 0, 0, 0, 0, 0]), ({"compare": "names"}, [1, 1, 1, 0, 0, 0])],
)
def test_the_grader_wants_the_expected_calls_and_no_others(options, expected):
    calls = [{"name": name, "arguments": {"a": 1}} for name in "fg"]
    answers = [
        tagged(*"fg", a=1.0),
        tagged(*"gf", a=1),
        tagged(*"fg", a=2),
        tagged(*"ff", a=1),
        tagged(*"fgg", a=1),
        "",
    ]
    assert scores({"type": "tool_call"} | options, [sample(each, "", calls) for each in answers]) == expected


def test_no_call_is_right_where_none_is_expected_and_the_expected_text_in_any_form():
    answers = ["Good day.", '{"name": "Ada"}', tagged("f"), '<call>{"name": ']
    assert scores({"type": "tool_call"}, [sample(each, "Hello.") for each in answers]) == [1, 1, 0, 0]
    calls = [{"name": "f", "arguments": {}}]
    assert scores({"type": "tool_call"}, [sample(each, "RUN f", calls) for each in ("RUN f\n", "RUN g")]) == [1, 0]
    from_a_column = {"type": "tool_call", "reference": "{{item.calls}}"}
    rows = [sample(tagged(name)) for name in "fg"]
    for each in rows:
        each.question.item["calls"] = calls
    assert scores(from_a_column, rows) == [1, 0]
    by_template = {"type": "exact_match", "input": "{{sample.output_tools[0].function.arguments.a}}"}
    assert scores(by_template, [sample(tagged("f", a="x"), "x"), sample("x", "x")]) == [1, 0]
