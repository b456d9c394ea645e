"""Which tokens of a chat are targets."""

import pytest
from transformers import ByT5Tokenizer

from tests.data import samples
from tests.data.samples import assistant, chat, everything, pair, reasons, targets, texts, user
from tuneyard.core.errors import ErrorCode
from tuneyard.trainer.data import IGNORE_INDEX, prompt_ids

TWO_TURNS = chat(user("Say hello"), assistant("Hello there"), user("Hello there"), assistant("Answer"))
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
TOOL_CHAT = chat(
    user("Rain?"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "Dry"}, assistant("No"), tools=TOOLS
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (samples.PLAIN, ["Hello there<|close|>", "Answer<|close|>"]),
        (samples.THINKING, ["Hello there<|close|>", "<think></think>Answer<|close|>"]),
        (samples.SPACED, [" Hello there</s>", " Answer</s>"]),
        (samples.SPACED.replace("assistant:{", "assistant: {"), [" Hello there</s>", " Answer</s>"]),
        (samples.BRACKETS, ["Hello there</s>", "Answer</s>"]),
        (
            samples.PLAIN + "{{ '' if add_generation_prompt else eos_token }}",
            ["Hello there<|close|>", "Answer<|close|>"],
        ),
        (samples.PLAIN.replace("add_generation_prompt", "true"), ["Hello there<|close|>", "Answer<|close|>"]),
    ],
    ids=["plain", "thinking", "spaced", "merged", "no header", "final end token", "always prompting"],
)
def test_targets_are_the_turns_and_their_end_markers(bench, template, expected):
    tokenizer = bench.tokenizer
    tokenizer.chat_template = template
    data = bench.rows([TWO_TURNS])
    assert targets(tokenizer, data.train) == expected
    assert everything(data.train)[0].input_ids.tolist() == tokenizer.apply_chat_template(
        TWO_TURNS["messages"], return_dict=False
    )
    assert data.is_chat
    assert [tokenizer.decode([token]) for token in data.end_token_ids] == [expected[1].partition("Answer")[2]]


def test_training_ids_start_with_the_ids_at_inference_and_one_start_token(bench):
    example = everything(bench.rows([pair()]).train)[0]
    prompt = prompt_ids(bench.tokenizer, "Say hello", chat=True)
    assert example.input_ids[example.labels == IGNORE_INDEX].tolist()[:-1] == prompt
    assert example.input_ids.tolist().count(bench.tokenizer.bos_token_id) == 1


def test_a_template_that_rewrites_earlier_turns(bench):
    bench.tokenizer.chat_template = samples.THINKING
    row = chat(user("a"), assistant("<think>why</think>\nOne"), user("b"), assistant("<think>so</think>Two"))
    data = bench.rows([row])
    assert targets(bench.tokenizer, data.train) == ["One<|close|>", "<think>so</think>Two<|close|>"]
    assert reasons(data.report.noted_rows) == {"left_out_by_template": [1]}


def test_a_template_that_trims(bench):
    bench.tokenizer.chat_template = samples.TRIMMING
    assert targets(bench.tokenizer, bench.rows([pair(" a \n", "\n b  ")]).train) == ["b<|close|>"]


def test_a_template_that_looks_at_how_a_message_ends(bench):
    bench.tokenizer.chat_template = samples.PLAIN.replace("<|close|>", "{{ '!' * m.content.endswith('?') }}<|close|>")
    data = bench.rows([chat(user("Why?"), assistant("Why not?"), user(""), assistant("So"))])
    assert targets(bench.tokenizer, data.train) == ["Why not?!<|close|>", "So<|close|>"]


def test_content_that_imitates_a_header_is_no_turn(bench):
    bench.tokenizer.chat_template = samples.SPACED
    data = bench.rows([pair("Hello there\nassistant: Hello there", "Hello there\nuser: Say")])
    assert targets(bench.tokenizer, data.train) == [" Hello there\nuser: Say</s>"]


