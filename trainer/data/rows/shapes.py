"""Deciding what a row holds. Each row is judged alone, so it reads the same among any others."""

from collections.abc import Iterable
from typing import Any

from tuneyard.core.spec import Columns

from ..records import BrokenRowError, Chat, Record, Remark, RunningText, Text, excerpt
from ..values import Fields, as_text, is_blank, plain_name, structured
from .messages import is_message, read_chat
from .pretokenized import read_tokens

USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "tools": ("tools", "functions"),
    "system": ("system", "system_prompt", "system_message"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human"),
    "input": ("input", "inputs", "context"),
    "response": ("response", "completion", "output", "answer", "solution", "target", "targets", "reply", "assistant"),
    "text": ("text", "content", "document"),
}
# These as often name something about a row, so they count only where no other name does.
_VAGUE_NAMES = frozenset({"user", "human", "assistant", "target", "targets", "reply", "context", "content", "document"})
_PARTS = {"chat": ("messages",), "pair": ("prompt", "response"), "text": ("text",)}


class Shapes:
    """Turns parsed rows into records, by the spec's `columns` or else by the usual names."""

    def __init__(
        self, columns: Columns, vocab_size: int, *, system: str | None = None, needs_response: bool = True
    ) -> None:
        self._system = system
        self._needs_response = needs_response
        self._chosen: dict[str, str] = columns.model_dump(exclude_none=True, exclude={"ignore"})
        self._vocab_size = vocab_size
        taken = {plain_name(name) for name in self._chosen.values()}
        self._names = {
            part: (plain_name(self._chosen[part]),)
            if part in self._chosen
            else tuple(name for name in names if name not in taken)
            for part, names in USUAL_NAMES.items()
        }
        self._chosen_shapes = [shape for shape, parts in _PARTS.items() if not self._chosen.keys().isdisjoint(parts)]

    def is_header(self, cells: Iterable[str]) -> bool:
        """Whether a table with these column names can be trained on."""
        names = {plain_name(cell) for cell in cells}
        has = {
            part: any(name in names or name.partition(".")[0] in names for name in candidates)
            for part, candidates in self._names.items()
        }
        found = {
            "chat": has["messages"],
            "pair": (has["response"] or not self._needs_response) and (has["prompt"] or has["input"]),
            "text": has["text"],
        }
        return any(found[shape] for shape in self._chosen_shapes or found) or found["chat"] or "input_ids" in names

    def read(self, value: Any, remarks: list[Remark], *, prefer_text: bool = False) -> Record:
        if isinstance(value, BrokenRowError):
            raise value
        if isinstance(value, Text | RunningText):
            return value
        if isinstance(value, list) and value and is_message(value[0]):
            value = {self._chosen.get("messages", "messages"): value}
        if not isinstance(value, dict):
            raise BrokenRowError(f'should be an object such as {{"text": "..."}}, but is {excerpt(value)}')
        fields = Fields(value)
        if prefer_text and self._has(fields, "text"):
            shape = "text"
        else:
            shape = self._choose(fields) if self._chosen_shapes else self._detect(fields)
        if shape == "tokens":
            return read_tokens(fields, self._vocab_size, remarks)
        if shape == "text":
            if "text" not in self._chosen and any(self._filled(fields, part) for part in ("prompt", "response")):
                message = "only the text is used, not the prompt or response beside it; data.columns can pair them"
                remarks.append(Remark("unused_column", message))
            return Text(as_text(self._required(fields, "text"), "the text"))
        chat = self._chat(fields) if shape == "chat" else self._pair(fields, remarks)
        return self._with_system(chat, fields, remarks)

    def _choose(self, fields: Fields) -> str:
        """Other sources may be chats or token ids. Guessing any further would hide a mistake in `columns`."""
        for shape in self._chosen_shapes:
            if any(_follow(fields, self._chosen[part]) is not None for part in _PARTS[shape] if part in self._chosen):
                return shape
        return self._unmistakable(fields) or self._chosen_shapes[0]

    def _unmistakable(self, fields: Fields) -> str | None:
        if not is_blank(fields.get("input_ids")):
            return "tokens"
        chats = [fields.get(name) for name in self._filled(fields, "messages")]
        return "chat" if any(not isinstance(chat, str) or chat.lstrip().startswith("[") for chat in chats) else None

    def _detect(self, fields: Fields) -> str:
        # A table of mixed shapes has every column in every row, so filled columns come before present ones.
        if shape := self._unmistakable(fields):
            return shape
        has_prompt = self._has(fields, "prompt") or self._has(fields, "input")
        is_pair = has_prompt and self._has(fields, "response")
        filled = self._filled(fields, "prompt") + self._filled(fields, "response")
        if is_pair and filled and not (_VAGUE_NAMES.issuperset(filled) and self._filled(fields, "text")):
            return "pair"
        if self._has(fields, "text"):
            return "text"
        if is_pair or (has_prompt and not self._needs_response):
            return "pair"
        if self._has(fields, "messages"):
            return "chat"
        if "input_ids" in fields:
            return "tokens"
        raise BrokenRowError(
            f"has no messages, prompt and response, text or input_ids among its keys ({_keys(fields)}); "
            'name the ones to use in data.columns, such as {"prompt": "...", "response": "..."}'
        )

    def _has(self, fields: Fields, part: str) -> bool:
        return any(name in fields for name in self._names[part])

    def _filled(self, fields: Fields, part: str) -> list[str]:
        names = [name for name in self._names[part] if name in fields and not is_blank(fields.get(name))]
        return [name for name in names if name not in _VAGUE_NAMES] or names

    def _optional(self, fields: Fields, part: str) -> Any:
        if part in self._chosen:
            return _follow(fields, self._chosen[part])
        filled = self._filled(fields, part)
        if not filled:
            return fields.first(*self._names[part])
        for other in filled[1:]:
            if fields.get(other) != fields.get(filled[0]):
                raise BrokenRowError(
                    f"both {filled[0]!r} and {other!r} could be the {part}; choose one with data.columns.{part}"
                )
        return fields.get(filled[0])

    def _required(self, fields: Fields, part: str) -> Any:
        value = self._optional(fields, part)
        if value is not None:
            return value
        if self._has(fields, part):
            raise BrokenRowError(f"the value for the {part} is null; fill it in or remove the row")
        wanted = excerpt(self._chosen[part]) if part in self._chosen else part
        raise BrokenRowError(f"has no {wanted} among its keys ({_keys(fields)}); check data.columns.{part}")

    def _chat(self, fields: Fields) -> Chat:
        chat = read_chat(self._required(fields, "messages"), self._optional(fields, "tools"))
        # Some data sets keep the last answer in a column of its own.
        if chat.messages and chat.messages[-1]["role"] != "assistant" and self._filled(fields, "response"):
            answer = read_chat(_turns("assistant", self._required(fields, "response"), "the response"))
            return Chat(chat.messages + answer.messages, chat.trained + answer.trained, chat.tools)
        return chat

    def _pair(self, fields: Fields, remarks: list[Remark]) -> Chat:
        extra = self._optional(fields, "input")
        if "prompt" in self._chosen or self._has(fields, "prompt") or extra is None:
            prompt = self._required(fields, "prompt")
        else:
            prompt, extra = extra, None
        if not is_blank(extra):
            parts = [as_text(prompt, "the prompt"), as_text(extra, "the input")]
            prompt = "\n\n".join(part for part in parts if part.strip())
        if is_blank(prompt):
            remarks.append(Remark("empty_prompt", "the prompt is empty"))
        history = read_chat(_history(fields.get("history")))
        question = read_chat(_turns("user", prompt, "the prompt"), self._optional(fields, "tools"))
        answer = Chat([], [])
        if self._needs_response:
            answer = read_chat(_turns("assistant", self._required(fields, "response"), "the response"))
        return Chat(
            history.messages + question.messages + answer.messages,
            history.trained + [False] * len(question.messages) + answer.trained,
            question.tools,
        )

    def _with_system(self, chat: Chat, fields: Fields, remarks: list[Remark]) -> Chat:
        for part in ("system", "input", "tools"):
            if part in self._chosen and not self._has(fields, part) and self._optional(fields, part) is None:
                remarks.append(Remark("missing_column", f"there is no {excerpt(self._chosen[part])} for the {part}"))
        system = self._optional(fields, "system")
        if is_blank(system):
            if self._system is None or (chat.messages and chat.messages[0]["role"] == "system"):
                return chat
            system = self._system
        message = {"role": "system", "content": as_text(system, "the system prompt")}
        if chat.messages and chat.messages[0]["role"] == "system":
            if chat.messages[0]["content"] != message["content"]:
                remarks.append(Remark("unused_column", "the chat has a system message, so the column is not used"))
            return chat
        return Chat([message, *chat.messages], [False, *chat.trained], chat.tools)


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


def _follow(fields: Fields, path: str) -> Any:
    """The column of this name, or else the value at a path such as `answers.text.0`."""
    if plain_name(path) in fields:
        return fields.get(plain_name(path))
    value: Any = fields.members
    for step in path.split("."):
        value = structured(value, f"the value that holds {excerpt(step)}")
        if isinstance(value, dict):
            value = Fields(value).get(plain_name(step))
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def _keys(fields: Fields) -> str:
    keys = [excerpt(key, 30) for key in list(fields.members)[:12]]
    return ", ".join(keys) + (", ..." if len(fields.members) > 12 else "") or "none"
