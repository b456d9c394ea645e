"""Each answer of a chat as text, beside the prompt that inference builds for it.

The prompt is the template's own, for the messages before the answer. The answer is what the template adds for one
more message. No `{% generation %}` markers are needed.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tuneyard.reading.records import BrokenRowError, Chat, Message, Note

from .dialect import Dialect
from .matching import shared_start
from .probes import ANSWER, NEXT_QUESTION, QUESTION, RESULT, TOOLS, calling
from .reasoning import ReasoningFormat
from .sentinels import after_sentinel, sentinel, with_sentinel
from .stops import Answer, StopTokens
from .templates import USE_ANOTHER, ChatTemplate, Tools

# A shorter text may be in a prompt by chance.
_DISTINCTIVE = 16
_WHOSE = {"system": "the system message", "user": "a user's message", "tool": "a tool's result"}


class Turn(NamedTuple):
    prompt: str
    answer: Answer | None
    """None for the messages after the last answer."""


class Turns:
    def __init__(self, template: ChatTemplate, known_stops: list[str]) -> None:
        self.dialect = Dialect(template)
        self.stop_tokens = StopTokens(self.dialect, known_stops)
        self.reasoning = ReasoningFormat(self.dialect)

    def written_tokens(self) -> set[str]:
        """The added tokens that examples may hold, whatever their messages say."""
        texts = [
            self.dialect.probe([QUESTION, ANSWER, NEXT_QUESTION, ANSWER]),
            self.dialect.probe([QUESTION, ANSWER]),
            self.dialect.probe([QUESTION], prompt=True),
            self.dialect.probe([QUESTION, calling(1)], TOOLS),
            self.dialect.probe([QUESTION, calling(1), RESULT, ANSWER], TOOLS),
        ]
        return {token for text in texts for token in self.stop_tokens.added.findall(text)} | {*self.stop_tokens.stops}

    def prompt(self, chat: Chat, notes: list[Note]) -> str:
        """For the answer that would follow the chat."""
        chat = self._arranged(chat, notes)
        return self._checked(chat.messages, chat.tools, 0, notes, prompt=True)

    def of(self, chat: Chat, notes: list[Note], *, to_the_end: bool) -> Iterator[Turn]:
        """The trained turns. `to_the_end` adds the whole chat, if something follows the last of them."""
        chat = self._arranged(chat, notes)
        messages, seen = chat.messages, 0
        for index in (index for index, trained in enumerate(chat.trained) if trained):
            history = messages[:index]
            is_greeting = all(message["role"] != "user" for message in history)
            if is_greeting and not self._takes_greeting(history, messages[index], chat.tools):
                why = "the chat template has no prompt for an answer before any question, so that is not trained on"
                notes.append(Note("left_out_by_template", why))
                continue
            prompt = self._checked(history, chat.tools, seen, notes, prompt=True)
            yield Turn(prompt, self._answer(prompt, history, messages[index], chat.tools, notes))
            seen = index + 1
        if to_the_end and seen < len(messages):
            yield Turn(self._checked(messages, chat.tools, seen, notes, prompt=False), None)

    def _arranged(self, chat: Chat, notes: list[Note]) -> Chat:
        chat = self.dialect.arranged(chat, notes)
        return replace(chat, messages=[self.reasoning.formatted(message) for message in chat.messages])

    def _takes_greeting(self, history: list[Message], greeting: Message, tools: Tools) -> bool:
        """Some templates write the system message and the tools into the first question."""
        try:
            prompt = self._checked(history, tools, 0, [], prompt=True)
            self._answer(prompt, history, greeting, tools, [])
        except BrokenRowError:
            return False
        return bool(prompt)

    def _checked(self, messages: list[Message], tools: Tools, seen: int, notes: list[Note], *, prompt: bool) -> str:
        """Their rendering, which must hold each message from `seen` on. The others were in earlier prompts."""
        text = self.dialect.render(messages, tools, prompt=prompt)
        doubtful = {index for index in range(seen, len(messages)) if _needs_sentinel(messages[index]["content"], text)}
        if doubtful:
            marked = [with_sentinel(each, index) if index in doubtful else each for index, each in enumerate(messages)]
            found = self.dialect.render(marked, tools, prompt=prompt)
            for index in sorted(doubtful):
                if sentinel(index) not in found:
                    _left_out(messages[index], notes)
        if tools and not seen and self.dialect.probe(messages, None, prompt=prompt) == text:
            raise BrokenRowError(f"the chat template does not render the list of tools; remove it, or {USE_ANOTHER}")
        return text

    def _answer(self, prompt: str, history: list[Message], message: Message, tools: Tools, notes: list[Note]) -> Answer:
        text = self._addition(prompt, history, message, tools)
        reasoning, bare = self.reasoning.split(message)
        if reasoning:
            self.reasoning.require_enabled(prompt)
            without = self._addition(prompt, history, bare, tools)
            if text.count(reasoning) <= without.count(reasoning):
                text = self.reasoning.inserted(prompt, reasoning, without)
                how = "the chat template drops an answer's reasoning, so it is trained as a thought before the answer"
                notes.append(Note("reasoning_inserted", how))
        said = bare["content"]
        if _needs_sentinel(said, text) and sentinel(0) not in self.dialect.render(
            [*history, with_sentinel(bare, 0)], tools
        ):
            _left_out(message, notes)
        return self.stop_tokens.cut(self.reasoning.fitted(prompt, text), is_call="tool_calls" in message)

    def _addition(self, prompt: str, history: list[Message], message: Message, tools: Tools) -> str:
        """What the template writes for `message`, less what the prompt has written of it."""
        whole = self.dialect.render([*history, message], tools)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The prompt has more than a finished turn does, or the history reads otherwise once it is answered.
        tails: list[str | None] = [prompt, whole]
        if history:
            marked = [*history[:-1], with_sentinel(history[-1], 0)]
            texts = (self.dialect.render(marked, tools, prompt=True), self.dialect.render([*marked, message], tools))
            tails = [after_sentinel(text, 0) for text in texts]
        header, turn = tails
        if header is None or turn is None:
            raise BrokenRowError(
                f"message {len(history) + 1} cannot be found in what the chat template makes of it; "
                "set data.chat_template"
            )
        start = turn.rfind(message["content"].strip())
        return turn[shared_start(header, turn[:start] if start >= 0 else turn) :]


def _needs_sentinel(content: str, text: str) -> bool:
    """Whether only a sentinel can show that `text` holds it."""
    said = content.strip()
    return bool(said) and (len(said) < _DISTINCTIVE or said not in text)


def _left_out(message: Message, notes: list[Note]) -> None:
    if "tool_calls" not in message:
        whose = _WHOSE.get(message["role"], "an assistant's message")
        raise BrokenRowError(f"the chat template does not render {whose}; {USE_ANOTHER}")
    notes.append(Note("left_out_by_template", "the chat template has no place for text beside a tool call"))