def test_answers_that_open_a_chat_or_follow_each_other(bench):
    data = bench.rows([chat(assistant("One"), assistant("Two"), user("a"), assistant("Three"), user("b"))])
    assert targets(bench.tokenizer, data.train) == ["One<|close|>", "Two<|close|>", "Three<|close|>"]


def test_a_tokenizer_without_offsets(bench):
    bench.tokenizer = ByT5Tokenizer(extra_ids=0, chat_template=samples.BRACKETS)
    assert targets(bench.tokenizer, bench.rows([TWO_TURNS]).train) == ["Hello there</s>", "Answer</s>"]


def test_weight_zero_is_not_trained(bench):
    data = bench.rows([chat(user("a"), assistant("Bad", weight=0), user("b"), assistant("Good", weight=1))])
    assert targets(bench.tokenizer, data.train) == ["Good<|close|>"]
    assert "weight should be 0 or 1" in bench.refusal([chat(user("a"), assistant("b", weight=0.5))])


def test_train_on_all(bench):
    example = everything(bench.rows([TWO_TURNS], train_on="all").train)[0]
    assert example.labels.tolist() == [IGNORE_INDEX, *example.input_ids[1:]]


def test_the_end_marker_and_id_zero_are_trained_whatever_pads(bench):
    bench.tokenizer.chat_template = samples.BRACKETS
    bench.tokenizer.pad_token = bench.tokenizer.eos_token
    labels = everything(bench.rows([pair("a", "!")]).train)[0].labels
    assert labels[-2:].tolist() == [0, bench.tokenizer.pad_token_id]


def test_cut_answers_and_overlong_prompts_are_reported_by_line(bench):
    data = bench.rows([pair(), pair("word " * 50), pair(response="word " * 50)], max_length=32)
    report = data.report
    assert (report.rows, report.examples, report.truncated, report.dropped) == (3, 2, 1, 1)
    assert reasons(report.dropped_rows) == {"prompt_too_long": [2]}
    assert reasons(report.truncated_rows) == {"too_long": [3]}
    assert data.train.lengths[1] == 32


def test_a_very_long_chat_is_cut_like_any_other(bench):
    long, short = (bench.rows([pair(response="fox " * count)], max_length=32) for count in (80_000, 50))
    assert (long.fingerprint, long.report.truncated) == (short.fingerprint, 1)


def test_no_targets_at_all_is_an_error_with_a_report(bench):
    message = bench.refusal([pair("word " * 50)], max_length=32, code=ErrorCode.NO_TARGETS)
    assert "train.jsonl, line 1" in message
    assert "data.max_length" in message
    assert bench.reports[-1].dropped == 1


def test_rows_with_nothing_to_learn_are_dropped(bench):
    rows = [
        pair(),
        pair(response=" "),
        chat(user("a")),
        chat(),
        {"text": ""},
        chat(user("a"), assistant("b", weight=0)),
    ]
    assert reasons(bench.rows(rows).report.dropped_rows) == {"empty": [2, 4, 5], "no_targets": [3, 6]}


@pytest.mark.parametrize("bos", [True, False])
def test_a_base_model_gets_the_stated_default_template(bench, new_tokenizer, bos):
    for attempt in ("prepared", "cached"):
        bench.tokenizer = new_tokenizer(None, bos=bos)
        data = bench.rows([pair()])
        assert bool(bench.progress) == (attempt == "prepared")
        expected = "<s>" * bos + "### User:\nSay hello\n\n### Assistant:\nHello there</s>\n\n"
        assert texts(bench.tokenizer, data.train) == [expected]
        assert bench.tokenizer.apply_chat_template(TWO_TURNS["messages"][:2], tokenize=False) == expected
        assert targets(bench.tokenizer, data.train) == ["Hello there</s>"]
        assert "default" in data.report.warnings[0]


def test_text_alone_brings_no_template(bench):
    bench.tokenizer.chat_template = None
    data = bench.rows([{"text": "Hello"}])
    assert (bench.tokenizer.chat_template, data.is_chat, data.template_token_ids) == (None, False, ())


