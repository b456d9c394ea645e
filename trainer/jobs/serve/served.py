"""A loaded model, used as whoever takes it away will use it: with its own template and generation settings."""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from transformers import AutoTokenizer

from tuneyard.core.chats import Ask, Refused, Reply
from tuneyard.core.launch.metering import Activity
from tuneyard.core.spec import ModelOptions
from tuneyard.reading.records import BrokenRowError, Chat, UnusableRowError, excerpt

from ...data.chat.stops import known_stops
from ...data.chat.templates import USE_ANOTHER, ChatTemplate
from ...data.chat.turns import Turns
from ...data.tokenizer import prompt_ids
from ...generation.decoding import ModelSettings, Request, SeededDraws, likeliest
from ...generation.generator import Generator
from ...generation.streams import Stream, Streams
from ...modeling.config import context_length, load_config
from ...modeling.loading import load_for_inference, stop_token_ids
from ...runtime.gpus import has_bf16
from ...runtime.limits import limiter
from .answer import Answer

# It is for a spec, and a chat has none.
_ADVICE = re.compile(rf"(, or|;) {re.escape(USE_ANOTHER)}")


class RefusedError(Exception):
    def __init__(self, ask: Ask, code: str, message: str, param: str | None) -> None:
        self.reply = Refused(id=ask.id, code=code, message=message, param=param)


class ServedModel:
    def __init__(self, folder: Path, options: ModelOptions, device: torch.device, *, is_chat: bool = False) -> None:
        """With `is_chat`, a model that has no chat template gets the one that training would give it."""
        # Most CPUs are slow in 16 bits.
        is_narrow = has_bf16(device) and load_config(folder, options, may_be_quantized=True).dtype != torch.float32
        self.model = load_for_inference(folder, options, torch.bfloat16 if is_narrow else torch.float32).to(device)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
        self.is_chat = is_chat or bool(self._tokenizer.chat_template)
        settings = self.model.generation_config
        if is_chat or not stop_token_ids(settings):
            ids = [*stop_token_ids(settings), self._tokenizer.eos_token_id]
            settings.eos_token_id = list(dict.fromkeys(each for each in ids if each is not None))
        self._generator = Generator(self.model, likeliest(self.model))
        self.streams = Streams(self._generator)
        self._turns = lru_cache(maxsize=8)(self._learn)

    def stream(self, ask: Ask, send: Callable[[Reply], None]) -> Stream:
        """Add it to `streams` to have it answered."""
        with limiter.doing(Activity.TEMPLATE):
            prompt, after_thought = self._chat(ask) if self.is_chat and not ask.raw else self._text(ask)
        room = (context := context_length(self.model.config) or 1 << 62) - len(prompt)
        if not prompt:
            raise RefusedError(ask, "invalid_request", "The prompt is empty.", "messages")
        if room < 1:
            message = f"The prompt has {len(prompt):,} tokens, which fill the model's context of {context:,}."
            raise RefusedError(ask, "context_length_exceeded", f"{message} Shorten it.", "messages")
        # Other special tokens than the last are shown: a model may have been taught to write them.
        answer = Answer(ask, partial(self._tokenizer.decode, clean_up_tokenization_spaces=False), after_thought, send)

        def on_token(token: int) -> None:
            has_stopped = token in self._generator.stop_ids
            stream.is_over = answer.update(stream.tokens, len(prompt), has_stopped=has_stopped, is_over=stream.is_over)

        seed = secrets.randbits(64) if ask.seed is None else ask.seed % (1 << 64)
        request = Request(prompt, min(ask.max_tokens, room), divmod(seed, 1 << 32))
        stream = Stream(request, self._decoding(ask), on_token, is_alone=ask.seed is not None)
        return stream

    def _decoding(self, ask: Ask) -> SeededDraws | ModelSettings:
        own, temperature = self.model.generation_config, ask.temperature
        if temperature is None and (own.do_sample or ask.top_p is not None):
            temperature = 1 if own.temperature is None else own.temperature
        top_p = next(each for each in (ask.top_p, own.top_p, 1) if each is not None)
        if not temperature or not top_p:
            return likeliest(self.model)
        plain = SeededDraws(max(temperature, 1e-6), top_p, self.model.config.get_text_config().vocab_size)
        return replace(plain, repetition_penalty=own.repetition_penalty or 1, top_k=own.top_k or 0)

    def _learn(self, options: str) -> Turns:
        template = ChatTemplate(self._tokenizer, json.loads(options), at_fixed_date=False)
        return Turns(template, known_stops(self._tokenizer))

    def _chat(self, ask: Ask) -> tuple[list[int], Callable[[str], str]]:
        try:
            turns = self._turns(json.dumps(ask.template_options, sort_keys=True))
            text = turns.prompt(Chat(ask.messages, [False] * len(ask.messages), ask.tools), [])
        except (BrokenRowError, UnusableRowError) as error:
            cause = _ADVICE.sub("", str(error))
            param = "tools" if "list of tools" in cause else "chat_template_kwargs" if "an option" in cause else None
            message = f"This model cannot take that chat: {cause}."
            raise RefusedError(ask, "invalid_request", message, param or "messages") from error
        for name in ask.template_options:
            if not turns.dialect.template.mentions(name):
                message = f"The chat template has no option {excerpt(name)}. Remove it."
                raise RefusedError(ask, "invalid_request", message, "chat_template_kwargs")
        ids = list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return ids, lambda written: turns.reasoning.split({"content": written})[1]["content"]

    def _text(self, ask: Ask) -> tuple[list[int], Callable[[str], str]]:
        if [each["role"] for each in ask.messages] != ["user"] or ask.tools or ask.template_options:
            why = "With raw, the model" if ask.raw else "This model has no chat template, so it"
            message = f"{why} continues plain text. Send that as one message of the user's, with no system or tools."
            raise RefusedError(ask, "plain_text_only", message, "messages")
        return prompt_ids(self._tokenizer, ask.messages[0]["content"], chat=False), str
