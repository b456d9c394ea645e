"""The rank's end of the socket on which the worker passes chats on."""

import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

from tuneyard.core.chats import ORDER, Order, Reply


class Line:
    """A thread reads it, so that the worker is not held up while a model loads."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._orders: SimpleQueue[Order] = SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._orders.put(ORDER.validate_json(self._connection.recv_bytes()))

    def receive(self, seconds: float) -> list[Order]:
        """All that have come, or the first to come within `seconds`."""
        orders: list[Order] = []
        with suppress(Empty):
            while True:
                orders.append(self._orders.get(timeout=0 if orders else seconds))
        return orders

    def send(self, reply: Reply) -> None:
        self._connection.send_bytes(reply.model_dump_json().encode())