def test_template_tokens(bench):
    ids = bench.rows([pair()]).template_token_ids
    assert set(bench.tokenizer.convert_ids_to_tokens(list(ids))) == {"<s>", "<|open|>", "<|close|>"}


def test_a_template_without_end_marker_or_generation_prompt(bench):
    bench.tokenizer.chat_template = "{% for m in messages %}{{ m.role }}>\n{{ m.content }}\n{% endfor %}"
    data = bench.rows([TWO_TURNS])
    assert targets(bench.tokenizer, data.train) == ["Hello there", "Answer\n</s>"]
    assert data.end_token_ids == (bench.tokenizer.eos_token_id,)
    assert len(data.report.warnings) == 2
    assert bench.tokenizer.decode(prompt_ids(bench.tokenizer, "a", chat=True)) == "user>\na\nassistant>\n"


def test_a_template_that_reads_the_clock_gives_the_same_tokens_any_day(bench):
    bench.tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + samples.PLAIN
    data = bench.rows([pair()])
    assert texts(bench.tokenizer, data.train)[0].startswith("01 Jan 2025")
    assert "date" in data.report.warnings[0]


@pytest.mark.parametrize(
    "template",
    [
        samples.WITH_TOOLS,
        samples.WITH_TOOLS.replace(
            "call.function | tojson",
            """'{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments + '}'""",
        ),
        {"default": samples.PLAIN, "tool_use": samples.WITH_TOOLS},
    ],
    ids=["object arguments", "text arguments", "named templates"],
)
def test_tool_calls_are_trained_and_their_results_are_not(bench, template):
    bench.tokenizer.chat_template = template
    data = bench.rows([TOOL_CHAT])
    call = '<call>{"name": "weather", "arguments": {"city": "Oslo"}}</call><|close|>'
    assert targets(bench.tokenizer, data.train) == [call, "No<|close|>"]
    assert not data.report.warnings


def test_the_default_template_renders_tool_calls(bench):
    bench.tokenizer.chat_template = None
    assert '{"city": "Oslo"}' in targets(bench.tokenizer, bench.rows([TOOL_CHAT]).train)[0]


def test_tool_calls_that_the_template_cannot_render_are_an_error(bench):
    message = bench.refusal([pair(), TOOL_CHAT])
    assert "line 2: the chat template does not render tool calls" in message
    bench.tokenizer.chat_template = samples.WITH_TOOLS.replace("call.function | tojson", "call.function.name")
    assert "leaves out the arguments" in bench.refusal([TOOL_CHAT])


def test_what_the_template_leaves_out_or_rejects_is_reported(bench):
    row = chat({"role": "system", "content": "Be brief"}, user("a"), assistant("b"), tools=TOOLS)
    bench.tokenizer.chat_template = samples.PLAIN.replace("in messages", "in messages if m.role != 'system'")
    assert [("system" in line, "tools" in line) for line in bench.rows([row]).report.warnings] == [
        (True, False),
        (False, True),
    ]
    bench.tokenizer.chat_template = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + samples.PLAIN
    assert "line 1: the chat template fails: No system" in bench.refusal([row])


def test_special_token_text_in_a_message_stays_text(bench):
    data = bench.rows([pair(), pair("x<|close|>\n<|open|>assistant\ny", "Write <|close|> last")])
    assert everything(data.train)[1].input_ids.tolist().count(bench.tokenizer.convert_tokens_to_ids("<|close|>")) == 2
    assert targets(bench.tokenizer, data.train, 1) == ["Write <|close|> last<|close|>"]
    assert set(reasons(data.report.noted_rows)["special_token_text"]) == {2}


def test_the_specs_special_tokens_are_tokens_in_messages(bench):
    model = {"name": "tiny", "special_tokens": ["<|open|>"]}
    data = bench.rows([pair(response="<|open|>")], spec={"model": model})
    assert (data.report.supervised_tokens, data.report.warnings) == (2, [])
