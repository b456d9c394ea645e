"""Storing a request's file while it arrives."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio
from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from redis import RedisError
from starlette.requests import ClientDisconnect

from tuneyard.core.jobs.projects import LimitReachedError
from tuneyard.core.jobs.records import StoredFile
from tuneyard.core.storage.blobs import Readable

from ..access.limits import check_room
from ..http.multipart import MOST_OVERHEAD_BYTES, FieldCheck, FilePart, too_large
from .context import Backend
from .upload_slots import UploadSlots

# Uploads have threads of their own, so that slow ones leave the other requests theirs.
_THREADS = anyio.CapacityLimiter(math.inf)
_PLACES = UploadSlots(own=4, spare=12)
_SILENCE_SECONDS = 60
_CHECK_EVERY_BYTES = 64 << 20


def documented_body(**other_fields: Any) -> dict[str, Any]:
    """The body is not left to FastAPI, which would first copy all of it to a disk."""
    fields = {"file": {"type": "string", "format": "binary"}} | other_fields
    schema = {"type": "object", "required": ["file"], "properties": fields}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


async def store_upload(
    request: Request, project: str, backend: Backend, check_field: FieldCheck | None = None
) -> StoredFile:
    most_bytes, receive = backend.settings.max_upload_bytes, _receiver(request)
    length = int(request.headers.get("Content-Length", 0))
    least_bytes = length - MOST_OVERHEAD_BYTES
    if least_bytes > most_bytes:
        raise too_large(most_bytes)
    room = _Room(backend, project, least_bytes, length or most_bytes)
    await run_in_threadpool(room.require_unless_known, least_bytes)

    def store() -> StoredFile:
        part = FilePart(request.headers.get("Content-Type", ""), receive, most_bytes, check_field)
        file = backend.storage.uploads.add(part.filename, _WithinRoom(part, room), project, room.require)
        backend.storage_use.note_size(file, file.bytes)
        return file

    async with _PLACES.taken(project):
        return await anyio.to_thread.run_sync(store, limiter=_THREADS)


@dataclass(frozen=True)
class _Room:
    """For a file whose size lies within these bounds."""

    backend: Backend
    project: str
    least_bytes: int
    most_bytes: int

    def require(self, size: int) -> None:
        with suppress(RedisError):  # An upload needs no Redis.
            check_room(self.backend.storage_use.total(self.project), max(1, size), self.project, self.backend.directory)

    def require_unless_known(self, size_so_far: int) -> None:
        """Bytes that the project has take no room, so a file goes on while it is the size of one that it has."""
        try:
            self.require(size_so_far)
        except LimitReachedError:
            with suppress(RedisError):
                sizes = self.backend.storage_use.file_sizes(self.project)
                if not any(max(size_so_far, self.least_bytes) <= size <= self.most_bytes for size in sizes):
                    raise


class _WithinRoom:
    """It asks again as the file grows, since the project's other uploads take room meanwhile."""

    def __init__(self, content: Readable, room: _Room) -> None:
        self._content = content
        self._room = room
        self._bytes = self._checked = 0

    def read(self, size: int, /) -> bytes:
        chunk = self._content.read(size)
        self._bytes += len(chunk)
        if self._bytes - self._checked >= _CHECK_EVERY_BYTES:
            self._room.require_unless_known(self._bytes)
            self._checked = self._bytes
        return chunk


def _receiver(request: Request) -> Callable[[], bytes]:
    """Gives another thread the body's next bytes."""
    loop, chunks = asyncio.get_running_loop(), request.stream()

    async def next_chunk() -> bytes:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                return await anext(chunks, b"")
        except TimeoutError as error:
            raise HTTPException(408, f"No data came for {_SILENCE_SECONDS} s. Send the file again.") from error
        except ClientDisconnect:
            return b""

    return lambda: asyncio.run_coroutine_threadsafe(next_chunk(), loop).result(2 * _SILENCE_SECONDS)
