"""Finding the assistant's turns in the full rendering of a chat, for any template.

A turn starts where the template's generation prompt stops, since that is where the model takes over at inference,
and ends with its end marker. Both are learnt by rendering sample chats; generation markers are not needed.
"""

import json
from typing import Any, NamedTuple

from tuneyard.core.errors import ErrorCode, RunError

from ..records import BrokenRowError, Chat, Message, Remark
from ..text_encoder import Span, any_of, shared_length
from .marks import Rendering, render_with_places, with_marks, without_marks
from .templates import ChatTemplate

_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_FUNCTION = {"name": "look_up_sample", "arguments": {"word": "yard"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "sample001", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "content": "Result", "name": "look_up_sample", "tool_call_id": "sample001"}
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "A word"}}, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": "look_up_sample", "description": "Look", "parameters": _SCHEMA}}]

_NO_TOOL_CALLS = (
    "the chat template does not render tool calls, so the model would learn an empty answer; "
    "set data.chat_template to one that does, or use a model that has one"
)


class Header(NamedTuple):
    """The text from the end of a message to the start of the answer to it."""

    prompt: str
    """As at inference, where it may open a thought that finished turns leave out."""
    always: str
    """The part that every finished turn has."""


class RenderedChat(NamedTuple):
    text: str
    spans: list[Span]


class TurnFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        tokenizer = template.tokenizer
        self._end_token: str = tokenizer.eos_token
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self._special = {text for text, token in added.items() if token.special}
        self._added = any_of(list(added))
        self._headers: dict[str, Header] = {}
        self._arguments_as_text = False
        self._renders_arguments = True

        self.inserted: set[str] = set()
        """The added tokens that the template writes."""
        self.stops: set[str] = set()
        """The markers on which generation should stop."""
        self.missing_header = ""
        """The header of an answer, if the template has no generation prompt that writes it."""
        self._markers: set[str] = set()
        try:
            self._learn_turns()
        except BrokenRowError as error:
            raise RunError(
                ErrorCode.DATA_INVALID,
                f"Even on a plain question and answer, {error}. Set data.chat_template to the text of a working "
                "Jinja template.",
            ) from error
        self.has_end_marker = bool(self._markers)
        if not self.has_end_marker:
            self.stops = {self._end_token}
            self.inserted.add(self._end_token)
        self._learn_tool_calls()
        self._marker = any_of(list(self._markers))

    def prompt(self, question: str) -> str:
        return self.template.render([{"role": "user", "content": question}], None, prompt=True) + self.missing_header

    def render(self, chat: Chat, remarks: list[Remark]) -> RenderedChat:
        messages = self._adapt(chat.messages)
        rendering = render_with_places(self.template, messages, chat.tools)
        self._check_complete(chat, rendering, remarks)
        text, spans = rendering.text, []
        for index in (index for index, trained in enumerate(chat.trained) if trained):
            start = self._start(messages, chat.tools, rendering, index)
            spans.append((start, self._end(messages, chat.tools, rendering, index)))
        if not self.has_end_marker and messages[-1]["role"] == "assistant":
            text += self._end_token
            if chat.trained[-1]:
                spans[-1] = (spans[-1][0], len(text))
        return RenderedChat(text, spans)

    def _check_complete(self, chat: Chat, rendering: Rendering, remarks: list[Remark]) -> None:
        for index, message in enumerate(chat.messages):
            calls = message.get("tool_calls", [])
            if any((index, number + 1) not in rendering.places for number in range(len(calls))):
                raise BrokenRowError(_NO_TOOL_CALLS)
            if calls and not self._renders_arguments:
                raise BrokenRowError("the chat template leaves out the arguments of tool calls; set data.chat_template")
            if message["content"].strip() and (index, 0) not in rendering.places:
                lost = f"the chat template leaves out the text of a message from the {message['role']}"
                if message["role"] != "system" and not calls:
                    raise BrokenRowError(f"{lost}; set data.chat_template to one that renders it")
                remarks.append(Remark("left_out_by_template", lost))
            elif chat.trained[index] and rendering.end_of(index) is None:
                raise BrokenRowError(f"the chat template leaves out message {index + 1}; set data.chat_template")
            if chat.trained[index] and _reasoning(message) not in rendering.text:
                remarks.append(Remark("left_out_by_template", "the chat template leaves out a turn's reasoning"))
        if chat.tools and self.template.render(self._adapt(chat.messages), None) == rendering.text:
            remarks.append(Remark("left_out_by_template", "the chat template leaves out the list of tools"))

    def _start(self, messages: list[Message], tools: Any, rendering: Rendering, index: int) -> int:
        text, inside = rendering.text, min(rendering.by_message[index])
        after = rendering.end_of(index - 1)
        if after is not None and after <= inside:
            header = self._headers.get(messages[index - 1]["role"])
            if header and text.startswith(header.always, after):
                prompt = header.prompt
            elif self.missing_header:
                prompt = ""
            else:
                prompt = self._tail(messages[:index], tools, prompt=True)
            if prompt:
                return after + _shared_tags(prompt, text[after:inside])
        # Nothing precedes the turn, or no generation prompt says where it starts.
        content = messages[index]["content"].strip()
        if (index, 0) in rendering.places and text.endswith(content, 0, inside):
            return inside - len(content)
        opening = self.missing_header or self._opening
        if opening and (found := text.rfind(opening, 0, inside)) >= 0:
            return found + len(opening)
        raise BrokenRowError(f"the start of message {index + 1} cannot be found in the chat template's output")

    def _end(self, messages: list[Message], tools: Any, rendering: Rendering, index: int) -> int:
        text, inside = rendering.text, max(rendering.by_message[index])
        following = [place for place in rendering.by_message.get(index + 1, []) if place >= inside]
        limit = min(following, default=len(text))
        if marker := self._marker.search(text, inside, limit):
            return marker.end()
        closing = self._tail(messages[: index + 1], tools, prompt=False)
        return inside + len(closing[: shared_length(closing, text[inside:limit])].rstrip())

    def _tail(self, messages: list[Message], tools: Any, *, prompt: bool) -> str:
        """What the template writes after the last message, when the chat stops there."""
        marked = [*messages[:-1], with_marks(messages[-1], 0)]
        text, places = without_marks(self.template.render(marked, tools, prompt=prompt))
        place = max(places.values(), default=len(text))
        # The mark can change what follows it, in a template that looks at how a message ends.
        real = self.template.render(messages, tools, prompt=prompt)
        return real[place:] if real.startswith(text[:place]) else text[place:]

    def _adapt(self, messages: list[Message]) -> list[Message]:
        if not self._arguments_as_text:
            return messages
        return [_with_text_arguments(message) if "tool_calls" in message else message for message in messages]

    def _sample(self, messages: list[Message], tools: Any = None) -> tuple[str, list[int]]:
        rendering = render_with_places(self.template, messages, tools)
        ends = [end for index in range(len(messages)) if (end := rendering.end_of(index)) is not None]
        if len(ends) < len(messages):
            raise BrokenRowError("the chat template leaves out a message")
        self.inserted.update(self._added.findall(rendering.text))
        return rendering.text, ends

    def _learn_turns(self) -> None:
        text, ends = self._sample([_QUESTION, _ANSWER])
        last_header, last_closing = text[ends[0] : ends[1]].removesuffix(_ANSWER["content"]), text[ends[1] :]
        try:
            text, ends = self._sample([_QUESTION, _ANSWER, _QUESTION, _ANSWER])
            header, closing = text[ends[0] : ends[1]].removesuffix(_ANSWER["content"]), text[ends[1] : ends[2]]
        except BrokenRowError:  # A template for one turn only.
            header, closing = last_header, last_closing

        prompt, bare = (self._tail([_QUESTION], None, prompt=flag) for flag in (True, False))
        self.inserted.update(self._added.findall(prompt))
        if prompt == bare and header.startswith(bare) and header[len(bare) :].strip():
            prompt, self.missing_header = header, header[len(bare) :]
        always = prompt[: min(shared_length(prompt, header), shared_length(prompt, last_header))]
        self._headers["user"] = Header(prompt, always)
        self._opening = always[shared_length(always, bare) :]

        # Some templates end the whole chat with one more token, and some end its last turn differently.
        if shared := self._added.findall(closing[: shared_length(closing, last_closing)]):
            self.stops = {self._choose(shared)}
        elif final := self._added.findall(last_closing):
            self.stops = {self._choose(final)}
            if earlier := self._added.match(closing):
                self._markers.add(earlier[0])
        self._markers |= self.stops

    def _choose(self, tokens: list[str]) -> str:
        if self._end_token in tokens:
            return self._end_token
        return next((token for token in tokens if token in self._special), tokens[0])

    def _learn_tool_calls(self) -> None:
        # Most templates take the arguments as an object. The rest fail on one, or print it as Python does.
        for as_text in (False, True):
            self._arguments_as_text = as_text
            try:
                text, ends = self._sample(self._adapt([_QUESTION, _CALL]), _TOOLS)
            except BrokenRowError:
                continue
            if str(_FUNCTION["arguments"]) not in text:
                break
        else:
            self._arguments_as_text = False
            return
        self._renders_arguments = "yard" in text[ends[0] :]
        closing = self._added.findall(text[ends[1] :])
        if self.has_end_marker and closing and self._markers.isdisjoint(closing):
            self._markers.add(closing[-1])
            self.stops.add(closing[-1])
        try:
            messages = self._adapt([_QUESTION, _CALL, _RESULT, _ANSWER])
            text, ends = self._sample(messages, _TOOLS)
            header = text[ends[2] : ends[3]].removesuffix(_ANSWER["content"])
            prompt = header if self.missing_header else self._tail(messages[:3], _TOOLS, prompt=True)
        except BrokenRowError:  # Rows with tool results will say so themselves.
            return
        self._headers["tool"] = Header(prompt, prompt[: shared_length(prompt, header)])


def _reasoning(message: Message) -> str:
    thought, closed, _ = message["content"].partition("</think>")
    reasoning: str = message.get("reasoning_content") or (thought.rpartition("<think>")[2] if closed else "")
    return reasoning.strip()


def _shared_tags(prompt: str, text: str) -> int:
    """How far the two agree. `<think>` and `<tool_call>` have nothing in common."""
    length = shared_length(prompt, text)
    opened = prompt.rfind("<", 0, length)
    return opened if length < len(prompt) and opened > prompt.rfind(">", 0, length) else length


def _with_text_arguments(message: Message) -> Message:
    calls = [
        call
        | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}}
        for call in message["tool_calls"]
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls}
