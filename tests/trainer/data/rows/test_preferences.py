"""Every way to write a pair, or a labelled answer, gives the examples of the plainest."""

import csv
import io
import json

import pytest

from tests.trainer.data.samples import THINKING, WITH_TOOLS, assistant, chat, pair, reasons, targets, texts, user

DPO, KTO = ({"loss": {"type": name}} for name in ("dpo", "kto"))
ASK, GOOD, BAD = "Say hello", "Hello there", "Go away"
PAIR = {"prompt": ASK, "chosen": GOOD, "rejected": BAD}
WHOLE = {"chosen": [user(ASK), assistant(GOOD)], "rejected": [user(ASK), assistant(BAD)]}
EARLIER = [user("Hi"), assistant("Yes?")]
TOOLS = [{"type": "function", "function": {"name": "wave", "parameters": {}}}]
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "wave", "arguments": "{}"}}]}
RESULT = {"role": "tool", "content": "waved"}


def shared(role, value):
    return {"from": role, "value": value}


def transcript(*turns):
    return "".join(f"\n\n{('Human', 'Assistant')[at % 2]}: {text}" for at, text in enumerate(turns))


def as_csv(row):
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
    writer = csv.DictWriter(text := io.StringIO(), list(row))
    writer.writeheader()
    writer.writerow(cells)
    return text.getvalue()


def answers(bench, data):
    return [targets(bench.tokenizer, data.train, index) for index in range(len(data.train))]


SHAPES = {
    "trl-messages": {"prompt": [user(ASK)], "chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]},
    "trl-implicit": WHOLE,
    "hh-rlhf": {"chosen": transcript(ASK, GOOD), "rejected": transcript(ASK, BAD)},
    "hh-prompt": PAIR | {"prompt": transcript(ASK, "").rstrip()},
    "openai": {
        "input": {"messages": [user(ASK)], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [assistant(GOOD)],
        "non_preferred_output": [assistant(BAD)],
    },
    "alpaca": {"instruction": ASK, "input": "", "chosen": GOOD, "rejected": BAD},
    "sharegpt": {
        "conversations": [shared("human", ASK)],
        "chosen": shared("gpt", GOOD),
        "rejected": shared("gpt", BAD),
    },
    "ultrafeedback": WHOLE | {"prompt": ASK, "messages": WHOLE["chosen"], "score_chosen": 8, "score_rejected": 3},
    "copy-of-chosen": {"messages": WHOLE["chosen"], "chosen": GOOD, "rejected": BAD},
    "rated": {"question": ASK, "chosen_response": GOOD, "rejected_response": BAD, "rating": 4, "id": 1},
}


@pytest.mark.parametrize("row", SHAPES.values(), ids=SHAPES)
def test_each_shape_of_a_pair(bench, row):
    plain = bench.rows([PAIR], spec=DPO)
    assert answers(bench, plain) == [[f"{GOOD}<|close|>"], [f"{BAD}<|close|>"]]
    assert (plain.train.group_starts.tolist(), plain.train.is_rejected.tolist()) == ([0], [False, True])
    assert bench.rows([row], spec=DPO).fingerprint == plain.fingerprint
    if "prompt" in row or "conversations" in row or "input" in row:
        assert bench.rows(as_csv(row), "a.csv", spec=DPO).fingerprint == plain.fingerprint


def test_columns_can_be_mapped(bench):
    columns = {"prompt": "Say {what}", "chosen": "a.0", "rejected": "b"}
    mapped = bench.rows([{"what": "hello", "a": [GOOD], "b": BAD}], spec=DPO, columns=columns)
    assert mapped.fingerprint == bench.rows([PAIR], spec=DPO).fingerprint
    mapped = bench.rows([pair() | {"thumb": 0}], spec=KTO, columns={"label": "thumb"})
    assert mapped.fingerprint == bench.rows([pair() | {"label": False}], spec=KTO).fingerprint


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"prompt": [*EARLIER, user(ASK)]},
        PAIR | {"history": [["Hi", "Yes?"]]},
        {side: EARLIER + messages for side, messages in WHOLE.items()} | {"prompt": "Hi"},
        {"chosen": transcript("Hi", "Yes?", ASK, GOOD), "rejected": transcript("Hi", "Yes?", ASK, BAD)},
    ],
)
def test_earlier_turns_are_read_and_not_scored(bench, row):
    data = bench.rows([row], spec=DPO, system="Be kind")
    assert answers(bench, data) == [[f"{GOOD}<|close|>"], [f"{BAD}<|close|>"]]
    assert all("Be kind" in text and "Yes?" in text for text in texts(bench.tokenizer, data.train))


