"""Rows of preference data: a prompt with a better and a worse answer, or with one answer and its label."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from ..records import WRONG_KIND, BrokenRowError, Chat, Labelled, Note, Pair, Record, Text, UnusableRowError, excerpt
from ..values import Fields, as_flag, is_blank, is_message, structured
from .columns import listed_keys
from .messages import read_chat
from .shapes import Shapes, as_turns
from .tools import read_tools
from .unread import PAIR_LOSSES, check_columns

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")
_SUPERVISED = 'has one answer and no judgement of it, which the loss "cross_entropy" takes; remove loss.type'


class _PreferenceShapes(Shapes):
    def _fields(self, value: Any) -> Fields:
        if isinstance(value, Text) or (isinstance(value, list) and value and is_message(value[0])):
            _wrong_kind(_SUPERVISED)
        if isinstance(value, dict) and (cells := {key: found for key in value if (found := _in_cell(value[key]))}):
            value = value | cells
        return super()._fields(value)

    def _refuse(self, fields: Fields, missing: str, example: str) -> NoReturn:
        advice = f"data.columns, such as {{{example}}}"
        try:
            self._detect(fields)
        except BrokenRowError:
            keys = listed_keys(fields)
            raise BrokenRowError(f"has no {missing} among its keys ({keys}); name the keys in {advice}") from None
        _wrong_kind(f"{_SUPERVISED}, or name its {missing} in {advice}")

    def _check_unread(self, fields: Fields, record: Record, notes: list[Note]) -> None:
        fields.used.update(self._graded)
        check_columns(fields, record, self._ignored, notes, is_mapped=bool(self._chosen_shapes), has_verdict=True)


class PairShapes(_PreferenceShapes):
    def is_header(self, cells: Iterable[str]) -> bool:
        cells = list(cells)
        return all(self._columns.among(cells, part) for part in ("chosen", "rejected")) or super().is_header(cells)

    def read(self, value: Any, notes: list[Note], *, prefer_text: bool = False) -> Record:
        fields, columns = self._fields(_without_input_object(value)), self._columns
        if not any(part in columns.chosen or columns.has(fields, part) for part in ("chosen", "rejected")):
            if any(as_flag(fields.get(name)) is not None for name in columns.filled(fields, "label")):
                _wrong_kind('has one answer and a label, which the loss "kto" takes; set loss.type to that')
            self._refuse(fields, "chosen and rejected answers", '"chosen": "...", "rejected": "..."')
        given = (columns.required(fields, part) for part in ("chosen", "rejected"))
        sides = [_transcript(each, keeps_empty=True) or each for each in given]
        pair = self._of_sides(fields, sides, notes)
        self._check_unread(fields, pair.chosen, notes)
        return pair

    def _of_sides(self, fields: Fields, sides: list[Any], notes: list[Note]) -> Pair:
        columns, prompt = self._columns, Chat([], [])
        has_question = bool(columns.filled(fields, "prompt") or columns.filled(fields, "input")) or any(
            part in columns.chosen for part in ("prompt", "input")
        )
        turns = [as_turns("assistant", each, "an answer") for each in sides]
        answers = [read_chat(each, self._ignored) for each in turns]
        is_whole = all(_asks(each) for each in answers)
        if has_question and (opening := _transcript(columns.optional(fields, "prompt"))):
            prompt = read_chat(opening, self._ignored)
        elif has_question and (self._chosen_shapes[:1] == ["pair"] or not self._has_open_chat(fields)):
            prompt = self._question(fields, notes)
        elif not is_whole and (columns.filled(fields, "messages") or "messages" in columns.chosen):
            prompt = _before_answer(self._messages(fields), answers[0])
        elif not is_whole and columns.has(fields, "prompt"):  # It is null or empty, which must not go unsaid.
            prompt = self._question(fields, notes)
        elif all(isinstance(each, str) for each in sides):
            return Pair(Text(sides[0]), Text(sides[1]))
        if is_whole:  # They repeat it.
            fields.used.update(columns.filled(fields, "messages"))
        tools = prompt.tools or read_tools(columns.optional(fields, "tools"))
        chats = [self._completed(replace(_after(prompt, each), tools=tools), fields, notes) for each in answers]
        return _forked(*chats)

    def _has_open_chat(self, fields: Fields) -> bool:
        """Whether the row has messages that end before an answer, and so say more than a prompt beside them."""
        if self._unmistakable(fields) != "chat":
            return False
        messages = self._messages(fields).messages
        return bool(messages) and messages[-1]["role"] != "assistant"


class LabelledShapes(_PreferenceShapes):
    def read(self, value: Any, notes: list[Note], *, prefer_text: bool = False) -> Record:
        fields, columns = self._fields(value), self._columns
        if "label" not in columns.chosen and not columns.has(fields, "label"):
            if columns.filled(fields, "chosen") and columns.filled(fields, "rejected"):
                _wrong_kind(f"has a chosen and a rejected answer; set loss.type to {PAIR_LOSSES}")
            self._refuse(fields, "label", '"label": "..."')
        if (is_desirable := as_flag(label := columns.required(fields, "label"))) is None:
            raise BrokenRowError(f"the label should be true or false, or 1 or 0, but is {excerpt(label)}")
        shape = self._choose(fields) if self._chosen_shapes else self._detect(fields)
        if shape not in ("chat", "pair"):
            raise BrokenRowError(
                f"has no messages, and no prompt and response, among its keys ({listed_keys(fields)}); name them in "
                'data.columns, such as {"prompt": "...", "response": "..."}'
            )
        chat = self._record(shape, fields, notes)
        assert isinstance(chat, Chat)
        length = len(self._answer(fields).messages) if shape == "pair" else 1
        chat = _trained_from(chat, len(chat.messages) - length)
        self._check_unread(fields, chat, notes)
        return Labelled(chat, is_desirable)


def _wrong_kind(message: str) -> NoReturn:
    raise UnusableRowError(WRONG_KIND, message)


def _without_input_object(value: Any) -> Any:
    """OpenAI keeps the messages and the tools under `input`."""
    if isinstance(value, dict) and isinstance(inner := _parsed(value.get("input")), dict) and "messages" in inner:
        return {key: each for key, each in value.items() if key != "input"} | inner
    return value


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BrokenRowError):
            return structured(value, "it")
    return value


def _in_cell(value: Any) -> Any:
    """The messages that a table holds as JSON, if any. An answer that is other JSON stays text."""
    parsed = _parsed(value) if isinstance(value, str) else None
    return parsed if is_message(parsed[0] if isinstance(parsed, list) and parsed else parsed) else None


def _transcript(text: Any, *, keeps_empty: bool = False) -> list[dict[str, str]]:
    """The messages of a text in the style of hh-rlhf. A prompt ends on an empty answer."""
    if not isinstance(text, str):
        return []
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return []
    turns = [{"role": role, "content": said} for role, said in zip(parts[::2], parts[1::2], strict=True)]
    return turns if keeps_empty or not is_blank(turns[-1]["content"]) else turns[:-1]


def _asks(chat: Chat) -> bool:
    return any(message["role"] == "user" for message in chat.messages)


def _before_answer(chat: Chat, chosen: Chat) -> Chat:
    """Some data sets keep the whole chosen conversation beside the two answers."""
    length = len(chat.messages) - len(chosen.messages)
    if chat.messages[length:] != chosen.messages:
        return chat
    return replace(chat, messages=chat.messages[:length], trained=chat.trained[:length])


def _after(prompt: Chat, side: Chat) -> Chat:
    """A side is an answer to the prompt, or else a whole conversation that repeats it."""
    if not (_asks(side) and _asks(prompt)):
        return Chat(prompt.messages + side.messages, prompt.trained + side.trained)
    said = [(message["role"], message["content"].strip()) for message in side.messages]
    if missing := [each for each in prompt.messages if (each["role"], each["content"].strip()) not in said]:
        if any(each["role"] != "system" for each in missing):
            _different_prompts("an answer's conversation has another question than the row's prompt")
        return Chat(missing + side.messages, [False] * len(missing) + side.trained)
    return side


def _forked(chosen: Chat, rejected: Chat) -> Pair:
    """The answers begin where the chats part, and may call tools."""
    if chosen.messages == rejected.messages:
        identical()
    alike = [each == other for each, other in zip(chosen.messages, rejected.messages, strict=False)]
    fork = [*alike[:-1], False].index(False)
    for chat in (chosen, rejected):
        roles = [message["role"] for message in chat.messages[fork:]]
        if roles[:1] != ["assistant"] or not {"assistant", "tool"}.issuperset(roles):
            _different_prompts("the two conversations differ before their last answers, or one has no last answer")
    return Pair(_trained_from(chosen, fork), _trained_from(rejected, fork))


def _trained_from(chat: Chat, start: int) -> Chat:
    return replace(chat, trained=[wanted and place >= start for place, wanted in enumerate(chat.trained)])


def identical() -> NoReturn:
    raise UnusableRowError("identical", "the chosen and the rejected answer are the same")


def no_shared_start() -> NoReturn:
    _different_prompts("the row has no prompt, and its two texts do not begin alike; name one in data.columns.prompt")


def _different_prompts(message: str) -> NoReturn:
    raise UnusableRowError("different_prompts", message)
