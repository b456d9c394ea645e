"""Deciding what a row holds. Each row is judged alone, so it reads the same among any others."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

from tuneyard.core.spec import Columns

from ..records import ZERO_WEIGHT, BrokenRowError, Chat, Note, Record, RunningText, Text, UnusableRowError, excerpt
from ..values import Fields, as_flag, as_text, is_blank, is_message, plain_name, structured
from .columns import VAGUE_NAMES, ColumnMap, listed_keys
from .messages import read_chat
from .parts import plain_text
from .pretokenized import read_tokens
from .unread import IgnoredKeys, check_columns, check_preferences

_PARTS = {"chat": ("messages",), "pair": ("prompt", "response"), "text": ("text",)}
_OPTION_KEYS = ("chat_template_kwargs", "template_options")
_OPTIONS_AS_COLUMNS = ("enable_thinking", "reasoning_effort")


class Shapes:
    """Turns parsed rows into records."""

    def __init__(
        self,
        columns: Columns,
        vocab_size: int,
        *,
        system: str | None = None,
        needs_response: bool = True,
        graded: Iterable[str] = (),
    ) -> None:
        """`graded` are the columns that a grader reads, which are in use whatever the row's shape."""
        self._graded = set(map(plain_name, graded))
        self._system = system
        self._needs_response = needs_response
        self._vocab_size = vocab_size
        self._columns = ColumnMap(columns)
        self._ignored = IgnoredKeys(columns.ignore)
        chosen = self._columns.chosen.keys()
        self._chosen_shapes = [shape for shape, parts in _PARTS.items() if not chosen.isdisjoint(parts)]

    def is_header(self, cells: Iterable[str]) -> bool:
        """Whether a table with these column names can be trained on, or gets an error for what its rows mean."""
        names = set(map(plain_name, cells))

        def has(part: str) -> bool:
            return self._columns.among(names, part)

        found = {
            "chat": has("messages"),
            "pair": (has("response") or not self._needs_response) and (has("prompt") or has("input")),
            "text": has("text"),
        }
        is_plain = found["chat"] or "input_ids" in names or {"chosen", "rejected"} <= names
        return is_plain or any(found[shape] for shape in self._chosen_shapes or found)

    def read(self, value: Any, notes: list[Note], *, prefer_text: bool = False) -> Record:
        if isinstance(value, BrokenRowError):
            raise value
        if isinstance(value, Text | RunningText):
            return value
        if isinstance(value, list) and value and is_message(value[0]):
            value = {self._columns.chosen.get("messages", "messages"): value}
        if not isinstance(value, dict):
            raise BrokenRowError(f'should be an object such as {{"text": "..."}}, but is {excerpt(value)}')
        fields = Fields(value, self._ignored.columns)
        self._require_weight(fields)
        check_preferences(fields, self._columns.chosen.values(), self._ignored)
        if prefer_text and self._columns.has(fields, "text"):
            shape = "text"
        else:
            shape = self._choose(fields) if self._chosen_shapes else self._detect(fields)
        record = self._record(shape, fields, notes)
        fields.used.update(self._graded)
        check_columns(fields, record, self._ignored, notes, is_mapped=shape in self._chosen_shapes)
        return record

    def read_with_any_response(self, value: Any) -> Record:
        """For a row that `read` takes. Even where only prompts are trained on, a grader wants what a row expects."""
        whole = copy(self)
        whole._needs_response = True
        try:
            return whole.read(value, [])
        except UnusableRowError:
            return self.read(value, [])

    def _require_weight(self, fields: Fields) -> None:
        if "weight" in self._columns.chosen:
            weight = self._columns.required(fields, "weight")
        elif is_blank(weight := self._columns.optional(fields, "weight")):
            return
        if (flag := as_flag(weight)) is None:
            key = next(iter(self._columns.filled(fields, "weight")), "weight")
            remedy = "use 0 or 1, and give rows that should count more a source of their own, with a weight"
            self._ignored.stop(key, f"has a {key} that is neither 0 nor 1", remedy)
        elif not flag:
            raise UnusableRowError(ZERO_WEIGHT, "the row's weight is 0")

    def _record(self, shape: str, fields: Fields, notes: list[Note]) -> Record:
        if shape == "tokens":
            return read_tokens(fields, self._vocab_size, notes)
        if shape == "text":
            return Text(as_text(self._columns.required(fields, "text"), "the text"))
        chat = self._chat(fields) if shape == "chat" else self._pair(fields, notes)
        for part in ("system", "input", "tools", "reasoning"):
            columns = self._columns
            if part in columns.chosen and not columns.has(fields, part) and not columns.finds(fields, part):
                notes.append(Note("missing_column", f"there is no {excerpt(columns.chosen[part])} for the {part}"))
        self._add_reasoning(chat, fields)
        return replace(self._with_system(chat, fields), options=_options(fields))

    def _choose(self, fields: Fields) -> str:
        """Other sources may be chats or token ids. Guessing any further would hide a mistake in `columns`."""
        columns = self._columns
        for shape in self._chosen_shapes:
            if any(columns.finds(fields, part) for part in _PARTS[shape]):
                has_question = "prompt" in columns.chosen or columns.has(fields, "prompt")
                return "chat" if shape == "pair" and not has_question and columns.has(fields, "messages") else shape
        return self._unmistakable(fields) or self._chosen_shapes[0]

    def _unmistakable(self, fields: Fields) -> str | None:
        if not is_blank(fields.get("input_ids")):
            return "tokens"
        chats = [fields.get(name) for name in self._columns.filled(fields, "messages")]
        return "chat" if any(not isinstance(chat, str) or chat.lstrip().startswith("[") for chat in chats) else None

    def _detect(self, fields: Fields) -> str:
        # A table of mixed shapes has every column in every row, so filled columns come before present ones.
        if shape := self._unmistakable(fields):
            return shape
        columns = self._columns
        has_prompt = columns.has(fields, "prompt") or columns.has(fields, "input")
        is_pair = has_prompt and columns.has(fields, "response")
        filled = columns.filled(fields, "prompt") + columns.filled(fields, "response")
        if is_pair and filled and not (VAGUE_NAMES.issuperset(filled) and columns.filled(fields, "text")):
            return "pair"
        if columns.has(fields, "text"):
            return "text"
        if is_pair or (has_prompt and not self._needs_response):
            return "pair"
        if columns.has(fields, "messages"):
            return "chat"
        if "input_ids" in fields:
            return "tokens"
        raise BrokenRowError(
            f"has no messages, prompt and response, text or input_ids among its keys ({listed_keys(fields)}); "
            'name the ones to use in data.columns, such as {"prompt": "...", "response": "..."}'
        )

    def _chat(self, fields: Fields) -> Chat:
        columns = self._columns
        chat = read_chat(columns.required(fields, "messages"), self._ignored, columns.optional(fields, "tools"))
        if "input" in columns.chosen and not is_blank(extra := columns.optional(fields, "input")):
            for question in [message for message in chat.messages if message["role"] == "user"][:1]:
                question["content"] = _joined(question["content"], extra)
        # Some data sets keep the last answer in a column of its own.
        has_answer = columns.filled(fields, "response") or columns.finds(fields, "response")
        if chat.messages and chat.messages[-1]["role"] != "assistant" and has_answer:
            answer = self._answer(fields)
            return Chat(chat.messages + answer.messages, chat.trained + answer.trained, chat.tools)
        return chat

    def _answer(self, fields: Fields) -> Chat:
        return read_chat(_turns("assistant", self._columns.required(fields, "response"), "the response"), self._ignored)

    def _pair(self, fields: Fields, notes: list[Note]) -> Chat:
        columns = self._columns
        extra = columns.optional(fields, "input")
        if "prompt" in columns.chosen or columns.has(fields, "prompt") or extra is None:
            prompt = columns.required(fields, "prompt")
        else:
            prompt, extra = extra, None
        if not is_blank(extra):
            prompt = _joined(as_text(prompt, "the prompt"), extra)
        if is_blank(prompt):
            notes.append(Note("empty_prompt", "the prompt is empty"))
        history = read_chat(_history(fields.take("history")), self._ignored)
        question = read_chat(_turns("user", prompt, "the prompt"), self._ignored, columns.optional(fields, "tools"))
        answer = Chat([], [])
        if self._needs_response:
            answer = self._answer(fields)
        else:
            fields.used.update(columns.filled(fields, "response"))
        return Chat(
            history.messages + question.messages + answer.messages,
            history.trained + [False] * len(question.messages) + answer.trained,
            question.tools,
        )

    def _add_reasoning(self, chat: Chat, fields: Fields) -> None:
        reasoning = self._columns.optional(fields, "reasoning")
        if is_blank(reasoning) or not chat.messages or (answer := chat.messages[-1])["role"] != "assistant":
            return
        key = next(iter(self._columns.filled(fields, "reasoning")), "reasoning")
        if not isinstance(reasoning, str) or as_flag(reasoning) is not None or reasoning in ("on", "off"):
            remedy = 'if it switches thinking on, move it to "chat_template_kwargs" under the template\'s name for it'
            self._ignored.stop(key, f"has {excerpt(key)}, which holds no reasoning", remedy)
        elif (
            reasoning.strip() not in answer["content"]
            and answer.setdefault("reasoning_content", reasoning) != reasoning
        ):
            self._ignored.stop(key, f"has both {excerpt(key)} and other reasoning in its answer", "keep one of them")

    def _with_system(self, chat: Chat, fields: Fields) -> Chat:
        given = self._columns.optional(fields, "system")
        system = None if is_blank(given) else plain_text(given, "the system prompt")
        if chat.messages and chat.messages[0]["role"] == "system":
            if system not in (None, chat.messages[0]["content"]):
                key = next(iter(self._columns.filled(fields, "system")), "system")
                self._ignored.stop(key, f"has both {excerpt(key)} and another system message", "keep one of them")
            return chat
        if (system := system or self._system) is None:
            return chat
        return Chat([{"role": "system", "content": system}, *chat.messages], [False, *chat.trained], chat.tools)