def test_answers_that_begin_alike_are_scored_whole(bench):
    data = bench.rows([{"chosen": transcript(ASK, "Hello you"), "rejected": transcript(ASK, "Hell no")}], spec=DPO)
    assert answers(bench, data) == [["Hello you<|close|>"], ["Hell no<|close|>"]]


def test_two_texts_are_scored_from_where_they_part(bench):
    data = bench.rows([{"chosen": "the quick brown fox", "rejected": "the quick Answer"}], spec=DPO)
    assert answers(bench, data) == [[" brown fox</s>"], [" Answer</s>"]]
    assert (data.is_chat, data.train.group_starts.tolist()) == (False, [0])


def test_tool_calls(bench, new_tokenizer):
    bench.tokenizer = new_tokenizer(WITH_TOOLS)
    called = '<call>{"name": "wave", "arguments": {}}</call><|close|>'
    asked = {"input": {"messages": [user(ASK)], "tools": TOOLS}, "non_preferred_output": [assistant(BAD)]}
    rows = [
        asked | {"preferred_output": [CALL]},
        asked | {"preferred_output": [CALL, RESULT, assistant(GOOD)]},
        {side: [messages[0], CALL, RESULT, messages[1]] for side, messages in WHOLE.items()} | {"tools": TOOLS},
    ]
    data = bench.rows(rows, spec=DPO)
    assert answers(bench, data)[::2] == [[called], [called, f"{GOOD}<|close|>"], [f"{GOOD}<|close|>"]]
    assert all('"parameters"' in text for text in texts(bench.tokenizer, data.train))


def test_an_answer_that_the_template_would_split_is_dropped(bench, new_tokenizer):
    bench.tokenizer = new_tokenizer(THINKING)
    rows = [PAIR, PAIR | {"chosen": [assistant("<think>a</think>b"), RESULT, assistant(GOOD)]}]
    assert reasons(bench.rows(rows, spec=DPO).report.dropped_rows) == {"several_turns": [2]}


@pytest.mark.parametrize("limit", [{"max_length": 64}, {"context": 64}])
def test_the_report_counts_what_is_dropped_and_nothing_is_cut(bench, limit):
    rows = [
        *(PAIR | {"chosen": text} for text in ("!", "x" * 12, "y" * 12)),
        PAIR | {"rejected": GOOD},
        PAIR | {"rejected": "z" * 64},
        WHOLE | {"rejected": [user("Other"), assistant(BAD)]},
        WHOLE | {"prompt": "Other"},
        {"chosen": transcript("Hi", "a", ASK, GOOD), "rejected": transcript("Hi", "b", ASK, BAD)},
        {"chosen": "yes", "rejected": "no"},
        PAIR | {"rejected": " "},
    ]
    report = bench.rows(rows, spec=DPO, max_dropped_fraction=1, **limit).report
    assert report.preferences == {"pairs": 3, "identical": 1, "too_long": 1, "different_prompts": 4, "chosen_longer": 2}
    dropped = {"identical": [4], "too_long": [5], "different_prompts": [6, 7, 8, 9], "empty": [10]}
    assert reasons(report.dropped_rows) == dropped
    assert report.truncated == 0
    assert "3 pairs, in 67% of which the chosen answer is the longer" in report.summary_lines()
    assert [(each.line, each.answer) for each in report.previews[:2]] == [(1, "chosen"), (1, "rejected")]


