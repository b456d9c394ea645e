"""The API's end of the Redis channels on which chats and their answers travel."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tuneyard.core.chats import REPLY, Ask, Reply
from tuneyard.core.redis import keys
from tuneyard.core.redis.connections import connection_options

from ..http.chat_errors import ChatError

# On each replica. Each holds its body and a connection.
MOST_CHATS_OF_A_PROJECT = 256


class Replies:
    def __init__(self, subscription: Any) -> None:
        self._subscription = subscription

    async def next(self, seconds: float) -> Reply | None:
        message = await self._subscription.get_message(ignore_subscribe_messages=True, timeout=seconds)
        return REPLY.validate_json(message["data"]) if message else None


class Channels:
    """It belongs to the event loop, and so needs no lock."""

    def __init__(self, url: str, timeout: float) -> None:
        # A subscription that was quietly renewed would have missed a piece of the answer.
        pool = redis.asyncio.ConnectionPool.from_url(
            url, retry=Retry(NoBackoff(), 0), max_connections=1 << 14, **connection_options(timeout)
        )
        self._redis = redis.asyncio.Redis.from_pool(pool)
        self._timeout = timeout
        self._chats: Counter[str] = Counter()

    @asynccontextmanager
    async def listening(self, chat_id: str, project: str) -> AsyncIterator[Replies]:
        """Once it is left, the worker finds that nobody listens, and has the answer abandoned."""
        if self._chats[project] >= MOST_CHATS_OF_A_PROJECT:
            message = f"The project has {MOST_CHATS_OF_A_PROJECT} chats under way. Send fewer at a time."
            raise ChatError(503, "overloaded", message)
        self._chats[project] += 1
        subscription: Any = self._redis.pubsub()
        try:
            await subscription.subscribe(keys.replies(chat_id))
            if await subscription.get_message(timeout=self._timeout) is None:
                raise redis.TimeoutError("A subscription was not confirmed.")
            yield Replies(subscription)
        finally:
            self._chats[project] -= 1
            with anyio.CancelScope(shield=True):
                await subscription.aclose()

    async def send(self, ask: Ask, job_id: str, token: int) -> bool:
        """Whether the holder of that lease has got it."""
        return bool(await self._redis.publish(keys.chats(job_id, token), ask.model_dump_json()))

    async def close(self) -> None:
        await self._redis.aclose()
