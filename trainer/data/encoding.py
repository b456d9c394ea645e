"""One example from each row: token ids and labels, cut to the length limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tuneyard.core.spec import Spec
from tuneyard.trainer.data.chunks import CHUNK_CHARACTERS, Chunk, cut_into_chunks, encode_chunks
from tuneyard.trainer.data.records import (
    IGNORE_INDEX,
    Chat,
    Ids,
    Remark,
    Text,
    Tokens,
    UnusableRowError,
    require_unicode,
)
from tuneyard.trainer.data.shapes import Shapes
from tuneyard.trainer.data.templates import ChatTemplate
from tuneyard.trainer.data.text_encoder import GUARD, Span, TextEncoder, any_of
from tuneyard.trainer.data.turns import RenderedChat, TurnFinder

# A chat is tokenized whole, at some hundred bytes of memory per character, so text far past the limit is left out.
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass
class Outcome:
    """What became of a row: an example, or the reason why there is none."""

    shape: str = ""
    example: Tokens | None = None
    full_length: int = 0
    end_ids: set[int] = field(default_factory=set)
    dropped: Remark | None = None
    remarks: list[Remark] = field(default_factory=list)


class RowEncoder:
    """Keeps no state between rows, so several threads can use it at once."""

    def __init__(self, spec: Spec, encoder: TextEncoder, max_length: int, vocab_size: int) -> None:
        self.shapes = Shapes(spec.data.columns, vocab_size)
        self.encoder = encoder
        self.template = ChatTemplate(encoder.tokenizer)
        self.max_length = max_length
        self._train_on_all = spec.data.train_on == "all"
        special = {token.content for token in encoder.tokenizer.added_tokens_decoder.values() if token.special}
        self._literal = any_of([text for text in special - set(spec.model_options.special_tokens) if text.strip()])

    @cached_property
    def turns(self) -> TurnFinder:
        """Made on the first chat, so that a faulty template is no obstacle to plain text."""
        return TurnFinder(self.template)

    @cached_property
    def _stop_ids(self) -> set[int]:
        return set(self.encoder.tokenizer.convert_tokens_to_ids(list(self.turns.stops)))

    def encode(self, values: Sequence[Any]) -> list[Outcome]:
        outcomes = [Outcome() for _ in values]
        texts: list[tuple[Outcome, str]] = []
        chats: dict[bool, list[tuple[Outcome, RenderedChat]]] = {False: [], True: []}
        for outcome, value in zip(outcomes, values, strict=True):
            try:
                record = self.shapes.read(value, outcome.remarks)
                if isinstance(record, Chat):
                    outcome.shape = "chat"
                    rendered, guarded = self._render(record, outcome.remarks)
                    chats[guarded].append((outcome, rendered))
                elif isinstance(record, Tokens):
                    outcome.shape = "tokens"
                    self._finish_tokens(outcome, record)
                else:
                    assert isinstance(record, Text), "running text is only read for blocks"
                    outcome.shape = "text"
                    texts.append((outcome, self.checked_text(record.text, outcome.remarks)))
            except UnusableRowError as error:
                outcome.dropped = error.remark
        self._encode_texts(texts)
        for guarded, group in chats.items():
            self._encode_chats(group, guarded)
        return outcomes

    def checked_text(self, text: str, remarks: list[Remark], *, allow_blank: bool = False) -> str:
        if not allow_blank and not text.strip():
            raise UnusableRowError("empty", "the text is empty")
        remarks += [_read_as_token(literal) for literal in dict.fromkeys(self._literal.findall(text))]
        return require_unicode(text)

    def framed(self, ids: Ids, chunk: Chunk, *, end: bool = True) -> Ids:
        """A document's ids with its start and end tokens, unless its text spells them out."""
        lead, end_id = self.encoder.leading_ids, self.encoder.end_id
        if chunk.first and not np.array_equal(ids[: len(lead)], lead):
            ids = np.concatenate([lead, ids])
        if end and chunk.last and not chunk.text.rstrip().endswith(self.encoder.tokenizer.eos_token):
            ids = np.append(ids, np.int32(end_id))
        return ids

    def _encode_texts(self, texts: list[tuple[Outcome, str]]) -> None:
        chunked = [list(cut_into_chunks([text])) for _, text in texts]
        firsts = encode_chunks(self.encoder, [chunks[0] for chunks in chunked])
        for (outcome, _), chunks, first in zip(texts, chunked, firsts, strict=True):
            parts = [first, *(encode_chunks(self.encoder, [chunk])[0] for chunk in chunks[1:])]
            ids = np.concatenate([self.framed(part, chunk) for part, chunk in zip(parts, chunks, strict=True)])
            self._finish(outcome, Tokens(ids, ids), {self.encoder.end_id})

    def _render(self, chat: Chat, remarks: list[Remark]) -> tuple[RenderedChat, bool]:
        """The rendered chat, and whether it holds guards."""
        chat = self._with_targets(chat, remarks)
        literals: dict[str, None] = {}

        def guard(text: str) -> str:
            literals.update(dict.fromkeys(found := self._literal.findall(text)))
            return self._literal.sub(lambda match: match[0][0] + GUARD + match[0][1:], text) if found else text

        messages, tools = _map_strings([chat.messages, chat.tools], guard)
        rendered = self.turns.render(chat, remarks)
        require_unicode(rendered.text)
        if literals and self.encoder.can_guard and all(len(literal) > 1 for literal in literals):
            guarded = self.turns.render(Chat(messages, chat.trained, tools), [])
            # If they differ, the template itself gives the token a meaning, as some do with a thought's end.
            if guarded.text.replace(GUARD, "") == rendered.text:
                remarks += map(_kept_as_text, literals)
                return guarded, True
        remarks += map(_read_as_token, literals)
        return rendered, False

    def _with_targets(self, chat: Chat, remarks: list[Remark]) -> Chat:
        said = [bool(message["content"].strip() or "tool_calls" in message) for message in chat.messages]
        if not any(said):
            raise UnusableRowError("empty", "the chat is empty")
        trained = [wanted and filled for wanted, filled in zip(chat.trained, said, strict=True)]
        if self._train_on_all:
            return replace(chat, trained=trained)
        if not any(trained):
            if any(chat.trained):
                raise UnusableRowError("empty", "the answer is empty")
            raise UnusableRowError("no_targets", "the chat has no assistant turn, or only turns of weight 0")
        if trained != chat.trained:
            remarks.append(Remark("empty_turn", "an empty assistant turn is not trained on"))
        return replace(chat, trained=trained)

    def _encode_chats(self, chats: list[tuple[Outcome, RenderedChat]], guarded: bool) -> None:
        limit = max(self.max_length * _MOST_CHARACTERS_PER_TOKEN, 4 * CHUNK_CHARACTERS)
        texts = [chat.text[:limit] for _, chat in chats]
        encoded = self.encoder.encode_spans(texts, [chat.spans for _, chat in chats], guarded=guarded)
        for (outcome, chat), (ids, spans) in zip(chats, encoded, strict=True):
            if len(chat.text) > limit and len(ids) <= 2 * self.max_length:
                [(ids, spans)] = self.encoder.encode_spans([chat.text], [chat.spans], guarded=guarded)
            self._finish_chat(outcome, ids, spans)

    def _finish_chat(self, outcome: Outcome, ids: Ids, spans: list[Span]) -> None:
        self._finish(outcome, Tokens(ids, ids if self._train_on_all else _labels(ids, spans)), self._stop_ids)

    def _finish_tokens(self, outcome: Outcome, row: Tokens) -> None:
        self._finish(outcome, row, {self.encoder.end_id})

    def _finish(self, outcome: Outcome, whole: Tokens, end_ids: set[int]) -> None:
        labels = whole.labels[: self.max_length].copy()
        labels[:1] = IGNORE_INDEX
        if (labels != IGNORE_INDEX).any():
            outcome.example = Tokens(whole.input_ids[: self.max_length].copy(), labels)
            outcome.full_length = len(whole.input_ids)
            outcome.end_ids = {end_id for end_id in end_ids if end_id in labels}
        elif (whole.labels[self.max_length :] != IGNORE_INDEX).any():
            outcome.dropped = Remark(
                "prompt_too_long",
                f"the prompt alone fills the limit of {self.max_length} tokens; raise data.max_length",
            )
        else:
            outcome.dropped = Remark("no_targets", "no token after the first is a target")


def _labels(ids: Ids, spans: list[Span]) -> Ids:
    labels = np.full_like(ids, IGNORE_INDEX)
    for start, end in spans:
        labels[start:end] = ids[start:end]
    return labels


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return value


def _kept_as_text(literal: str) -> Remark:
    message = (
        f"{literal} in a message stays text; to have it read as the special token, list it in model.special_tokens"
    )
    return Remark("special_token_text", message)


def _read_as_token(literal: str) -> Remark:
    return Remark("special_token", f"{literal} in the text is read as the special token")