def test_pairs_stay_whole_when_held_out_and_repeated(bench):
    name = bench.write("a.jsonl", [PAIR | {"prompt": f"Question {number}"} for number in range(10)])
    data = bench.prepare([{"source": name, "weight": 1.5}], spec=DPO, eval_fraction=0.2)
    for examples, pairs in ((data.train, 12), (data.eval, 2)):
        assert examples.group_starts.tolist() == list(range(0, 2 * pairs, 2))
        assert examples.is_rejected.tolist() == [False, True] * pairs
    assert (data.report.preferences["pairs"], data.report.eval.preferences["pairs"]) == (12, 2)
    assert [each.question.expected for each in data.questions] == [GOOD] * 2


@pytest.mark.parametrize(
    "row",
    [
        lambda label: {"prompt": [*EARLIER, user(ASK)], "completion": [assistant(GOOD)], "label": label},
        lambda label: chat(*EARLIER, user(ASK), assistant(GOOD), label=int(label)),
        lambda label: {"instruction": ASK, "output": GOOD, "history": [["Hi", "Yes?"]], "kto_tag": str(label)},
    ],
)
def test_each_shape_of_a_labelled_answer(bench, row):
    name = bench.write("a.jsonl", [row(True), row(False)])
    data = bench.prepare(name, eval=name, spec=KTO)
    assert answers(bench, data) == [[f"{GOOD}<|close|>"]] * 2
    assert (data.train.group_starts.tolist(), data.train.is_rejected.tolist()) == ([0, 1], [False, True])
    assert (data.report.preferences, data.report.duplicates) == ({"desirable": 1, "undesirable": 1, "too_long": 0}, 0)
    assert [(each.line, each.question.expected) for each in data.questions] == [(1, GOOD)]


def test_unbalanced_labels_are_warned_of_with_the_weight_that_balances_them(bench):
    rows = [pair(f"Question {number}") | {"label": number < 2} for number in range(8)]
    [warning] = bench.rows(rows, spec=KTO).warnings
    assert "Set loss.desirable_weight to 3." in warning.message
    assert bench.rows(rows, spec={"loss": {"type": "kto", "desirable_weight": 3}}).warnings == []


@pytest.mark.parametrize(
    ("loss", "row", "fitting"),
    [
        ("cross_entropy", PAIR, "dpo"),
        ("cross_entropy", SHAPES["ultrafeedback"], "dpo"),
        ("gem", SHAPES["openai"], "dpo"),
        ("cross_entropy", pair() | {"label": False}, "kto"),
        ("cross_entropy", pair() | {"label": 0}, "kto"),
        ("dpo", pair(), "cross_entropy"),
        ("simpo", [user(ASK), assistant(GOOD)], "cross_entropy"),
        ("orpo", pair() | {"label": True}, "kto"),
        ("kto", chat(user(ASK), assistant(GOOD)), "cross_entropy"),
        ("kto", {"text": "Hello"}, "cross_entropy"),
        ("kto", PAIR, "dpo"),
    ],
)
def test_data_of_another_kind_is_refused_with_the_loss_that_fits(bench, loss, row, fitting):
    assert f'"{fitting}"' in bench.error([row, row], spec={"loss": {"type": loss}}, skip_invalid_rows=True)


@pytest.mark.parametrize(
    ("spec", "row", "expected"),
    [
        (DPO, {"prompt": ASK, "chosen": GOOD}, "has no rejected"),
        (DPO, PAIR | {"chosen": None}, "the chosen is null"),
        (DPO, PAIR | {"chosen": {"a": 1}}, "should be text"),
        (DPO, {"q": ASK, "good": GOOD, "bad": BAD}, '"chosen": "..."'),
        (DPO, {"q": ASK, "chosen": "the fox", "rejected": "the hen"}, '{"prompt": "q"}'),
        (DPO, PAIR | {"passage": "P"}, '{"input": "passage"}'),
        (DPO, PAIR | {"label": 0}, "'label', which is not read"),
        (DPO, PAIR | {"prompt": None}, "the prompt is null"),
        (KTO, pair() | {"label": "good"}, "true or false"),
        (KTO, {"text": ASK, "label": 1}, "no prompt and response"),
    ],
)
def test_a_faulty_row_is_explained(bench, spec, row, expected):
    assert expected in bench.error([row], spec=spec)
