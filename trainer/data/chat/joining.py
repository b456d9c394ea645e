"""Turns as examples. A turn joins the example before it if its prompt begins with that example, token for token."""

from collections.abc import Iterable

import numpy as np

from tuneyard.reading.records import IGNORE_INDEX, Ids, Tokens

from ...runtime.limits import limiter
from ..chunks import CHUNK_CHARACTERS
from ..text_encoder import TextEncoder
from .stops import Answer
from .turns import Turn

_MAX_TOKEN_CHARACTERS = 64


class _Example:
    def __init__(self, encoder: TextEncoder, escaped: bool) -> None:
        self._encoder, self._escaped = encoder, escaped
        self._parts: list[tuple[Ids, bool]] = []
        self._text = ""
        self._last: Answer | None = None
        self._can_grow = True
        self.prompt_length = 0

    def leads_to(self, prompt: str) -> bool:
        return self._can_grow and prompt.startswith(self._text)

    def add(self, turn: Turn, max_characters: int | None) -> None:
        prompt, answer = turn
        new_text, context = prompt[len(self._text) :], self._last.stop if self._last else ""
        both = new_text + (answer.text if answer else "")
        asked, whole = self._encode(context, new_text[:max_characters], both[:max_characters])
        self._parts.append((asked, False))
        self.prompt_length = sum(len(ids) for ids, _ in self._parts)
        self._last, self._can_grow = answer, False
        if answer is None:
            return
        answered = whole[len(asked) :]
        follows = np.array_equal(whole[: len(asked)], asked)
        stop = np.int32(self._encoder.tokenizer.convert_tokens_to_ids(answer.stop))
        if follows and stop in answered[-1:]:
            self._text, self._can_grow = prompt + answer.text, True
        elif max_characters is None or len(both) <= max_characters:
            answered = np.append(self._apart(context, new_text, answer), stop)
        self._parts.append((answered, True))

    def _apart(self, context: str, new_text: str, answer: Answer) -> Ids:
        """The answer, less its stop, in tokens that can follow the prompt's.

        A prompt's last space merges with the answer's first word, into a token that inference cannot produce.
        """
        text = answer.text.removesuffix(answer.stop)
        asked, whole = self._encode(context, new_text, new_text + text)
        if np.array_equal(whole[: len(asked)], asked):
            return whole[len(asked) :]
        decode = self._encoder.tokenizer.decode
        # Some tokenizers put a space before any text, which something else must then take.
        tries = [self._encode(before, text)[0] for before in ("", "\n", answer.stop)]
        expected = decode(whole.tolist())
        return next((ids for ids in tries if decode([*asked.tolist(), *ids.tolist()]) == expected), tries[0])

    def _encode(self, context: str, *texts: str) -> list[Ids]:
        # Text after an added token is tokenized as it would be in the whole, whatever stands before that token.
        skipped, *encoded = self._encoder.encode([context, *(context + text for text in texts)], escaped=self._escaped)
        return [ids[len(skipped) :] for ids in encoded]

    def tokens(self, trained_from: Ids | None) -> Tokens:
        """With `trained_from`, every token is a target from where the example parts from those ids."""
        parts = self._parts
        if self._last and self._last.trailer:
            parts = [*parts, (self._encode(self._last.stop, self._last.trailer)[0], False)]
        ids = np.concatenate([part for part, _ in parts])
        is_target = np.concatenate([np.full(len(part), trained) for part, trained in parts])
        if trained_from is not None:
            length = min(len(ids), len(trained_from))
            is_target[int(np.argmax(np.append(ids[:length] != trained_from[:length], True))) :] = True
        return Tokens(ids, np.where(is_target, ids, IGNORE_INDEX).astype(np.int32))


def join_turns(
    turns: Iterable[Turn], encoder: TextEncoder, *, escaped: bool, train_on_all: bool, max_tokens: int | None
) -> list[Tokens]:
    """What lies far past `max_tokens` is not tokenized, so a longer example is only known to be too long."""
    max_characters = None if max_tokens is None else max(_MAX_TOKEN_CHARACTERS * max_tokens, 4 * CHUNK_CHARACTERS)
    examples: list[_Example] = []
    for turn in turns:
        if not (examples and examples[-1].leads_to(turn.prompt)):
            examples.append(_Example(encoder, escaped))
        examples[-1].add(turn, max_characters)
        limiter.note_step()
        if max_tokens is not None and examples[-1].prompt_length > max_tokens:
            break
    joined: list[Tokens] = []
    for example in examples:
        before = joined[-1].input_ids if joined else np.empty(0, dtype=np.int32)
        joined.append(example.tokens(before if train_on_all else None))
    return joined
