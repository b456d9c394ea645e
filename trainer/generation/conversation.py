"""Talking to an exported model, as whoever takes it away will: with its own template and generation settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer
from transformers.utils import logging as transformers_logging

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import ModelOptions
from tuneyard.reading.records import BrokenRowError, Message

from ..data.chat.dialect import Dialect
from ..data.chat.templates import ChatTemplate
from ..data.tokenizer import prompt_ids
from ..modeling.config import context_length
from ..modeling.loading import load_for_inference
from .decoding import ModelSettings, Request
from .generator import Generator


class _Streamer(TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, stop_ids: list[int], write: Callable[[str], None]) -> None:
        super().__init__(tokenizer)
        self._stop_ids, self._write = stop_ids, write
        self.text = ""

    def put(self, value: torch.Tensor) -> None:
        # Other special tokens are shown: a model may have been taught to write them.
        if int(value) not in self._stop_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self._write(text)


class Conversation:
    """Without a chat template, or with `raw`, each prompt is a text of its own to continue."""

    def __init__(self, folder: Path, *, system: str | None, raw: bool, trust_remote_code: bool) -> None:
        transformers_logging.disable_progress_bar()
        self._model = _load(folder, trust_remote_code)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self.is_chat = bool(self._tokenizer.chat_template) and not raw
        if system is not None and not self.is_chat:
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, "Plain text has no system message. Leave --system out.")
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []

    def clear(self) -> None:
        self._turns = []

    def answer(
        self, text: str, write: Callable[[str], None], *, temperature: float | None, max_new_tokens: int
    ) -> list[str]:
        """`write` gets the answer as it comes. Returns notes on what was left out. A broken-off turn is forgotten."""
        context = context_length(self._model.config) or 1 << 62
        turns, notes = [*self._turns, {"role": "user", "content": text}], []
        while len(ids := self._encode(turns)) + min(max_new_tokens, context // 2) > context and len(turns) > 1:
            turns, notes = turns[2:], ["The oldest turns no longer fit the model's context."]
        if not 0 < len(ids) < context:
            cause = f"has {len(ids):,} tokens, which fill the model's context; shorten it" if ids else "is empty"
            raise RunError(ErrorCode.DATA_INVALID, f"The prompt {cause}.")

        sampling: dict[str, object] = {} if temperature is None else {"do_sample": temperature > 0}
        sampling |= {"temperature": temperature} if temperature else {}
        generator = Generator(self._model, ModelSettings(sampling))
        streamer = _Streamer(self._tokenizer, generator.stop_ids, write)
        [answer] = generator.generate([Request(ids, max_new_tokens)], streamer.put)
        streamer.end()
        if self.is_chat:
            self._turns = [*turns, {"role": "assistant", "content": streamer.text}]
        return notes if answer[-1] in generator.stop_ids else [*notes, f"Cut off after {len(answer):,} tokens."]

    def _encode(self, turns: list[Message]) -> list[int]:
        if not self.is_chat:
            return prompt_ids(self._tokenizer, turns[-1]["content"], chat=False)
        try:
            text = Dialect(ChatTemplate(self._tokenizer)).render([*self._opening, *turns], prompt=True)
        except BrokenRowError as error:
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, f"This model cannot take that chat: {error}.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _load(folder: Path, trust_remote_code: bool) -> Any:
    has_gpu = torch.cuda.is_available()
    # Most CPUs are slow in 16 bits.
    dtype = torch.bfloat16 if has_gpu and torch.cuda.is_bf16_supported() else torch.float32
    options = ModelOptions(name=str(folder), trust_remote_code=trust_remote_code)
    return load_for_inference(folder, options, dtype).to("cuda" if has_gpu else "cpu")
