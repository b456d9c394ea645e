"""One rule, over every chat template that trl installs.

Each answer is trained after exactly the prompt that inference builds for it, up to and including a marker that stops
generation, and nothing that a user or a tool said is a target.
"""

import json
import re
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from tests.trainer.data.samples import assistant, user
from tuneyard.core.spec import Spec
from tuneyard.reading.records import IGNORE_INDEX, BrokenRowError, Chat
from tuneyard.trainer.data.chat.answers import AnswerFormat
from tuneyard.trainer.data.chat.encoder import ChatEncoder
from tuneyard.trainer.data.chat.templates import FIXED_DATE
from tuneyard.trainer.data.text_encoder import text_encoder

pytestmark = pytest.mark.slow

TEMPLATES = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
# What these families' generation settings stop on, beside the end token.
STOPS = {
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
}
TAG = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]")
# Tokenizers leave these as text, or as added tokens that are not special.
ORDINARY = re.compile(r"</?[a-z_:]+(=\w*)?>")

SYSTEM = {"role": "system", "content": "GIVEN rules"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "GIVEN tool", "parameters": SCHEMA}}]


def calls(*cities, content="", **more):
    made = [
        {"id": f"{city:0<9}", "type": "function", "function": {"name": "forecast", "arguments": {"city": city}}}
        for city in cities
    ]
    return assistant(content, tool_calls=made, **more)


def result(city):
    return {"role": "tool", "content": f"GIVEN by {len(city)}", "name": "forecast", "tool_call_id": f"{city:0<9}"}


FIRST, SECOND = user("GIVEN first"), user("GIVEN second")
CHATS = {
    "one turn": [FIRST, assistant("Hello there")],
    "several": [FIRST, assistant("Hello there"), SECOND, assistant("Answer"), user("GIVEN third"), assistant("Fox")],
    "system": [SYSTEM, FIRST, assistant("Hello there"), SECOND, assistant("Answer")],
    "reasoning": [
        FIRST,
        assistant("Hello there", reasoning_content="Pondering"),
        SECOND,
        assistant("Answer", reasoning_content="Musing"),
    ],
    "inline reasoning": [
        FIRST,
        assistant("<think>\nPondering\n</think>\n\nHello there"),
        SECOND,
        assistant("<think>Musing</think>Answer"),
    ],
    "call": [FIRST, calls("Oslo"), result("Oslo"), assistant("Answer"), SECOND, assistant("Fox")],
    "text beside a call": [FIRST, calls("Oslo", content="Looking"), result("Oslo"), assistant("Answer")],
    "reasoning before a call": [
        FIRST,
        calls("Oslo", reasoning_content="Pondering"),
        result("Oslo"),
        assistant("Answer", reasoning_content="Musing"),
    ],
    "calls at once": [FIRST, calls("Oslo", "Bergen"), result("Oslo"), result("Bergen"), assistant("Answer")],
}


def tokenizer_for(path, byte_pairs, folder):
    source = path.read_text(encoding="utf-8")
    tags = sorted(set(TAG.findall(source)))
    backend = Tokenizer.from_str(byte_pairs)
    backend.add_tokens([tag for tag in tags if ORDINARY.fullmatch(tag) and "_of_" not in tag])
    backend.add_special_tokens([tag for tag in tags if backend.token_to_id(tag) is None])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source, name_or_path=str(folder)
    )
    stops = [stop for family, stops in STOPS.items() if path.stem.startswith(family) for stop in stops if stop in tags]
    ids = tokenizer.convert_tokens_to_ids(stops)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return tokenizer, ids


def at_inference(tokenizer, messages, tools, options):
    """The prompt in the first form of messages that the template takes, or nothing if it takes none."""

    def as_parts(message):
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    def as_text(message):
        made = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message.get("tool_calls", [])
        ]
        return message | {"tool_calls": made} if made else message

    for form in (dict, as_text, as_parts):
        try:
            text = tokenizer.apply_chat_template(
                [form(message) for message in messages],
                tools=tools,
                add_generation_prompt=True,
                tokenize=False,
                **options,
            )
        except (TemplateError, TypeError):
            continue
        if FIRST["content"] in text and "{'city'" not in text:
            return text
    return ""


