"""The form in which a template wants its messages, inferred by rendering a probe in each."""

from tuneyard.reading.records import BrokenRowError, Chat, Message, Note

from .calls import one_call_a_turn, with_ids, with_text_arguments
from .probes import ANSWER, ARGUMENTS, FUNCTIONS, QUESTION, RESULT, TOOLS, calling
from .templates import USE_ANOTHER, ChatTemplate, Options, Tools

_SHORT_ID = 9
_MAX_PROBE_CHARACTERS = 1_000_000


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._content_as_parts = self._arguments_as_text = False
        if QUESTION["content"] not in self.probe([QUESTION], prompt=True):
            self._content_as_parts = True
            self._content_as_parts = QUESTION["content"] in self.probe([QUESTION], prompt=True)
        plain = self.render([QUESTION, ANSWER])
        if QUESTION["content"] not in plain or ANSWER["content"] not in plain:
            raise BrokenRowError("the chat template leaves out a message")
        if len(plain) > _MAX_PROBE_CHARACTERS:
            raise BrokenRowError(f"the chat template writes more than {_MAX_PROBE_CHARACTERS:,} characters")

        # Most templates take the arguments as an object. The rest fail on one, or print it as Python does.
        call = self._calls(calling(1))
        if FUNCTIONS[0] not in call or str(ARGUMENTS) in call:
            self._arguments_as_text = True
            call = self._calls(calling(1))
        self.renders_calls = FUNCTIONS[0] in call
        self._renders_arguments = ARGUMENTS["word"] in call
        self._takes_several_calls = all(name in self._calls(calling(2)) for name in FUNCTIONS)
        self._id_length = None if self._calls(calling(1, id_length=24)) else _SHORT_ID
        nameless = calling(1)
        del nameless["tool_calls"][0]["id"]
        result = {key: value for key, value in RESULT.items() if key != "tool_call_id"}
        self._needs_ids = RESULT["content"] not in self.probe([QUESTION, nameless, result], TOOLS, prompt=True)

    def render(
        self, messages: list[Message], tools: Tools = None, *, prompt: bool = False, options: Options = None
    ) -> str:
        return self.template.render(
            [self._formatted(message) for message in messages], tools, prompt=prompt, options=options
        )

    def probe(
        self, messages: list[Message], tools: Tools = None, *, prompt: bool = False, options: Options = None
    ) -> str:
        """Empty if the template does not take it."""
        try:
            return self.render(messages, tools, prompt=prompt, options=options)
        except BrokenRowError:
            return ""

    def arranged(self, chat: Chat, notes: list[Note]) -> Chat:
        """With its tool calls as the template takes them."""
        max_calls = max(len(message.get("tool_calls", [])) for message in chat.messages)
        if not max_calls:
            return chat
        if not self.renders_calls:
            raise BrokenRowError(f"the chat template does not render tool calls; {USE_ANOTHER}")
        if not self._renders_arguments:
            raise BrokenRowError(f"the chat template does not render the arguments of tool calls; {USE_ANOTHER}")
        if max_calls > 1 and not self._takes_several_calls:
            chat = one_call_a_turn(chat)
            split = (
                "the chat template takes one tool call a turn, so calls made at once are trained one after the other"
            )
            notes.append(Note("calls_split", split))
        return with_ids(chat, needed=self._needs_ids, length=self._id_length)

    def _calls(self, message: Message) -> str:
        return self.probe([QUESTION, message], TOOLS).partition(QUESTION["content"])[2]

    def _formatted(self, message: Message) -> Message:
        if "reasoning_content" in message:  # Templates read it under any of these names.
            message = message | dict.fromkeys(("reasoning", "thinking"), message["reasoning_content"])
        if self._arguments_as_text and "tool_calls" in message:
            message = with_text_arguments(message)
        if self._content_as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message
