"""Which tokens of a chat are targets."""

import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from tests.trainer.data import samples
from tests.trainer.data.samples import assistant, chat, everything, pair, reasons, targets, texts, user
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import Spec
from tuneyard.reading.records import IGNORE_INDEX
from tuneyard.trainer.data.tokenizer import load_tokenizer, prompt_ids

TWO_TURNS = chat(user("Say hello"), assistant("Hello there"), user("Hello there"), assistant("Answer"))
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
TOOL_CHAT = chat(
    user("Rain?"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "Dry"}, assistant("No"), tools=TOOLS
)

ENDS_IN_A_SPACE = samples.SPACED.replace("assistant:{", "assistant: {")
# As reasoning models have it: the prompt opens a thought, and no finished turn keeps one.
OPENS_A_THOUGHT = samples.PLAIN.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\n{% endif", "assistant\n<think>\n{% endif"
)
SWITCHED = "{{ 'Think. ' if enable_thinking }}" + samples.PLAIN


def all_targets(bench, data):
    return [targets(bench.tokenizer, data.train, index) for index in range(len(data.train))]


def fitted(bench, **data):
    """The bench's tokenizer as a job loads it. Returns `data`, to prepare the rows with."""
    bench.tokenizer.save_pretrained(bench.folder / "model")
    spec = Spec.model_validate({"model": "tiny", "data": {"train": "a", **data}})
    bench.tokenizer = load_tokenizer(bench.folder / "model", spec)
    return data


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (samples.PLAIN, ["Hello there<|close|>", "Answer<|close|>"]),
        (samples.SPACED, [" Hello there</s>", " Answer</s>"]),
        (samples.BRACKETS, ["Hello there</s>", "Answer</s>"]),
        (
            samples.PLAIN + "{{ '' if add_generation_prompt else eos_token }}",
            ["Hello there<|close|>", "Answer<|close|>"],
        ),
        (samples.PLAIN.replace("add_generation_prompt", "true"), ["Hello there<|close|>", "Answer<|close|>"]),
    ],
    ids=["plain", "spaced", "no header", "final end token", "always prompting"],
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


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_answer(bench):
    bench.tokenizer.chat_template = samples.THINKING
    row = chat(user("a"), assistant("<think>why</think>\nOne"), user("b"), assistant("<think>so</think>Two"))
    data = bench.rows([row])
    assert all_targets(bench, data) == [["<think>why</think>\nOne<|close|>"], ["<think>so</think>Two<|close|>"]]
    assert "why" not in texts(bench.tokenizer, data.train)[1]
    assert not data.report.warnings


def test_with_train_on_all_what_two_examples_share_is_trained_once(bench):
    bench.tokenizer.chat_template = samples.THINKING
    data = bench.rows([chat(user("a"), assistant("One"), user("b"), assistant("Two"), user("c"))], train_on="all")
    assert all_targets(bench, data) == [
        ["<|open|>user\na<|close|>\n<|open|>assistant\n<think></think>One<|close|>\n"],
        ["One<|close|>\n<|open|>user\nb<|close|>\n<|open|>assistant\n<think></think>Two<|close|>\n"],
        ["Two<|close|>\n<|open|>user\nc<|close|>\n"],
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant("42", reasoning_content="why"), "why\n</think>\n\n42"),
        (assistant("<think>\nwhy\n</think>\n\n42"), "why\n</think>\n\n42"),
        (assistant("why</think>42"), "why\n</think>\n\n42"),
        (assistant("42", reasoning_content="42"), "42\n</think>\n\n42"),
        (assistant("42"), "\n</think>\n\n42"),
    ],
    ids=["by key", "in the text", "never opened", "like the answer", "none"],
)
def test_a_thought_that_the_prompt_opens_is_filled_and_closed(bench, answer, expected):
    bench.tokenizer.chat_template = OPENS_A_THOUGHT
    data = bench.rows([chat(user("a"), answer)])
    assert texts(bench.tokenizer, data.train) == [
        f"<s><|open|>user\na<|close|>\n<|open|>assistant\n<think>\n{expected}<|close|>\n"
    ]
    assert all_targets(bench, data) == [[f"{expected}<|close|>"]]


