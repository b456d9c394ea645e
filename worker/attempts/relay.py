"""Passing chats between Redis and a `serve` job's rank. The worker only ever calls out, and keeps none of them."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Self

from redis import RedisError

from tuneyard.core.chats import HEARTBEAT_SECONDS, REPLY, Abandon, Answered, Ask, Heartbeat, Order, Refused, Reply
from tuneyard.core.redaction import Redactor
from tuneyard.core.redis import keys
from tuneyard.core.redis.types import Redis

# Those that wait, and those under way.
MOST_CHATS = 64

_POLL_SECONDS = 0.2
_PING_SECONDS = 5


class Relay:
    """It says nothing when it ends. Callers then read why in the job's record."""

    def __init__(self, client: Redis, channel: str) -> None:
        self._redis, self._channel = client, channel
        self._own_end, self.rank_end = socket.socketpair()
        self._line = Connection(self._own_end.dup().detach())
        self._writing = threading.Lock()
        self._open: set[str] = set()
        self._ending = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(each,)) for each in (self._pass_in, self._pass_out)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Once the rank is gone. What it has said is still passed on."""
        self._ending.set()
        self._own_end.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for end in (self._line, self._own_end, self.rank_end):
            end.close()

    def _run(self, work: Callable[[], None]) -> None:
        with suppress(EOFError, OSError):  # The line has been shut.
            work()

    def _pass_in(self) -> None:
        while not self._ending.is_set():
            try:
                self._listen()
            except RedisError:  # The lease's holder logs it.
                self._ending.wait(1)

    def _listen(self) -> None:
        with closing(self._redis.pubsub(ignore_subscribe_messages=True)) as subscription:
            subscription.subscribe(self._channel)
            pinged_at = time.monotonic()
            while not self._ending.is_set():
                if (message := subscription.get_message(timeout=_POLL_SECONDS)) and message["type"] == "message":
                    self._take(Ask.model_validate_json(message["data"]))
                # Only writing shows a connection that Redis has given up during an outage.
                if time.monotonic() - pinged_at >= _PING_SECONDS:
                    subscription.ping()
                    pinged_at = time.monotonic()

    def _take(self, ask: Ask) -> None:
        if len(self._open) < MOST_CHATS:
            self._open.add(ask.id)
            self._order(ask)
        else:
            message = f"The model's server has {MOST_CHATS} chats in hand, and takes no more. Send fewer at a time."
            self._publish(Refused(id=ask.id, code="overloaded", message=message, is_temporary=True))

    def _pass_out(self) -> None:
        beat_at = time.monotonic()
        while True:
            if self._line.poll(_POLL_SECONDS):
                self._reply(REPLY.validate_json(self._line.recv_bytes()))
            if time.monotonic() - beat_at >= HEARTBEAT_SECONDS:
                for chat_id in list(self._open):
                    self._reply(Heartbeat(id=chat_id))
                beat_at = time.monotonic()

    def _reply(self, reply: Reply) -> None:
        """After one that is lost, the chat gets no more, or its answer would have a gap."""
        if reply.id not in self._open:
            return
        if isinstance(reply, Answered | Refused):
            self._open.remove(reply.id)
            self._publish(reply)
        elif not self._publish(reply):
            self._open.remove(reply.id)
            with suppress(BrokenPipeError):
                self._order(Abandon(id=reply.id))

    def _publish(self, reply: Reply) -> bool:
        """Whether anyone has heard it."""
        if isinstance(reply, Refused):  # It may quote a library's error.
            reply = reply.model_copy(update={"message": Redactor(os.environ).clean(reply.message)})
        with suppress(RedisError):
            return self._redis.publish(keys.replies(reply.id), reply.model_dump_json()) > 0
        return False

    def _order(self, order: Order) -> None:
        with self._writing:
            self._line.send_bytes(order.model_dump_json().encode())
