"""An answer as OpenAI's SDK reads it, whole or in chunks."""

import secrets
import time
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from tuneyard.core.chats import Answered, FinishReason, ToolCall


class OpenAIMadeCall(BaseModel):
    id: str = Field(default_factory=lambda: f"call_{secrets.token_hex(12)}")
    type: Literal["function"] = "function"
    function: ToolCall


class OpenAIUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int = Field(description="With the token that ends the answer.")
    total_tokens: int

    @classmethod
    def of(cls, end: Answered) -> Self:
        prompt, completion = end.prompt_tokens, end.completion_tokens
        return cls(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)


class OpenAIAnswer(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None
    tool_calls: list[OpenAIMadeCall] = Field(default=[], exclude_if=lambda value: not value)


class OpenAIChoice(BaseModel):
    index: int = 0
    message: OpenAIAnswer
    finish_reason: FinishReason


class OpenAIChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[OpenAIChoice]
    usage: OpenAIUsage

    @classmethod
    def of(cls, model: str, text: str, end: Answered) -> Self:
        answer = OpenAIAnswer(content=None if end.calls and not text else text, tool_calls=_calls(end))
        choice = OpenAIChoice(message=answer, finish_reason=end.finish_reason)
        return cls(id=end.id, created=int(time.time()), model=model, choices=[choice], usage=OpenAIUsage.of(end))


class Chunks:
    def __init__(self, chat_id: str, model: str, *, with_usage: bool) -> None:
        self._with_usage = with_usage
        self._shared = {"id": chat_id, "object": "chat.completion.chunk", "created": int(time.time()), "model": model}

    def delta(self, finish_reason: FinishReason | None = None, **delta: Any) -> dict[str, Any]:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return self._shared | {"choices": choices} | ({"usage": None} if self._with_usage else {})

    def last(self, end: Answered) -> list[dict[str, Any]]:
        calls = [self.delta(tool_calls=[call.model_dump() | {"index": at}]) for at, call in enumerate(_calls(end))]
        usage = self._shared | {"choices": [], "usage": OpenAIUsage.of(end).model_dump()}
        return [*calls, self.delta(end.finish_reason), *[usage] * self._with_usage]


def _calls(end: Answered) -> list[OpenAIMadeCall]:
    return [OpenAIMadeCall(function=call) for call in end.calls]
