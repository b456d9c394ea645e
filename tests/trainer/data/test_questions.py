"""Held-out rows as questions."""

import json

import pytest

from tests.support.rows import chat_rows

CALL = {"type": "function", "function": {"name": "find", "arguments": '{"word": "fox"}'}}
TOOLS = [{"name": "find", "parameters": {"type": "object"}}]
WITH_CALL = [
    {"role": "user", "content": "Find it"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "here"},
    {"role": "assistant", "content": "<think>Easy.</think> It is here."},
]


def asked(bench, rows, evaluation=None, **data):
    data = {"eval": bench.write("eval.jsonl", rows)} | data
    return list(bench.rows(chat_rows(2), spec={"evaluation": evaluation or {}}, **data).questions)


def test_the_prompt_is_the_example_up_to_its_last_answer(bench):
    chat = chat_rows(1, "First.")[0]["messages"] + chat_rows(2, " Second. ")[1]["messages"]
    held_out = bench.write("eval.jsonl", [{"messages": chat, "id": 7}])
    data = bench.rows(chat_rows(2), eval=held_out, system="Be brief.")
    [each] = data.questions
    ids = data.eval.take([0])[0].input_ids.tolist()
    assert each.prompt == ids[: len(each.prompt)]
    assert bench.tokenizer.decode(ids[len(each.prompt) :]).strip().startswith("Second.")
    assert (each.question.prompt, each.question.expected, each.question.item["id"]) == ("Is 1 odd?", "Second.", 7)
    assert [message["role"] for message in each.question.messages] == ["system", "user", "assistant", "user"]


def test_a_call_is_asked_for_unless_no_grader_reads_calls_and_reasoning_is_left_out(bench, new_tokenizer):
    bench.tokenizer, rows = new_tokenizer(template=None), [{"messages": WITH_CALL, "tools": TOOLS}]
    [call] = asked(bench, rows)
    assert call.question.expected_calls == [{"name": "find", "arguments": {"word": "fox"}}]
    assert call.question.expected == '<call>{"name": "find", "arguments": {"word": "fox"}}</call>'
    [text] = asked(bench, rows, {"graders": [{"type": "similarity"}]})
    assert (text.question.expected, text.question.expected_calls) == ("It is here.", [])


def test_what_the_template_writes_around_an_answer_is_no_part_of_it(bench, new_tokenizer):
    turn = "{{ '<r>' ~ m.content ~ '</r>' if m.role == 'assistant' else m.content }}"
    template = f"{{% for m in messages %}}<|open|>{{{{ m.role }}}}\n{turn}<|close|>{{% endfor %}}"
    bench.tokenizer = new_tokenizer(template=template + "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}")
    questions = bench.rows(chat_rows(2), eval=bench.write("eval.jsonl", chat_rows(1))).questions
    assert [each.question.expected for each in questions] == ["Aye."]
    assert questions.answers.read("<think>Hm</think>\n<r>No.</r>") == ("Hm", "No.")


def test_only_held_out_rows_are_asked_even_where_rows_share_a_line(bench):
    rows = [json.dumps({"prompt": f"Question {number}", "response": "a"}) for number in range(24)]
    text = "[\n" + ",\n".join([*rows[:2], ", ".join(rows[2:])]) + "\n]"
    data = bench.rows(text, "train.json", eval_fraction=0.25)
    held_out = [bench.tokenizer.decode(each.input_ids) for each in data.eval.take(range(6))]
    assert len(data.questions) == data.questions.available == 6
    for each, example in zip(data.questions, held_out, strict=True):
        assert example.startswith(bench.tokenizer.decode(each.prompt))


def test_the_split_seed_alone_chooses_what_is_held_out_and_graded(bench):
    def lines(seed, split_seed):
        spec = {"training": {"seed": seed}, "evaluation": {"max_graded": 5}}
        data = bench.rows(chat_rows(40), eval_fraction=0.5, split_seed=split_seed, spec=spec)
        assert data.questions.available == 20
        return data.eval.column("line").tolist(), [each.line for each in data.questions]

    held_out, graded = lines(1, None)
    assert len(graded) == 5
    assert set(graded) < set(held_out)
    assert (held_out, graded) == lines(2, 1) != lines(1, 2)


def test_token_ids_are_asked_for_their_last_run_of_targets(bench):
    ids = bench.tokenizer.encode("q1 a1 q2 Answer", add_special_tokens=False)
    labels = [-100, -100, ids[2], *[-100] * (len(ids) - 4), ids[-1]]
    [each] = asked(bench, [{"input_ids": ids, "labels": labels}, {"input_ids": ids}])
    assert (each.prompt, each.question.expected) == (ids[:-1], "Answer")


@pytest.mark.parametrize(("rows", "evaluation"), [([{"text": "Plain."}], {}), (chat_rows(1), {"graders": []})])
def test_nothing_is_read_again_where_nothing_can_be_graded(bench, rows, evaluation):
    assert (
        bench.rows(chat_rows(2), eval=bench.write("e.jsonl", rows), spec={"evaluation": evaluation}).questions is None
    )