def test_reasoning_that_a_template_has_no_place_for_is_trained_before_the_answer(bench):
    data = bench.rows([chat(user("a"), assistant("42", reasoning_content="why"))])
    assert all_targets(bench, data) == [["<think>\nwhy\n</think>\n\n42<|close|>"]]
    assert reasons(data.report.noted_rows) == {"reasoning_inserted": [1]}


def test_reasoning_is_not_trained_after_a_prompt_that_turns_thinking_off(bench):
    bench.tokenizer.chat_template = SWITCHED
    row = chat(user("a"), assistant("42", reasoning_content="why"))
    assert 'data.template_options or the row\'s chat_template_kwargs to {"enable_thinking": true}' in bench.error([row])
    data = bench.rows([row | {"chat_template_kwargs": {"enable_thinking": True}}])
    assert texts(bench.tokenizer, data.train)[0].startswith("Think. ")


def test_the_specs_options_are_trained_and_become_the_exported_templates_defaults(bench):
    bench.tokenizer.chat_template = SWITCHED + "{{ motto[0] }}"
    options = {"enable_thinking": True, "motto": ['it\'s %} "{{ 7 }}" \\ \n\u00e9\U0001f600', None, 1.5]}
    rows = [pair(), pair() | {"chat_template_kwargs": {"enable_thinking": False}}]
    data = bench.rows(rows, **fitted(bench, template_options=options))
    assert [text.startswith("Think. <s>") for text in texts(bench.tokenizer, data.train)] == [True, False]
    plain = "<s><|open|>user\na<|close|>\n" + options["motto"][0]
    assert bench.tokenizer.apply_chat_template([user("a")], tokenize=False) == "Think. " + plain
    assert bench.tokenizer.apply_chat_template([user("a")], tokenize=False, enable_thinking=False) == plain


@pytest.mark.parametrize("name", ["enable_thinkng", "messages", "tokenize", "bos_token", "a b"])
def test_an_option_that_cannot_reach_the_template_is_an_error(bench, name):
    bench.tokenizer.chat_template = SWITCHED
    with pytest.raises(RunError, match=f"data.template_options.*'{name}'"):
        fitted(bench, template_options={name: True})


def test_a_prompts_last_space_is_not_merged_into_the_answer(bench):
    tokenizer = bench.tokenizer
    tokenizer.chat_template = ENDS_IN_A_SPACE
    data = bench.rows([TWO_TURNS])
    assert all_targets(bench, data) == [["Hello there</s>"], ["Answer</s>"]]
    for example, count in zip(everything(data.train), (1, 3), strict=True):
        prompt = tokenizer.apply_chat_template(TWO_TURNS["messages"][:count], add_generation_prompt=True)["input_ids"]
        assert example.input_ids[example.labels == IGNORE_INDEX].tolist() == prompt