def trained_runs(examples):
    """For each run of targets, the ids before it and its own."""
    for ids, labels in ((example.input_ids.tolist(), example.labels.tolist()) for example in examples):
        for is_target, run in groupby(range(len(ids)), key=lambda place: labels[place] != IGNORE_INDEX):
            if is_target:
                places = list(run)
                yield ids[: places[0]], [labels[place] for place in places]


def one_after_the_other(messages):
    return [FIRST, calls("Oslo"), result("Oslo"), calls("Bergen"), result("Bergen"), messages[-1]]


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_each_answer_follows_its_prompt_and_ends_with_a_stop(path, byte_pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: FIXED_DATE))
    tokenizer, published_stops = tokenizer_for(path, byte_pairs, tmp_path)
    chats = ChatEncoder(Spec.model_validate({"model": "tiny", "data": {"train": "a"}}), text_encoder(tokenizer))

    for name, messages in CHATS.items():
        tools, options, remarks = TOOLS if "call" in name else None, {}, []
        trained = [message["role"] == "assistant" for message in messages]
        try:
            try:
                examples = chats.examples(Chat(messages, trained, tools), remarks)
            except BrokenRowError as error:
                if not (advice := re.search(r"chat_template_kwargs to (\{.*\})", str(error))):
                    raise
                options = json.loads(advice[1])
                examples = chats.examples(Chat(messages, trained, tools, options), remarks)
        except BrokenRowError as error:
            # Only what inference cannot do either may fail.
            prompt = at_inference(tokenizer, messages[:-1], tools, options)
            needed = {"system": [SYSTEM["content"]]}.get(name, ["GIVEN tool", "Oslo", "GIVEN by"] if tools else [])
            assert not all(text in prompt for text in needed), f"{name}: {error}"  # noqa: PT017
            continue

        reasons = {remark.reason for remark in remarks}
        messages = one_after_the_other(messages) if "calls_split" in reasons else messages
        # A template that knows no thought in an answer's text gets it under its own key, as a server hands it back.
        if name == "inline reasoning" and "Pondering" in (text := at_inference(tokenizer, messages[:3], None, options)):
            messages = CHATS["reasoning"] if text.partition("GIVEN")[2].count("</think>") > 1 else messages
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        runs = list(trained_runs(examples))
        assert len(runs) == len(answers), name
        for index, (before, targets) in zip(answers, runs, strict=True):
            prompt, answer = at_inference(tokenizer, messages[:index], tools, options), tokenizer.decode(targets)
            assert before == tokenizer.encode(prompt, add_special_tokens=False), name
            assert "GIVEN" not in answer, name
            stops = published_stops or chats.stop_ids
            assert [target in stops for target in targets] == [False] * (len(targets) - 1) + [True], (name, answer)

            words = re.findall(r"Pondering|Musing|Hello there|Answer|Fox|Looking|Oslo|Bergen", str(messages[index]))
            lost = {word for word in words if word not in answer}
            assert lost <= ({"Looking"} if "left_out_by_template" in reasons else set()), (name, answer)
            turn = prompt.rpartition("GIVEN")[2] + answer
            assert turn.count("<think>") <= min(turn.count("</think>"), 1), (name, turn)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_written_answer_is_read_back_without_its_reasoning_and_markers(path, byte_pairs, tmp_path):
    tokenizer, _ = tokenizer_for(path, byte_pairs, tmp_path)
    encoder = ChatEncoder(Spec.model_validate({"model": "a", "data": {"train": "a"}}), text_encoder(tokenizer))
    read = AnswerFormat.of(encoder.turns).read
    assert read(encoder.last_answer(Chat(CHATS["one turn"], [False, True]))) == ("", "Hello there")
    with suppress(BrokenRowError):  # Its prompt turns thinking off.
        assert read(encoder.last_answer(Chat(CHATS["reasoning"][:2], [False, True]))) == ("Pondering", "Hello there")
