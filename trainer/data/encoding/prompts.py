"""Rows as prompts to continue.

Each becomes an example of the prompt and one stand-in token, whose place a continuation will take.
"""

from collections.abc import Iterable

import numpy as np

from tuneyard.core.spec import Spec
from tuneyard.reading.records import IGNORE_INDEX, Chat, Ids, Tokens

from ..chunks import Chunk
from ..text_encoder import TextEncoder
from .row_encoder import EncodedRow, RowEncoder


class PromptEncoder(RowEncoder):
    needs_response = False

    def __init__(self, spec: Spec, encoder: TextEncoder, context: int | None, vocab_size: int) -> None:
        super().__init__(spec, encoder, context, vocab_size)
        self._train_on_all = spec.data.train_on == "all"
        self._characters = spec.data.from_teacher.prompt_characters if spec.data.from_teacher else None

    def _encode_texts(self, texts: list[tuple[EncodedRow, str]]) -> None:
        beginnings = [text[: self._characters].rstrip() for _, text in texts]
        for (outcome, _), text, ids in zip(texts, beginnings, self.encoder.encode(beginnings), strict=True):
            prompt = self.with_special_tokens(ids, Chunk(text, "", first=True, last=False))
            self._finish_prompt(outcome, prompt, {self.encoder.end_id}, is_trained=True)

    def _encode_chat(self, outcome: EncodedRow, chat: Chat) -> None:
        prompt = self.chats.prompt(chat, outcome.notes)
        self._finish_prompt(outcome, prompt, self.chats.stop_ids, is_trained=self._train_on_all)

    def _finish_tokens(self, outcome: EncodedRow, row: Tokens) -> None:
        """The prompt is what the labels leave out at the start, or else the whole row."""
        first_target = int(np.argmax(row.labels[1:] != IGNORE_INDEX)) + 1 if len(row.labels) > 1 else 1
        prompt = row.input_ids[:first_target] if first_target > 1 else row.input_ids
        self._finish_prompt(outcome, prompt, {self.encoder.end_id}, is_trained=self._train_on_all)

    def _finish_prompt(self, outcome: EncodedRow, prompt: Ids, end_ids: Iterable[int], *, is_trained: bool) -> None:
        ids = np.append(prompt, np.int32(self.encoder.end_id))
        labels = ids.copy()
        if not is_trained or len(ids) > self.max_length:
            labels[:-1] = IGNORE_INDEX
        self._finish(outcome, [Tokens(ids, labels)], [])
        outcome.end_ids = set(end_ids)
