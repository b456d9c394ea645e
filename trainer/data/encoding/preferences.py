"""Preference data as examples: two for a pair, the chosen answer first, and one for a labelled row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tuneyard.core.spec import Spec
from tuneyard.reading.records import IGNORE_INDEX, Chat, Labelled, Note, Pair, Record, Text, Tokens, UnusableRowError
from tuneyard.reading.rows.preferences import LabelledShapes, PairShapes, identical, no_shared_start
from tuneyard.reading.rows.shapes import Shapes

from ..text_encoder import TextEncoder, shared_length
from .row_encoder import EncodedRow, RowEncoder


class PreferenceEncoder(RowEncoder):
    def __init__(self, spec: Spec, encoder: TextEncoder, context: int | None, vocab_size: int) -> None:
        super().__init__(spec, encoder, context, vocab_size)
        self._shapes = PairShapes if spec.loss.feedback == "pairs" else LabelledShapes

    def encode(self, rows: Sequence[tuple[Any, Shapes]]) -> list[EncodedRow]:
        outcomes = [EncodedRow() for _ in rows]
        for outcome, (value, shapes) in zip(outcomes, rows, strict=True):
            try:
                self._encode_row(outcome, shapes.read(value, outcome.notes))
            except UnusableRowError as error:
                outcome.dropped = error.note
        return outcomes

    def _encode_row(self, outcome: EncodedRow, record: Record) -> None:
        assert isinstance(record, Pair | Labelled)
        sides = [record.chosen, record.rejected] if isinstance(record, Pair) else [record.chat]
        outcome.last_is_rejected = isinstance(record, Pair) or not record.is_desirable
        if texts := [each.text for each in sides if isinstance(each, Text)]:
            outcome.shape, end_ids, examples = "text", [self.encoder.end_id], self._of_texts(texts, outcome.notes)
        else:
            outcome.shape, end_ids = "chat", self.chats.stop_ids
            examples = [self._of_chat(each, outcome.notes) for each in sides if isinstance(each, Chat)]
        if len(examples) == 2 and np.array_equal(examples[0].labels, examples[1].labels):
            identical()
        self._finish(outcome, examples, end_ids)

    def _of_chat(self, chat: Chat, notes: list[Note]) -> Tokens:
        *earlier, example = self.chats.examples(chat, notes)
        self._require_room(len(example.input_ids))
        if earlier:
            message = "the chat template rewrites the start of an answer that has several turns; keep only one turn"
            raise UnusableRowError("several_turns", message)
        return example

    def _of_texts(self, texts: list[str], notes: list[Note]) -> list[Tokens]:
        """With no prompt of their own, the tokens that they begin with alike take its place."""
        sides = self.text_ids([self.checked_text(text, notes) for text in texts])
        self._require_room(max(map(len, sides)))
        prompt = min(shared_length(*(ids.tolist() for ids in sides)), *(len(ids) - 1 for ids in sides))
        if prompt <= len(self.encoder.leading_ids):
            no_shared_start()
        return [Tokens(ids, np.where(np.arange(len(ids)) < prompt, np.int32(IGNORE_INDEX), ids)) for ids in sides]

    def _require_room(self, length: int) -> None:
        """Cutting could take away all that sets two answers apart."""
        if length > self.max_length:
            remedy = "raise data.max_length" if self._may_cut else "extend the context with model.context"
            message = f"the prompt and an answer are over the limit of {self.max_length:,} tokens; {remedy}"
            raise UnusableRowError("too_long", message)
