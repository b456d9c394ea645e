"""One shape for every error, but OpenAI's under `/v1`."""

import errno
import logging
import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from redis import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ExceptionHandler

from tuneyard.core.jobs.projects import LimitReachedError
from tuneyard.core.jobs.transitions import JobStateError
from tuneyard.core.redis.connections import RebuildingError
from tuneyard.core.spec.parsing import MAX_PROBLEMS, Problem, SpecError
from tuneyard.core.store.job_store import UnknownJobError
from tuneyard.core.store.sweep_store import UnknownSweepError

from .openai_errors import is_openai_path, openai_error_response

log = logging.getLogger(__name__)

_CODES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    409: "conflict",
    413: "too_large",
    429: "rate_limited",
    503: "unavailable",
    507: "storage_full",
}


class Refusal(BaseModel):
    code: str = Field(examples=["invalid_spec"])
    message: str = Field(examples=["training.epoch: unknown key; the nearest known key is training.epochs"])
    problems: list[Problem] = []


class ErrorResponse(BaseModel):
    error: Refusal


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": ErrorResponse, "description": HTTPStatus(status).phrase} for status in statuses}


def invalid_parameter(name: str, message: str) -> RequestValidationError:
    return RequestValidationError([{"loc": ("request", name), "msg": message, "type": "value_error"}])


def _respond(
    request: HTTPConnection, status: int, message: str, code: str | None = None, problems: Sequence[Problem] = ()
) -> JSONResponse:
    code = code or _CODES.get(status, "invalid_request")
    if is_openai_path(request.scope["path"]):
        return openai_error_response(status, code, message, problems[0].field if problems else None)
    refusal = Refusal(code=code, message=message, problems=list(problems))
    return JSONResponse(ErrorResponse(error=refusal).model_dump(), status)


def http_error_response(request: HTTPConnection, error: HTTPException) -> JSONResponse:
    response = _respond(request, error.status_code, error.detail)
    response.headers.update(error.headers or {})
    return response


def _problem(error: dict[str, Any]) -> Problem:
    if error["type"] == "json_invalid":
        return Problem(field="", message=f"not valid JSON: {error['ctx']['error']}")
    message = "is not supported; remove it" if error["type"] == "extra_forbidden" else error["msg"]
    # A union's tags are no keys, and a check of a whole section can name one of its keys.
    path = [str(part) for part in error["loc"][1:] if not re.fullmatch(r"<\w+>", str(part))]
    key = error.get("ctx", {}).get("key")
    return Problem(field=".".join([*path, key] if key else path), message=message)


def _passing_on(status: int, code: str | None = None) -> ExceptionHandler:
    """For an error whose own message is meant for the user."""

    async def handle(request: Request, error: Exception) -> JSONResponse:
        return _respond(request, status, str(error), code)

    return handle


def install_error_handlers(app: FastAPI) -> None:
    app.add_exception_handler(UnknownJobError, _passing_on(404))
    app.add_exception_handler(UnknownSweepError, _passing_on(404))
    app.add_exception_handler(JobStateError, _passing_on(409))
    app.add_exception_handler(LimitReachedError, _passing_on(409, "limit_reached"))
    app.add_exception_handler(RebuildingError, _passing_on(503))

    @app.exception_handler(SpecError)
    async def invalid_spec(request: Request, error: SpecError) -> JSONResponse:
        return _respond(request, 422, str(error), "invalid_spec", error.problems)

    @app.exception_handler(RequestValidationError)
    async def invalid_request(request: Request, error: RequestValidationError) -> JSONResponse:
        problems = [_problem(each) for each in error.errors()[:MAX_PROBLEMS]]
        return _respond(request, 422, "\n".join(map(str, problems)), problems=problems)

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> JSONResponse:
        return http_error_response(request, error)

    @app.exception_handler(ClientDisconnect)
    async def broke_off(request: Request, error: ClientDisconnect) -> JSONResponse:
        return _respond(request, 400, "The request broke off before its body's end.")

    @app.exception_handler(RedisError)
    async def redis_down(request: Request, error: RedisError) -> JSONResponse:
        log.warning("Redis is out of reach: %s", error)
        return _respond(request, 503, "The job store is out of reach. Try again shortly.")

    @app.exception_handler(OSError)
    async def storage_failed(request: Request, error: OSError) -> JSONResponse:
        log.error("Storage failed: %s", error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _respond(request, 507, "The service's storage is full. Delete some jobs, then try again.")
        return _respond(request, 503, "The service's storage cannot be used. Try again, or tell its operator.")
