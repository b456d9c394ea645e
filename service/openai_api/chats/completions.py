"""`client.chat.completions`."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from redis import RedisError
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect

from tuneyard.core.chats import Answered, Piece

from ...backend.chatting import chat
from ...backend.context import UsesBackend, UsesCaller
from ...backend.serving import find_model
from ...http.chat_errors import ChatError
from ...http.errors import documented
from .request import OpenAIChatRequest
from .view import Chunks, OpenAIChatCompletion

router = APIRouter()

T = TypeVar("T")
_Replies = AsyncGenerator[Piece | Answered, None]

_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
_UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


@router.post("/chat/completions", response_model=OpenAIChatCompletion, responses=documented(404, 409) | _STREAM)
async def openai_create_chat_completion(
    wanted: OpenAIChatRequest, request: Request, backend: UsesBackend, caller: UsesCaller
) -> Response:
    """Try a job's model. The first chat starts a `serve` job, and waits for it to load."""
    served = await run_in_threadpool(find_model, wanted.model, caller, backend)
    ask = await run_in_threadpool(wanted.to_ask, of_base=served.of_base)
    replies = chat(served, ask, backend)
    if not wanted.stream:
        completion = await _unless_gone(request, _whole(wanted.model, replies))
        return Response(completion.model_dump_json(), media_type="application/json")
    # Until something has been said, a failure can still have its status.
    first = await _unless_gone(request, replies.asend(None))
    chunks = Chunks(ask.id, wanted.model, with_usage=wanted.stream_options.include_usage)

    async def close() -> None:
        await replies.aclose()

    events = _events(first, replies, chunks)
    return StreamingResponse(events, 200, _UNBUFFERED, "text/event-stream", BackgroundTask(close))


async def _whole(model: str, replies: _Replies) -> OpenAIChatCompletion:
    *pieces, end = [reply async for reply in replies]
    assert isinstance(end, Answered)
    return OpenAIChatCompletion.of(model, "".join(each.text for each in pieces if isinstance(each, Piece)), end)


async def _events(reply: Piece | Answered, replies: _Replies, chunks: Chunks) -> AsyncIterator[str]:
    def event(data: dict[str, Any]) -> str:
        return f"data: {json.dumps(data)}\n\n"

    yield event(chunks.delta(role="assistant", content=""))
    try:
        while isinstance(reply, Piece):
            yield event(chunks.delta(content=reply.text))
            reply = await anext(replies)
    except (ChatError, RedisError) as error:
        lost = ChatError(503, "unavailable", "The job store is out of reach. Try again shortly.")
        yield f"data: {bytes((error if isinstance(error, ChatError) else lost).response().body).decode()}\n\n"
    else:
        yield "".join([*map(event, chunks.last(reply)), "data: [DONE]\n\n"])


async def _unless_gone(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """The body has been read, so all that the client can still do is leave."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