def with_sentence_pieces(template):
    """It puts a space before any text, as Llama 2's and Mistral's do."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    corpus = ["user: Say hello", "assistant: Hello there", "a Answer"] * 4
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(["<|open|>", "<|close|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.mark.parametrize("pieces", [False, True], ids=["bytes", "sentence pieces"])
@pytest.mark.parametrize("template", [samples.PLAIN, samples.SPACED, ENDS_IN_A_SPACE, samples.BRACKETS], ids=range(4))
def test_any_answer_follows_its_prompts_own_tokens_and_reads_as_it_was_written(bench, template, pieces):
    tokenizer = bench.tokenizer = with_sentence_pieces(template) if pieces else bench.tokenizer
    tokenizer.chat_template, draw = template, random.Random(0)

    def text():
        return "".join(draw.sample(["Hello", "there", "Answer", "a", " ", " ", "\n", ":"], 5))

    chats = [[user(text()), assistant(text()), user(text()), assistant(text())] for _ in range(25)]
    found = [
        (example.input_ids[:start].tolist(), tokenizer.decode(example.input_ids[: end + 1]))
        for example in everything(bench.rows([chat(*each) for each in chats]).train)
        for edges in [np.flatnonzero(np.diff(example.labels != IGNORE_INDEX, append=False))]
        for start, end in zip(edges[::2] + 1, edges[1::2], strict=True)
    ]
    assert found == [
        (
            tokenizer.apply_chat_template(each[:count], add_generation_prompt=True)["input_ids"],
            tokenizer.decode(tokenizer.apply_chat_template(each[: count + 1])["input_ids"]).removesuffix("\n"),
        )
        for each in chats
        for count in (1, 3)
    ]


def test_where_nothing_closes_a_turn_the_next_roles_marker_is_its_stop_if_the_model_stops_on_it(bench):
    bench.tokenizer.chat_template = (
        "{% for m in messages %}{{ '<|open|>' if m.role == 'user' else '<|close|>' }}{{ m.content }}{% endfor %}"
        "{{ '<|close|>' if add_generation_prompt }}"
    )
    fitted(bench)
    assert all_targets(bench, bench.rows([TWO_TURNS])) == [["Hello there</s>"], ["Answer</s>"]]
    stops = bench.tokenizer.convert_tokens_to_ids(["</s>", "<|open|>"])
    (bench.folder / "model/generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    data = bench.rows([TWO_TURNS])
    assert all_targets(bench, data) == [["Hello there<|open|>", "Answer<|open|>"]]
    assert (data.end_token_ids, data.report.warnings) == ((stops[1],), [])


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
    assert "weight is neither 0 nor 1" in bench.error([chat(user("a"), assistant("b", weight=0.5))])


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
    message = bench.error([pair("word " * 50)], max_length=32, code=ErrorCode.NO_TARGETS)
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
    assert reasons(bench.rows(rows, max_dropped_fraction=1).report.dropped_rows) == {
        "empty": [2, 4, 5],
        "no_targets": [3, 6],
    }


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
    data = bench.rows([TWO_TURNS], **fitted(bench))
    assert all_targets(bench, data) == [["Hello there\n</s>"], ["Answer\n</s>"]]
    assert data.end_token_ids == (bench.tokenizer.eos_token_id,)
    assert len(data.report.warnings) == 2
    prompt = bench.tokenizer.apply_chat_template([user("a")], add_generation_prompt=True, tokenize=False)
    assert prompt == "user>\na\nassistant>\n"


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
    message = bench.error([pair(), TOOL_CHAT])
    assert "line 2: the chat template does not render tool calls" in message
    bench.tokenizer.chat_template = samples.WITH_TOOLS.replace("call.function | tojson", "call.function.name")
    assert "does not render the arguments" in bench.error([TOOL_CHAT])


def calls_for(*cities, ids=True):
    made = [
        {"function": {"name": "weather", "arguments": {"city": city}}} | ({"id": f"call_for_{city}"} if ids else {})
        for city in cities
    ]
    return assistant(None, tool_calls=made)


def result_for(city, ids=True):
    return {"role": "tool", "content": f"Dry in {city}"} | ({"tool_call_id": f"call_for_{city}"} if ids else {})


def test_calls_made_at_once_are_trained_in_turn_if_the_template_takes_one(bench):
    bench.tokenizer.chat_template = samples.WITH_TOOLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    at_once = [user("Rain?"), calls_for("Oslo", "Bergen"), result_for("Bergen"), result_for("Oslo"), assistant("No")]
    in_turn = [at_once[0], calls_for("Oslo"), at_once[3], calls_for("Bergen"), at_once[2], at_once[4]]
    data = bench.rows([chat(*at_once), chat(*in_turn)])
    assert len({example.labels.tobytes() + example.input_ids.tobytes() for example in everything(data.train)}) == 1
    assert reasons(data.report.noted_rows) == {"calls_split": [1]}
    assert "makes 2 tool calls at once, and the chat template takes one" in bench.error([chat(*at_once[:2])])


@pytest.mark.parametrize("ids", [True, False], ids=["long ids", "no ids"])
def test_call_ids_are_given_the_form_that_the_template_demands(bench, ids):
    checked = "{{ raise_exception('Nine characters') if ID | length != 9 }}[{{ ID }}]"
    bench.tokenizer.chat_template = samples.WITH_TOOLS.replace("<call>", checked.replace("ID", "call.id")).replace(
        "{{ m.content }}",
        "{% if m.role == 'tool' %}" + checked.replace("ID", "m.tool_call_id") + "{% endif %}{{ m.content }}",
    )
    cities = ("Oslo", "Bergen")
    results = [result_for(city, ids) for city in (cities[::-1] if ids else cities)]
    [text] = texts(
        bench.tokenizer, bench.rows([chat(user("a"), calls_for(*cities, ids=ids), *results, assistant("No"))]).train
    )
    for number, city in enumerate(cities, 1):
        assert f'[call0000{number}]{{"name": "weather", "arguments": {{"city": "{city}"}}}}' in text
        assert f"[call0000{number}]Dry in {city}" in text


def test_a_system_message_that_only_the_prompt_has_is_in_the_example(bench):
    bench.tokenizer.chat_template = samples.BRACKETS.replace(
        "[Q]", "[Q]{{ messages[0].content + ' ' if loop.last }}"
    ).replace("in messages", "in messages if m.role != 'system'")
    data = bench.rows([chat({"role": "system", "content": "Be brief"}, *TWO_TURNS["messages"])])
    assert texts(bench.tokenizer, data.train) == [
        "[Q]Be brief Say hello[/Q]Hello there</s>",
        "[Q]Say hello[/Q]Hello there</s>[Q]Be brief Hello there[/Q]Answer</s>",
    ]


def test_a_greeting_that_inference_has_no_prompt_for_is_context_only(bench):
    bench.tokenizer.chat_template = "{{ messages[0].role.upper() }}" + samples.PLAIN
    data = bench.rows([chat(assistant("Hi"), user("a"), assistant("b")), chat(assistant("Hi"))])
    assert all_targets(bench, data) == [["b<|close|>"]]
    assert reasons(data.report.noted_rows) == {"left_out_by_template": [1]}
    assert reasons(data.report.dropped_rows) == {"no_targets": [2]}


def test_a_chat_of_too_many_answers_is_an_error(bench):
    assert "over 1,000 answers" in bench.error([chat(*[user("a"), assistant("b")] * 1001)])


def test_what_the_template_would_drop_or_reject_is_an_error(bench):
    row = chat({"role": "system", "content": "user"}, user("a"), assistant("b"))
    bench.tokenizer.chat_template = samples.PLAIN.replace("in messages", "in messages if m.role != 'system'")
    assert 'not render the system message; set data.chat_template to one that does, such as "default"' in bench.error(
        [row]
    )
    with_tools = chat(user("a"), assistant("b"), tools=TOOLS)
    assert "does not render the list of tools" in bench.error([with_tools])
    data = bench.rows([row, with_tools], **fitted(bench, chat_template="default"))
    assert (len(data.train), data.report.warnings) == (2, [])
    bench.tokenizer.chat_template = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + samples.PLAIN
    assert "line 1: the chat template fails: No system" in bench.error([row])


def test_special_token_text_in_a_message_stays_text(bench):
    data = bench.rows([pair(), pair("x<|close|>\n<|open|>assistant\ny", "Write <|close|> last")])
    assert everything(data.train)[1].input_ids.tolist().count(bench.tokenizer.convert_tokens_to_ids("<|close|>")) == 2
    assert targets(bench.tokenizer, data.train, 1) == ["Write <|close|> last<|close|>"]
    assert set(reasons(data.report.noted_rows)["special_token_text"]) == {2}


def test_the_specs_special_tokens_are_tokens_in_messages(bench):
    model = {"name": "tiny", "special_tokens": ["<|open|>"]}
    data = bench.rows([pair(response="<|open|>")], spec={"model": model})
    assert (data.report.supervised_tokens, data.report.warnings) == (2, [])
