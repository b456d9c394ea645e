"""A chat as token ids and labels."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile
from typing import Any

import numpy as np

from tuneyard.core.spec import Spec

from ..records import IGNORE_INDEX, Chat, Ids, Remark, Tokens, UnusableRowError, require_unicode
from ..text_encoder import GUARD, TextEncoder, any_of
from .templates import FIXED_DATE, ChatTemplate, default_template
from .turns import RenderedChat, TurnFinder

_STAND_IN = {"role": "assistant", "content": "Answer"}


class ChatEncoder:
    """Keeps no state between chats, so several threads can use it at once."""

    def __init__(self, spec: Spec, encoder: TextEncoder) -> None:
        self.encoder = encoder
        self.template = ChatTemplate(encoder.tokenizer)
        self._train_on_all = spec.data.train_on == "all"
        special = {token.content for token in encoder.tokenizer.added_tokens_decoder.values() if token.special}
        self.literal = any_of([text for text in special - set(spec.model_options.special_tokens) if text.strip()])

    @cached_property
    def turns(self) -> TurnFinder:
        """Made on the first chat, so that a faulty template is no obstacle to plain text."""
        return TurnFinder(self.template)

    @cached_property
    def stop_ids(self) -> set[int]:
        return set(self.encoder.tokenizer.convert_tokens_to_ids(list(self.turns.stops)))

    @property
    def inserted_ids(self) -> list[int]:
        """The added tokens that the template writes."""
        return sorted(self.encoder.tokenizer.convert_tokens_to_ids(list(self.turns.inserted)))

    def identity(self) -> list[str]:
        return list(self.template.sources)

    def examples(self, chat: Chat, remarks: list[Remark]) -> list[Tokens]:
        """One, or several where the template rewrites history, in the order of their answers. None is cut."""
        rendered, guarded = self._render(self._with_targets(chat, remarks), remarks)
        [(ids, spans)] = self.encoder.encode_spans([rendered.text], [rendered.spans], guarded=guarded)
        labels = ids.copy() if self._train_on_all else np.full_like(ids, IGNORE_INDEX)
        for start, end in spans:
            labels[start:end] = ids[start:end]
        return [Tokens(ids, labels)]

    def prompt(self, chat: Chat, remarks: list[Remark]) -> Ids:
        """What inference builds to get the chat's last answer, or its next."""
        asked = list(dropwhile(lambda message: message["role"] == "assistant", reversed(chat.messages)))[::-1]
        if not any(message["content"].strip() for message in asked if message["role"] != "system"):
            raise UnusableRowError("empty", "the prompt is empty")
        chat = replace(chat, messages=[*asked, _STAND_IN], trained=[False] * len(asked) + [True])
        rendered, guarded = self._render(chat, remarks)
        [(ids, spans)] = self.encoder.encode_spans([rendered.text], [rendered.spans], guarded=guarded)
        return ids[: spans[-1][0]]

    def _render(self, chat: Chat, remarks: list[Remark]) -> tuple[RenderedChat, bool]:
        """The rendered chat, and whether it holds guards."""
        literals: dict[str, None] = {}

        def guard(text: str) -> str:
            literals.update(dict.fromkeys(found := self.literal.findall(text)))
            return self.literal.sub(lambda match: match[0][0] + GUARD + match[0][1:], text) if found else text

        messages, tools = _map_strings([chat.messages, chat.tools], guard)
        rendered = self.turns.render(chat, remarks)
        require_unicode(rendered.text)
        if literals and self.encoder.can_guard and all(len(literal) > 1 for literal in literals):
            guarded = self.turns.render(Chat(messages, chat.trained, tools), [])
            # If they differ, the template itself gives the token a meaning, as some do with a thought's end.
            if guarded.text.replace(GUARD, "") == rendered.text:
                remarks += map(_kept_as_text, literals)
                return guarded, True
        remarks += map(read_as_token, literals)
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

    def warnings(self) -> list[str]:
        tokenizer = self.encoder.tokenizer
        warnings = []
        if not tokenizer.chat_template or tokenizer.chat_template == default_template(tokenizer):
            warnings.append(
                'The model has no chat template of its own, so the default one ("### User:", "### Assistant:") is '
                "used and exported. data.chat_template sets another."
            )
        if not self.turns.has_end_marker:
            warnings.append(
                f"The chat template ends no turn with a special token, so {tokenizer.eos_token} is added after "
                "each chat's last answer. Otherwise the model could not learn to stop."
            )
        if self.turns.missing_header:
            warnings.append(
                "The chat template ignores add_generation_prompt, so at inference it will not write "
                f"{self.turns.missing_header!r} before an answer. Add that in data.chat_template."
            )
        if self.template.reads_clock:
            warnings.append(
                f"The chat template writes today's date. Training uses {FIXED_DATE:%Y-%m-%d}, so that every "
                "attempt of a job sees the same tokens."
            )
        return warnings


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


def read_as_token(literal: str) -> Remark:
    return Remark("special_token", f"{literal} in the text is read as the special token")
