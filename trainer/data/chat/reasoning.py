"""How a template writes reasoning, so that an answer fits a prompt that has opened or closed a thought."""

import json
import re

from tuneyard.reading.records import BrokenRowError, Message

from .dialect import Dialect
from .matching import between, shared_start
from .probes import ANSWER, FUNCTIONS, QUESTION, REASONING, TOOLS, calling

_OPEN, _CLOSE = "<think>", "</think>"
# The options by which templates turn thinking off and on.
_SWITCHES: dict[str, tuple[object, object]] = {
    **dict.fromkeys(("enable_thinking", "thinking", "reasoning", "enable_reasoning"), (False, True)),
    "reasoning_effort": ("none", "high"),
}
_LAST_TAG = re.compile(r"(<[^<>\s]*>|\[[^\[\]\s]*\])\s*$")


class ReasoningFormat:
    def __init__(self, dialect: Dialect) -> None:
        self._opening, self._closing = _learn_tags(dialect) or _usual_tags(dialect)
        self._open, self._close = self._opening.strip(), self._closing.strip()
        self._empty = re.compile(rf"\s*(?:{re.escape(self._open)})?(\s*{re.escape(self._close)}\s*)")
        self._turned_off_by = _switch_that_is_off(dialect)
        inline = ANSWER | {"content": f"{_OPEN}{REASONING}{_CLOSE}{ANSWER['content']}"}
        self._needs_key = dialect.probe([QUESTION, inline]).partition(QUESTION["content"])[2].count(_CLOSE) > 1

    def formatted(self, message: Message) -> Message:
        """Some templates would write an empty thought before one that stands in an answer's text."""
        if not self._needs_key or message["role"] != "assistant":
            return message
        reasoning, bare = self.split(message)
        return bare | {"reasoning_content": reasoning} if reasoning else bare

    def split(self, message: Message) -> tuple[str, Message]:
        """A turn's reasoning, from a key of its own or from the start of its text, and the turn without it."""
        bare = {key: value for key, value in message.items() if key != "reasoning_content"}
        if reasoning := message.get("reasoning_content", "").strip():
            return reasoning, bare
        for opening, closing in dict.fromkeys([(_OPEN, _CLOSE), (self._open, self._close)]):
            thought, closed, rest = message["content"].partition(closing)
            before, opened, inside = thought.partition(opening)
            if closed and not (opened and before.strip()):
                return (inside if opened else before).strip(), bare | {"content": rest.lstrip()}
        return "", bare

    def require_enabled(self, prompt: str) -> None:
        """For an answer that has reasoning."""
        if self._turned_off_by or prompt.rstrip().endswith(self._close):
            name = self._turned_off_by
            option = json.dumps({name: _SWITCHES[name][1]}) if name else "what turns it on"
            raise BrokenRowError(
                "an answer has reasoning, but the chat template's prompt turns thinking off; set "
                f"data.template_options or the row's chat_template_kwargs to {option}, or remove the reasoning"
            )

    def inserted(self, prompt: str, reasoning: str, answer: str) -> str:
        """For a template that dropped the reasoning. It may have left an empty thought in its place."""
        empty = self._empty.match(answer)
        opening = "" if self._is_open(prompt) else self._opening
        return opening + reasoning + self._closing + (answer[empty.end() :] if empty else answer.lstrip())

    def fitted(self, prompt: str, answer: str) -> str:
        """A thought that the prompt opened is closed, and is not opened again."""
        if not self._is_open(prompt):
            return answer
        if self._open in answer.partition(self._close)[0] and self._close in answer:
            answer = answer.partition(self._open)[2].removeprefix(prompt[len(prompt.rstrip()) :])
        return answer if self._close in answer else self._closing + answer

    def _is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self._open)


def _learn_tags(dialect: Dialect) -> tuple[str, str] | None:
    """What stands before and after reasoning. Some templates write it only before a tool call."""
    for message, said in ((ANSWER, ANSWER["content"]), (calling(1), FUNCTIONS[0])):
        for options in ({}, *({name: on} for name, (_, on) in _SWITCHES.items() if dialect.template.mentions(name))):
            tools = TOOLS if "tool_calls" in message else None
            plain, thinking = (
                dialect.probe([QUESTION, message | more], tools, options=options).partition(QUESTION["content"])[2]
                for more in ({}, {"reasoning_content": REASONING})
            )
            if (closing := between(thinking, REASONING, said)) is None:
                continue
            header = thinking.partition(REASONING)[0]
            if _OPEN in header and _CLOSE in closing:
                end = closing.index(_CLOSE) + len(_CLOSE)
                spaces = len(closing[end:]) - len(closing[end:].lstrip())
                return header[header.rindex(_OPEN) :], closing[: end + spaces]
            if tools:  # The rest opens the call.
                closing = closing.removesuffix(_shared_end(closing, plain.partition(said)[0]))
            opening = header[shared_start(header, plain) :]
            # A template that writes an empty thought shares the opening tag too.
            if not opening.strip() and (tag := _LAST_TAG.search(header)):
                opening = tag[0]
            if opening.strip() and closing.strip():
                return opening, closing
    return None


def _usual_tags(dialect: Dialect) -> tuple[str, str]:
    """For a template that writes no reasoning. Gemma's only take it out."""
    if dialect.template.mentions("<channel|>"):
        return "<|channel>thought\n", "\n<channel|>"
    return f"{_OPEN}\n", f"\n{_CLOSE}\n\n"


def _shared_end(first: str, second: str) -> str:
    """From the start of a tag."""
    starts = (match.start() for match in re.finditer(r"[<\[]", first))
    return next((first[start:] for start in starts if second.endswith(first[start:])), "")


def _switch_that_is_off(dialect: Dialect) -> str | None:
    for name in filter(dialect.template.mentions, _SWITCHES):
        off, on = (dialect.probe([QUESTION], prompt=True, options={name: value}) for value in _SWITCHES[name])
        if on and dialect.probe([QUESTION], prompt=True) == off != on:
            return name
    return None