def _joined(prompt: str, extra: Any) -> str:
    """A list, such as a question's choices, has a line for each entry."""
    added = "\n".join(as_text(each, "the input") for each in (extra if isinstance(extra, list) else [extra]))
    return "\n\n".join(part for part in (prompt, added) if part.strip())


def _options(fields: Fields) -> dict[str, Any]:
    options = {name: value for name in _OPTIONS_AS_COLUMNS if not is_blank(value := fields.take(name))}
    if "enable_thinking" in options:  # In a table it is text, and "false" would switch thinking on.
        options["enable_thinking"] = bool(as_flag(options["enable_thinking"]))
    for key in _OPTION_KEYS:
        if not is_blank(given := fields.take(key)):
            if not isinstance(given := structured(given, key), dict):
                raise BrokenRowError(f"{key} should be an object, but is {excerpt(given)}")
            options |= {str(name): value for name, value in given.items() if value is not None}
    return options


def _turns(role: str, value: Any, what: str) -> list[Any]:
    """Text as one turn; a prompt or response can also be messages already."""
    if is_message(value):
        return [value]
    if isinstance(value, list) and value and is_message(value[0]):
        return value
    return [{"role": role, "content": as_text(value, what)}]


def _history(history: Any) -> list[Any]:
    """Alpaca's earlier turns, as [prompt, response] pairs."""
    if is_blank(history):
        return []
    pairs = structured(history, "the history")
    if isinstance(pairs, list) and all(map(is_message, pairs)):
        return pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BrokenRowError("the history should be a list of [prompt, response] pairs")
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
