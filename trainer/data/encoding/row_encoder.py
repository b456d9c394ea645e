"""The examples of each row: token ids and labels, within the length limit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuneyard.core.spec import BLOCK_LENGTH, Columns, Spec
from tuneyard.reading.records import (
    IGNORE_INDEX,
    BrokenRowError,
    Chat,
    Ids,
    Note,
    Text,
    Tokens,
    UnusableRowError,
    require_unicode,
)
from tuneyard.reading.rows.shapes import Shapes

from ..chat.encoder import ChatEncoder, read_as_token
from ..chunks import Chunk, cut_into_chunks, encode_chunks
from ..text_encoder import TextEncoder

_MAX_LENGTH = 2**24  # For a model that states no context.


@dataclass
class EncodedRow:
    """What became of a row: its examples, or the reason why there are none."""

    shape: str = ""
    examples: list[Tokens] = field(default_factory=list)
    full_length: int = 0
    """Of its longest example, if anything was cut."""
    end_ids: set[int] = field(default_factory=set)
    dropped: Note | None = None
    notes: list[Note] = field(default_factory=list)


class RowEncoder:
    """Keeps no state between rows, so several threads can use it at once."""

    needs_response = True

    def __init__(self, spec: Spec, encoder: TextEncoder, context: int | None, vocab_size: int) -> None:
        self.encoder = encoder
        self.max_length = spec.data.max_length or context or _MAX_LENGTH
        # Of blocks, windows and the parts of a long document.
        self.part_length = spec.data.max_length or min(BLOCK_LENGTH, self.max_length)
        self.chats = ChatEncoder(spec, encoder, self.max_length)
        self._data, self._vocab_size, self._graded = spec.data, vocab_size, spec.graded_columns
        self._may_cut = spec.data.max_length is not None

    def shapes(self, columns: Columns | None) -> Shapes:
        columns, system = columns or self._data.columns, self._data.system
        return Shapes(columns, self._vocab_size, system=system, needs_response=self.needs_response, graded=self._graded)

    def encode(self, rows: Sequence[tuple[Any, Shapes]]) -> list[EncodedRow]:
        outcomes = [EncodedRow() for _ in rows]
        texts: list[tuple[EncodedRow, str]] = []
        for outcome, (value, shapes) in zip(outcomes, rows, strict=True):
            try:
                record = shapes.read(value, outcome.notes)
                if isinstance(record, Chat):
                    outcome.shape = "chat"
                    self._encode_chat(outcome, record)
                elif isinstance(record, Tokens):
                    outcome.shape = "tokens"
                    self._finish_tokens(outcome, record)
                else:
                    assert isinstance(record, Text), "running text is only read for blocks"
                    outcome.shape = "text"
                    texts.append((outcome, self.checked_text(record.text, outcome.notes)))
            except UnusableRowError as error:
                outcome.dropped = error.note
        self._encode_texts(texts)
        return outcomes

    def checked_text(self, text: str, notes: list[Note], *, allow_blank: bool = False) -> str:
        if not allow_blank and not text.strip():
            raise UnusableRowError("empty", "the text is empty")
        notes += [read_as_token(literal) for literal in dict.fromkeys(self.chats.literal.findall(text))]
        return require_unicode(text)

    def with_special_tokens(self, ids: Ids, chunk: Chunk, *, end: bool = True) -> Ids:
        """A document's ids with its start and end tokens, unless its text spells them out."""
        lead, end_id = self.encoder.leading_ids, self.encoder.end_id
        if chunk.first and not np.array_equal(ids[: len(lead)], lead):
            ids = np.concatenate([lead, ids])
        if end and chunk.last and not chunk.text.rstrip().endswith(self.encoder.tokenizer.eos_token):
            ids = np.append(ids, np.int32(end_id))
        return ids

    def _encode_texts(self, texts: list[tuple[EncodedRow, str]]) -> None:
        chunked = [list(cut_into_chunks([text])) for _, text in texts]
        firsts = encode_chunks(self.encoder, [chunks[0] for chunks in chunked])
        for (outcome, _), chunks, first in zip(texts, chunked, firsts, strict=True):
            parts = [first, *(encode_chunks(self.encoder, [chunk])[0] for chunk in chunks[1:])]
            ids = np.concatenate(
                [self.with_special_tokens(part, chunk) for part, chunk in zip(parts, chunks, strict=True)]
            )
            self._finish(outcome, [Tokens(part, part) for part in self._split(ids)], [self.encoder.end_id])

    def _split(self, ids: Ids) -> list[Ids]:
        cuts = [] if self._may_cut else list(range(self.part_length, len(ids), self.part_length))
        if cuts and cuts[-1] == len(ids) - 1:  # Alone, the end token would be no target.
            cuts[-1] -= 1
        return np.split(ids, cuts)

    def _encode_chat(self, outcome: EncodedRow, chat: Chat) -> None:
        self._finish(outcome, self.chats.examples(chat, outcome.notes), self.chats.stop_ids)

    def _finish_tokens(self, outcome: EncodedRow, row: Tokens) -> None:
        self._finish(outcome, [row], [self.encoder.end_id])

    def _finish(self, outcome: EncodedRow, group: Sequence[Tokens], end_ids: Iterable[int]) -> None:
        longest = max(len(whole.input_ids) for whole in group)
        if longest > self.max_length and not self._may_cut:
            outcome.dropped = BrokenRowError(
                f"is longer than the model's context of {self.max_length:,} tokens; shorten it, extend the context "
                "with model.context, or set data.max_length to have it cut"
            ).note
            return
        for whole in group:
            labels = whole.labels[: self.max_length].copy()
            labels[:1] = IGNORE_INDEX
            if (labels != IGNORE_INDEX).any():
                outcome.examples.append(Tokens(whole.input_ids[: self.max_length].copy(), labels))
                outcome.end_ids |= {end_id for end_id in end_ids if end_id in labels}
        if longest > self.max_length:
            outcome.full_length = longest
        if outcome.examples:
            return
        if any((whole.labels[self.max_length :] != IGNORE_INDEX).any() for whole in group):
            outcome.dropped = Note(
                "prompt_too_long",
                f"the prompt alone fills the limit of {self.max_length} tokens; raise data.max_length",
            )
        else:
            outcome.dropped = Note("no_targets", "no token after the first is a target")
