"""`tuneyard chat` against transformers' own `generate`, on tiny random models."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.api import SPEC, running_job
from tests.support.serving import playing_server
from tests.support.stored import write_files
from tuneyard.cli.commands import chat
from tuneyard.core.chats import Refused
from tuneyard.core.text import printable_lines

GREEDY = ("--temperature", 0, "--max-new-tokens", 6)


@pytest.fixture(scope="module")
def folder(models):
    # With larger weights, an answer depends on all of the prompt.
    return models("llama", tie_word_embeddings=False, initializer_range=0.5)


def continuation(folder, text):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text, return_tensors="pt").input_ids
    output = AutoModelForCausalLM.from_pretrained(folder).generate(ids, do_sample=False, max_new_tokens=6)
    return tokenizer.decode(output[0, ids.shape[1] :])


def answers(folder, *prompts, system=None):
    """What is printed in a conversation."""
    tokenizer, printed = AutoTokenizer.from_pretrained(folder), ""
    messages = [{"role": "system", "content": system}] if system else []
    for prompt in prompts:
        messages.append({"role": "user", "content": prompt})
        answer = continuation(
            folder, tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )
        messages.append({"role": "assistant", "content": answer})
        printed += f"{printable_lines(answer)}\n"
    return printed


def test_piped_lines_are_turns_of_one_conversation(tuneyard, folder):
    result = tuneyard("chat", folder, "--system", "Be brief.", *GREEDY, input="Hi\r\n\nAnd?\n")
    assert result.stdout == answers(folder, "Hi", "And?", system="Be brief.")
    assert result.stdout != answers(folder, "Hi", system="Be brief.") + answers(folder, "And?", system="Be brief.")
    assert "Cut off after 6 tokens" in result.stderr


def test_a_terminal_chat_outlives_ctrl_c_and_a_bad_prompt(tuneyard, folder, monkeypatch):
    typed = iter(["Hi", KeyboardInterrupt(), "x" * 200, "And?", "/clear", "Hi", EOFError()])

    def type_next(_prompt):
        if isinstance(line := next(typed), BaseException):
            raise line
        return line

    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    monkeypatch.setattr(chat, "input", type_next, raising=False)
    result = tuneyard("chat", folder, *GREEDY, input=Terminal())
    assert result.stdout == answers(folder, "Hi", "And?") + answers(folder, "Hi") + "\n"
    assert "fill the model's context" in result.stderr


def test_old_turns_make_room_and_say_so(tuneyard, folder):
    result = tuneyard("chat", folder, *GREEDY, input=f"{'a' * 60}\n{'b' * 60}\n")
    assert result.stdout == answers(folder, "a" * 60) + answers(folder, "b" * 60)
    assert "no longer fit" in result.stderr


def test_raw_text_is_continued(tuneyard, folder):
    assert (
        tuneyard("chat", folder, "Once", "--raw", *GREEDY).stdout
        == f"{printable_lines(continuation(folder, 'Once'))}\n"
    )


def test_an_answer_ends_at_its_end_token_without_showing_it(tuneyard, folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(tokenizer("Once", return_tensors="pt").input_ids, do_sample=False, max_new_tokens=3)[0, 4:]
    model.generation_config.eos_token_id = [0, int(ids[2])]
    model.generation_config.save_pretrained(shutil.copytree(folder, "run/model"))
    result = tuneyard("chat", "run", "Once", "--raw", *GREEDY)
    assert (result.stdout, result.stderr) == (f"{printable_lines(tokenizer.decode(ids[:2]))}\n", "")


@pytest.mark.slow
def test_a_job_is_asked_on_the_service_as_it_was_trained(tuneyard, service):
    job_id, folder = running_job(service, data=SPEC["data"] | {"system": "Sort it."})
    assert "is running" in tuneyard("chat", job_id, "Hi", status=1).stderr
    write_files(folder, {"checkpoints/step-000004/manifest.json": "{}"})

    def play():
        with playing_server(service.store, f"job:{job_id}@4") as rank:
            first = rank.hear()
            rank.say(Refused(id=first.id, code="plain_text_only", message="No template.", param="messages"))
            return [first, rank.answer("\x1b[2J", "there"), rank.answer("so", finish_reason="length")]

    with ThreadPoolExecutor(1) as thread:
        asks = thread.submit(play)
        result = tuneyard("chat", f"{job_id[4:12]}@4", "--base", input="Hi\nAnd\n")
    assert (result.stdout, result.stderr) == (printable_lines("\x1b[2Jthere\nso\n"), "[Cut off after 2 tokens.]\n")
    said = [[each["content"] for each in ask.messages] for ask in asks.result() if ask.of_base]
    assert said == [["Sort it.", "Hi"], ["Hi"], ["And"]]


def test_what_is_no_model_is_named(tuneyard, folder):
    weights = Path(shutil.copytree(folder, "cut"), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    for name, cause in {"none": "neither a folder nor", ".": "holds no model", "cut": "damaged"}.items():
        assert cause in tuneyard("chat", name, "Hi", status=1).stderr
