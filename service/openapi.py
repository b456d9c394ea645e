"""The OpenAPI document, with what FastAPI cannot see from the routes: keys, and the middleware's errors."""

import json
import re
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI

from tuneyard.core.jobs.sweep_request import SweepRequest

from .access.gate import is_open
from .http.openai_errors import OpenAIErrorResponse, is_openai_path, openai_status

_SCHEMAS = "#/components/schemas"
_SCHEME = {"type": "http", "scheme": "bearer", "description": "A service without keys ignores it."}
# `JobView` and the like are published as `Job` and so on, which in Python are the client's classes.
_VIEW = re.compile(r"\b(Job|Sweep|Worker)View\b")


class DocumentedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": _SCHEME}
        for model in (OpenAIErrorResponse, SweepRequest):
            schema = model.model_json_schema(ref_template=f"{_SCHEMAS}/{{model}}")
            document["components"]["schemas"] = schema.pop("$defs") | document["components"]["schemas"]
            document["components"]["schemas"][model.__name__] = schema
        for path, operations in document["paths"].items():
            for operation in operations.values():
                _complete(operation, path)
        return dict(json.loads(_VIEW.sub(r"\1", json.dumps(document))))


def _complete(operation: dict[str, Any], path: str) -> None:
    statuses = {int(status) for status in operation["responses"] if int(status) >= 400}
    if "requestBody" in operation:
        statuses |= {400, 413}
    if not is_open(path):
        operation["security"] = [{"key": []}]
        statuses |= {401, 403, 429}
    shape = "ErrorResponse"
    if is_openai_path(path):
        shape, statuses = OpenAIErrorResponse.__name__, set(map(openai_status, statuses))
        operation["responses"].pop("422", None)
    content = {"application/json": {"schema": {"$ref": f"{_SCHEMAS}/{shape}"}}}
    # An error is JSON, whatever the route answers with otherwise.
    for status in sorted(statuses):
        operation["responses"][str(status)] = {"description": HTTPStatus(status).phrase, "content": content}
