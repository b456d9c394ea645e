"""A chat as token ids and labels."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import dropwhile
from typing import Any

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec import Spec
from tuneyard.reading.records import BrokenRowError, Chat, Ids, Note, Tokens, UnusableRowError, excerpt, require_unicode

from ..text_encoder import ESCAPE, TextEncoder, any_of
from .joining import join_turns
from .stops import known_stops
from .templates import FIXED_DATE, HEADER_ADDED, ChatTemplate, is_default
from .turns import Turn, Turns

# Each answer's prompt is rendered anew, so the time grows with the square of their number.
MAX_ANSWERS = 1000


class ChatEncoder:
    """Keeps no state between chats, so several threads can use it at once."""

    def __init__(self, spec: Spec, encoder: TextEncoder, max_tokens: int | None = None) -> None:
        """An example of over `max_tokens` may come back without its end, and without the chat's later examples."""
        self.encoder = encoder
        self.template = ChatTemplate(encoder.tokenizer)
        self._options = spec.data.template_options
        self._wants_default = spec.data.chat_template == "default"
        self._train_on_all = spec.data.train_on == "all"
        self._max_tokens = max_tokens
        self._known_stops = known_stops(encoder.tokenizer)
        self._turns_for = lru_cache(maxsize=64)(self._learn)
        special = {token.content for token in encoder.tokenizer.added_tokens_decoder.values() if token.special}
        self.literal = any_of([text for text in special - set(spec.model_options.special_tokens) if text.strip()])

    def _learn(self, options: str) -> Turns:
        return Turns(ChatTemplate(self.encoder.tokenizer, self._options | json.loads(options)), self._known_stops)

    @cached_property
    def turns(self) -> Turns:
        """Made on the first chat, so that a faulty template is no obstacle to plain text."""
        try:
            return self._learn("{}")
        except BrokenRowError as error:
            raise unusable_template(error) from error

    @cached_property
    def stop_ids(self) -> list[int]:
        """Those that may end an answer, a text's first. A row's own options can bring out another of the model's."""
        stops = dict.fromkeys([*self.turns.stop_tokens.stops, *self._known_stops])
        return list(self.encoder.tokenizer.convert_tokens_to_ids(list(stops)))

    @property
    def inserted_ids(self) -> list[int]:
        """The added tokens that the template writes."""
        return sorted(self.encoder.tokenizer.convert_tokens_to_ids(list(self.turns.written_tokens())))

    def identity(self) -> list[str]:
        return [*self.template.sources, *self._known_stops]

    def examples(self, chat: Chat, notes: list[Note]) -> list[Tokens]:
        """One, or several where the template rewrites history, in the order of their answers. None is cut."""
        chat = self._with_targets(chat, notes)
        if sum(chat.trained) > MAX_ANSWERS:
            raise BrokenRowError(f"the chat has over {MAX_ANSWERS:,} answers; split it into shorter chats")
        turns = self._turns_of(chat, notes)
        examples = self._join(chat, notes, lambda chat, noted: turns.of(chat, noted, to_the_end=self._train_on_all))
        if not examples:
            raise UnusableRowError("no_targets", "the chat has no answer to a question")
        return examples

    def prompt(self, chat: Chat, notes: list[Note]) -> Ids:
        """What inference builds to get the chat's last answer, or its next."""
        asked = list(dropwhile(lambda message: message["role"] == "assistant", reversed(chat.messages)))[::-1]
        if not any(message["content"].strip() for message in asked if message["role"] != "system"):
            raise UnusableRowError("empty", "the prompt is empty")
        chat = replace(chat, messages=asked, trained=[False] * len(asked))
        turns = self._turns_of(chat, notes)
        [example] = self._join(chat, notes, lambda chat, noted: [Turn(turns.prompt(chat, noted), None)])
        return example.input_ids

    def last_answer(self, chat: Chat) -> str:
        """As the template writes it after its prompt, without its stop token."""
        chat = replace(chat, trained=[False] * (len(chat.messages) - 1) + [True])
        for _, answer in list(self._turns_of(chat, []).of(chat, [], to_the_end=False))[:1]:
            assert answer is not None
            return answer.text.removesuffix(answer.stop)
        raise UnusableRowError("no_targets", "the chat has no answer to a question")

    def _turns_of(self, chat: Chat, notes: list[Note]) -> Turns:
        usual = self.turns
        for name in chat.options:
            if not self.template.mentions(name):
                notes.append(Note("unused_option", f"the chat template has no option {excerpt(name)}"))
        return self._turns_for(json.dumps(chat.options, sort_keys=True, default=str)) if chat.options else usual

    def _join(
        self, chat: Chat, notes: list[Note], render: Callable[[Chat, list[Note]], Iterable[Turn]]
    ) -> list[Tokens]:
        literals: dict[str, None] = {}

        def escape(text: str) -> str:
            literals.update(dict.fromkeys(found := self.literal.findall(require_unicode(text))))
            return self.literal.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text) if found else text

        messages, tools = _map_strings([chat.messages, chat.tools], escape)
        _map_strings(chat.options, require_unicode)
        noted: list[Note] = []
        turns = render(chat, noted)
        is_escaped = bool(literals) and self.encoder.can_escape and all(len(literal) > 1 for literal in literals)
        if is_escaped:
            plain, escaped = list(turns), list(render(replace(chat, messages=messages, tools=tools), []))
            # If they differ, the template itself gives the token a meaning, as some do with the end of reasoning.
            is_escaped = list(map(_unescaped, escaped)) == list(map(_unescaped, plain))
            turns = escaped if is_escaped else plain
        examples = join_turns(
            turns, self.encoder, escaped=is_escaped, train_on_all=self._train_on_all, max_tokens=self._max_tokens
        )
        notes += [*dict.fromkeys(noted), *map(_kept_as_text if is_escaped else read_as_token, literals)]
        return examples

    def _with_targets(self, chat: Chat, notes: list[Note]) -> Chat:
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
            notes.append(Note("empty_turn", "an empty assistant turn is not trained on"))
        return replace(chat, trained=trained)

    def warnings(self) -> list[str]:
        tokenizer = self.encoder.tokenizer
        warnings = []
        if is_default(tokenizer) and not self._wants_default:
            warnings.append(
                'The model has no chat template of its own, so the default one ("### User:", "### Assistant:") is '
                "used and exported. data.chat_template sets another."
            )
        if not self.turns.stop_tokens.has_marker:
            warnings.append(
                f"The chat template ends no turn with a special token, so {tokenizer.eos_token} is added after "
                "each answer. Otherwise the model could not learn to stop."
            )
        if self.template.mentions(HEADER_ADDED):
            warnings.append(
                "The chat template ignores add_generation_prompt. It is trained and exported with the header of an "
                "answer added, so use the exported template at inference."
            )
        if self.template.reads_clock:
            warnings.append(
                f"The chat template writes today's date. Training uses {FIXED_DATE:%Y-%m-%d}, so that every "
                "attempt of a job sees the same tokens."
            )
        return warnings


def unusable_template(error: BrokenRowError) -> RunError:
    return RunError(
        ErrorCode.DATA_INVALID,
        f'Even on a plain question and answer, {error}. Set data.chat_template to a working template, or to "default".',
    )


def _unescaped(turn: Turn) -> tuple[str, str]:
    return turn.prompt.replace(ESCAPE, ""), turn.answer.text.replace(ESCAPE, "") if turn.answer else ""


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return value


def _kept_as_text(literal: str) -> Note:
    message = (
        f"{literal} in a message stays text; to have it read as the special token, list it in model.special_tokens"
    )
    return Note("special_token_text", message)


def read_as_token(literal: str) -> Note:
    return Note("special_token", f"{literal} in the text is read as the special token")
