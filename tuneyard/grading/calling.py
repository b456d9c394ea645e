"""Sending graders' requests: several at once, with retries, and none to an endpoint that has proved to be down."""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar

import httpx

from tuneyard.core.endpoints import Endpoint
from tuneyard.core.text import printable

from .remote import Request
from .samples import Grade

RETRY_SECONDS = (0.25, 1.0, 4.0)

_LONGEST_WAIT_SECONDS = 30
_POLL_SECONDS = 0.2
_LARGEST_REPLY = 1 << 20
_EXCERPT = 200
# These blame the request. Any other status but a success is the endpoint's trouble, or its configuration's.
_REFUSALS = (400, 413, 422)

_is_calling = ContextVar("is_calling", default=False)
# httpx logs the address of each request, and a job's log is its users' to read.
for _name in ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy"):
    logging.getLogger(_name).addFilter(lambda _: not _is_calling.get())


class _OutageError(Exception):
    def __init__(self, what: str, *, may_pass: bool = True, asked_seconds: float = 0) -> None:
        super().__init__(what)
        self.may_pass, self.asked_seconds = may_pass, asked_seconds


class Caller:
    """Its event loop runs in the calling thread, and only during `send`."""

    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._endpoints = endpoints
        self._client = httpx.AsyncClient(
            timeout=None, follow_redirects=False, limits=httpx.Limits(max_connections=None)
        )
        self._loop = asyncio.new_event_loop()

    def close(self) -> None:
        self._loop.run_until_complete(self._client.aclose())
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    def send(self, requests: Sequence[Request], between: Callable[[], None]) -> list[Grade]:
        grades: dict[int, Grade] = {}
        tasks = []
        for name in {request.endpoint for request in requests}:
            line = _Line(name, self._endpoints[name], self._client)
            line.waiting = [(number, each) for number, each in enumerate(requests) if each.endpoint == name][::-1]
            tasks += [self._loop.create_task(line.work(grades)) for _ in range(self._endpoints[name].concurrency)]
        try:
            while self._loop.run_until_complete(asyncio.wait(tasks, timeout=_POLL_SECONDS))[1]:
                between()
        finally:
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
        for task in tasks:
            task.result()
        return [grades[number] for number in range(len(requests))]


class _Line:
    """The requests of one `send` to one endpoint."""

    def __init__(self, name: str, endpoint: Endpoint, client: httpx.AsyncClient) -> None:
        self.waiting: list[tuple[int, Request]] = []
        self._name, self._endpoint, self._client = name, endpoint, client
        self._replies = 0
        self._outage: Grade | None = None

    async def work(self, grades: dict[int, Grade]) -> None:
        _is_calling.set(True)
        while self.waiting:
            number, request = self.waiting.pop()
            grades[number] = self._outage or await self._grade(request)

    async def _grade(self, request: Request) -> Grade:
        replies, delays = self._replies, list(RETRY_SECONDS)
        while True:
            try:
                status, reply = await self._post(request)
            except _OutageError as error:
                if not (delays and error.may_pass) or self._outage:
                    message = (
                        f"The grader endpoint {self._name} {error}. Its operator should check it and its settings."
                    )
                    grade = Grade(None, message, is_outage=True, cause="endpoint")
                    if self._replies == replies:  # Otherwise it answers others, and is not down.
                        self._outage = grade
                    return grade
                await asyncio.sleep(max(delays.pop(0), error.asked_seconds))
            else:
                self._replies += 1
                return self._read(request, status, reply)

    async def _post(self, request: Request) -> tuple[int, str | None]:
        """The reply is None if it is too large. A library's error may hold the address, so only its type is told."""
        endpoint, url = self._endpoint, httpx.URL(self._endpoint.url)
        if request.path:
            url = url.copy_with(path=url.path.rstrip("/").removesuffix(request.path) + request.path)
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        headers |= {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        try:
            async with (
                asyncio.timeout(endpoint.timeout_seconds),
                self._client.stream("POST", url, content=json.dumps(request.body), headers=headers) as response,
            ):
                _require_service(response)
                reply = bytearray()
                async for chunk in response.aiter_raw():
                    reply += chunk
                    if len(reply) > _LARGEST_REPLY:
                        return response.status_code, None
                return response.status_code, reply.decode(errors="replace")
        except TimeoutError:
            raise _OutageError(f"gave no reply in {endpoint.timeout_seconds:g} s") from None
        except (httpx.HTTPError, OSError) as error:
            raise _OutageError(f"cannot be reached ({type(error).__name__})") from None

    def _read(self, request: Request, status: int, reply: str | None) -> Grade:
        if reply is None:
            return Grade(None, f"The reply of {self._name} is over {_LARGEST_REPLY >> 20} MiB.", cause="reply")
        if status in _REFUSALS:
            message = f"{self._name} refused the request with status {status}: {self._excerpt(reply)}"
            return Grade(None, message, cause="endpoint")
        try:
            return request.read(reply)
        except ValueError as error:
            return Grade(None, f"The reply of {self._name} has {error}. It was: {self._excerpt(reply)}", cause="reply")

    def _excerpt(self, reply: str) -> str:
        with suppress(ValueError, RecursionError, LookupError, TypeError):
            value = json.loads(reply)
            reply = json.dumps(value, ensure_ascii=False)  # Without escapes that would disguise a secret.
            reply = str(value["choices"][0]["message"]["content"])
        return printable(self._endpoint.hide_in(reply)[:_EXCERPT])


def _require_service(response: httpx.Response) -> None:
    status = response.status_code
    if response.is_success or status in _REFUSALS:
        return
    asked = response.headers.get("Retry-After", "")
    raise _OutageError(
        f"answers with status {status}" + (", a redirect, which is not followed" if response.is_redirect else ""),
        may_pass=status in (408, 409, 429) or status >= 500,
        asked_seconds=min(float(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else 0,
    )
