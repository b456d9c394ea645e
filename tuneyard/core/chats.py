"""What passes between the API and a `serve` job's rank, through Redis and the worker. It is never stored or logged."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

# While it has a chat in hand, a worker says so this often.
HEARTBEAT_SECONDS = 1

FinishReason = Literal["stop", "length", "tool_calls"]


class Ask(BaseModel):
    kind: Literal["ask"] = "ask"
    id: str
    # For the model that the served job started from.
    of_base: bool = False
    # As chat templates take them.
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] = {}
    raw: bool = False
    several_calls: bool = True
    max_tokens: int
    # None is the model's own.
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stops: list[str] = []


class Abandon(BaseModel):
    """Nobody waits for the answer any more."""

    kind: Literal["abandon"] = "abandon"
    id: str


class Heartbeat(BaseModel):
    kind: Literal["heartbeat"] = "heartbeat"
    id: str


class Begun(BaseModel):
    """The model is loaded, and has room for the chat."""

    kind: Literal["begun"] = "begun"
    id: str


class Piece(BaseModel):
    kind: Literal["piece"] = "piece"
    id: str
    text: str


class ToolCall(BaseModel):
    name: str
    arguments: str  # A JSON object.


class Answered(BaseModel):
    kind: Literal["answered"] = "answered"
    id: str
    finish_reason: FinishReason
    calls: list[ToolCall] = []
    prompt_tokens: int
    completion_tokens: int


class Refused(BaseModel):
    kind: Literal["refused"] = "refused"
    id: str
    code: str
    message: str
    # The parameter that is at fault, if one is.
    param: str | None = None
    is_temporary: bool = False


Order = Ask | Abandon
Reply = Heartbeat | Begun | Piece | Answered | Refused
ORDER: TypeAdapter[Order] = TypeAdapter(Annotated[Order, Field(discriminator="kind")])
REPLY: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])
