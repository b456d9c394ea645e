"""One chat, from finding its server to the end of its answer. Every wait has an end, and a reason to give for it."""

import asyncio
import time
from collections.abc import AsyncGenerator

from fastapi.concurrency import run_in_threadpool

from tuneyard.core.chats import HEARTBEAT_SECONDS, Answered, Ask, Begun, Piece, Refused
from tuneyard.core.errors import ErrorCode
from tuneyard.core.jobs.records import JobRecord, Status, WaitingCode
from tuneyard.core.runs import Phase

from ..http.chat_errors import ChatError
from ..upkeep.servers import has_waited_long
from .channels import Replies
from .context import Backend
from .serving import Served, server_for

_POLL_SECONDS = 0.1
_SILENCE_SECONDS = 10 * HEARTBEAT_SECONDS
# The part of its wait that a chat spends on a slot that nothing is freeing.
_SLOT_SHARE = 1 / 5


async def chat(served: Served, ask: Ask, backend: Backend) -> AsyncGenerator[Piece | Answered, None]:
    async with backend.channels.listening(ask.id, served.job.project) as replies:
        exchange = _Exchange(served, backend, replies)
        while not await exchange.begin(ask):
            pass
        while isinstance(reply := await exchange.next(), Piece):
            yield reply
        assert isinstance(reply, Answered)
        yield reply


class _Exchange:
    def __init__(self, served: Served, backend: Backend, replies: Replies) -> None:
        self._served, self._backend, self._replies = served, backend, replies
        self._seconds, self._began = backend.settings.chat_wait_seconds, time.monotonic()
        self._has_begun = False
        self._server: JobRecord

    @property
    def _waited(self) -> float:
        return time.monotonic() - self._began

    async def begin(self, ask: Ask) -> bool:
        """False if the server has gone before that, and another may answer."""
        self._server = await run_in_threadpool(server_for, self._served, self._backend)
        while not await self._send(ask):
            await self._require_time()
            await asyncio.sleep(_POLL_SECONDS)
            if await self._has_ended():
                return False
        self._has_begun = isinstance(await self.next(), Begun)
        return self._has_begun

    async def _send(self, ask: Ask) -> bool:
        server, lease = self._server, self._server.lease
        if lease is None or server.status is not Status.RUNNING or lease.stop is not None:
            return False
        return await self._backend.channels.send(ask, server.id, lease.token)

    async def next(self) -> Begun | Piece | Answered | None:
        """None only before the answer has begun."""
        heard_at, token = time.monotonic(), self._server.leases_given
        while True:
            reply = await self._replies.next(HEARTBEAT_SECONDS / 2)
            if isinstance(reply, Refused):
                status = 503 if reply.is_temporary else 400 if reply.param else 409
                raise ChatError(status, reply.code, reply.message, reply.param)
            if isinstance(reply, Begun | Piece | Answered):
                return reply
            if reply is not None:
                heard_at = time.monotonic()
            elif await self._has_ended() or self._server.lease is None or self._server.leases_given != token:
                if self._has_begun:
                    raise await self._ending()
                return None
            elif time.monotonic() - heard_at > _SILENCE_SECONDS:
                raise self._unavailable("server_stopped", "has stopped answering. Try again")
            if not self._has_begun:
                await self._require_time()

    async def _has_ended(self) -> bool:
        """Raises if it has failed or was cancelled, in which case no other is started in its place."""
        server = self._server = await run_in_threadpool(self._backend.store.get, self._server.id)
        is_lost = server.error is not None and server.error.code is ErrorCode.WORKER_LOST
        has_given_up = server.status is Status.CANCELLED and self._is_overdue(server)
        if server.status in (Status.FAILED, Status.CANCELLED) and not is_lost and not has_given_up:
            raise await self._ending()
        return server.status.has_ended

    def _is_overdue(self, server: JobRecord) -> bool:
        """It had no slot for as long as it may be idle."""
        return not server.attempt and has_waited_long(server, (server.ended_at or server.created_at).timestamp())

    async def _ending(self) -> ChatError:
        server = self._server
        if server.error is not None:
            message = f"The model's server, {server.id}, has failed. {server.error.message}"
            return ChatError(503 if server.error.code.retryable else 409, server.error.code, message)
        events = await run_in_threadpool(self._backend.store.events, server.id)
        return ChatError(
            503, "server_stopped", f"The model's server, {server.id}, has stopped. {events[-1][1].message}"
        )

    async def _require_time(self) -> None:
        server = self._server
        if server.is_waiting and self._waited > _SLOT_SHARE * self._seconds:
            [reason] = await run_in_threadpool(self._backend.store.reasons, [server.id])
            if reason is not None and reason.code is not WaitingCode.PREEMPTING:
                raise self._unavailable(reason.code, f"has no slot. {reason.message.removesuffix('.')}")
        if self._waited <= self._seconds:
            return
        if server.status is Status.RUNNING and server.phase is Phase.GENERATING and server.stop_reason is None:
            raise self._unavailable("overloaded", f"had no room for this chat within {self._seconds:g} s. Try again")
        if server.status is Status.RUNNING and server.phase is Phase.LOADING:
            raise self._unavailable("model_loading", "is still loading the model. Try again")
        raise self._unavailable("unavailable", f"was not ready within {self._seconds:g} s. Try again")

    def _unavailable(self, code: str, state: str) -> ChatError:
        return ChatError(503, code, f"The model's server, {self._server.id}, {state}.")
