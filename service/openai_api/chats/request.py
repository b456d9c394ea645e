"""From the parameters of `chat.completions.create` to what a server is asked."""

import json
import secrets
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from tuneyard.core.chats import Ask
from tuneyard.core.spec.parsing import SpecError, check_storable
from tuneyard.core.spec.types import Section, one_of, refuse
from tuneyard.reading.records import UnusableRowError
from tuneyard.reading.rows.messages import read_chat
from tuneyard.reading.rows.unread import IgnoredKeys

DEFAULT_MAX_TOKENS = 2048


def _only(*idle: object) -> AfterValidator:
    """For a parameter that is taken only with a value that asks for nothing."""

    def check(value: object) -> object:
        if value not in idle:
            refuse(f"is not supported, other than as {' or '.join(map(json.dumps, idle))}")
        return value

    return AfterValidator(check)


def _require_text(content: object) -> object:
    for number, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, dict) and part.get("type") != "text":
            refuse(f"has a part of the type {str(part.get('type'))[:40]!r} at {number}, and only text is supported")
    return content


_Tokens = Annotated[int, Field(ge=1, le=32_768)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Parameters(Section):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Clients send null for what they do not use."""
        return {key: each for key, each in values.items() if each is not None} if isinstance(values, dict) else values


class OpenAITextPart(_Parameters):
    type: Literal["text"]
    text: str


class OpenAICalledFunction(_Parameters):
    name: str
    arguments: str


class OpenAIToolCall(_Parameters):
    id: str
    type: Literal["function"] = "function"
    function: OpenAICalledFunction
    index: int | None = Field(default=None, exclude=True, description="As a stream has it.")


class OpenAIMessage(_Parameters):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | list[OpenAITextPart] | None, one_of("text, or a list of text parts"), BeforeValidator(_require_text)
    ] = None
    name: str | None = None
    tool_calls: list[OpenAIToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    annotations: Annotated[list[Any] | None, _only([])] = None


class OpenAIFunction(_Parameters):
    name: Annotated[str, Field(min_length=1, max_length=200)]
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None
    strict: Annotated[bool | None, _only(False)] = None


class OpenAITool(_Parameters):
    type: Literal["function"]
    function: OpenAIFunction


class OpenAIStreamOptions(_Parameters):
    include_usage: bool = False
    include_obfuscation: Annotated[bool | None, _only(False)] = None


class OpenAIChatRequest(_Parameters):
    model: str = Field(description="`job:<id>` or an alias. Add `@<step>` for a checkpoint, or `:base` for its start.")
    messages: Annotated[list[OpenAIMessage], Field(min_length=1, max_length=2000)]
    stream: bool = False
    stream_options: OpenAIStreamOptions = OpenAIStreamOptions()
    max_completion_tokens: _Tokens | None = Field(default=None, description=f"By default {DEFAULT_MAX_TOKENS}.")
    max_tokens: _Tokens | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = Field(default=None, description="Or the model's own.")
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        _Stop | Annotated[list[_Stop], Field(max_length=16)] | None,
        one_of("a text of 1 to 256 characters, or a list of up to 16"),
    ] = None
    tools: Annotated[list[OpenAITool], Field(max_length=128)] | None = None
    tool_choice: Annotated[JsonValue, _only("auto", "none")] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Annotated[dict[str, JsonValue], Field(max_length=32)] = Field(
        default={}, description="Not OpenAI's. Options of the chat template, such as `enable_thinking`."
    )
    raw: bool = Field(default=False, description="Not OpenAI's. Continue the one message as plain text.")

    n: Annotated[int | None, _only(1)] = None
    frequency_penalty: Annotated[float | None, _only(0)] = None
    presence_penalty: Annotated[float | None, _only(0)] = None
    logit_bias: Annotated[dict[str, Any] | None, _only({})] = None
    logprobs: Annotated[bool | None, _only(False)] = None
    response_format: Annotated[dict[str, Any] | None, _only({"type": "text"})] = None
    modalities: Annotated[list[str] | None, _only(["text"])] = None
    service_tier: Annotated[str | None, _only("auto", "default")] = None
    store: Annotated[bool | None, _only(False)] = None
    # They could change no answer.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def to_ask(self, *, of_base: bool) -> Ask:
        check_storable(given := self.model_dump(exclude_none=True))
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise SpecError.at("max_tokens", "differs from max_completion_tokens; give only one")
        for number, message in enumerate(self.messages):
            if message.content is None and not message.tool_calls:
                raise SpecError.at(f"messages.{number}.content", "is required")
        try:
            # As a row of training data is read.
            tools = given.get("tools") if self.tool_choice == "auto" else None
            chat = read_chat(given["messages"], IgnoredKeys(), tools)
        except UnusableRowError as error:
            raise SpecError.at("messages", str(error)) from None
        check_storable(chat.messages, ("messages",))
        return Ask(
            id=f"chatcmpl-{secrets.token_hex(12)}",
            of_base=of_base,
            messages=chat.messages,
            tools=chat.tools,
            template_options=self.chat_template_kwargs,
            raw=self.raw,
            several_calls=self.parallel_tool_calls,
            max_tokens=self.max_completion_tokens or self.max_tokens or DEFAULT_MAX_TOKENS,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            stops=[self.stop] if isinstance(self.stop, str) else self.stop or [],
        )
