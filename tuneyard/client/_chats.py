"""An answer of `/v1/chat/completions`, as it comes."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import httpx

from ._connection import Connection
from ._errors import UnavailableError
from ._events import messages_in
from ._results import Answer, parse

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
# The service ends every wait by itself, but a slow model may take long over a long prompt.
_TIMEOUT = httpx.Timeout(3600, connect=5)


def stream_answer(connection: Connection, body: Mapping[str, Any], on_text: Callable[[str], None] | None) -> Answer:
    text, is_cut_off = "", False
    with connection.stream("POST", "/v1/chat/completions", json={**body, **_STREAMED}, timeout=_TIMEOUT) as response:
        for chunk in (json.loads(each["data"]) for each in messages_in(response.iter_bytes()) if "data" in each):
            if error := chunk.get("error"):
                raise UnavailableError(error["message"], code=error["code"])
            if chunk["usage"]:
                return parse(Answer, {"text": text, "is_cut_off": is_cut_off} | chunk["usage"])
            [choice] = chunk["choices"]
            piece, is_cut_off = choice["delta"].get("content") or "", choice["finish_reason"] == "length"
            text += piece
            if piece and on_text is not None:
                on_text(piece)
    raise UnavailableError("The answer broke off. Try again.", code="unavailable")
