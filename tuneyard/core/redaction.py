"""Keeping the operator's secrets out of text that users read. Libraries repeat them in their errors."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TextIO
from urllib.parse import unquote

_HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|KEY_ID)$", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]{1,1000}(?=@)")
_ENDPOINT_KEY = re.compile(r'"key"\s*:\s*"([^"]+)"')
_HUB_TOKEN = re.compile(r"=([^,\s]+)")
# A shorter value, such as the 1 of HF_HUB_DISABLE_IMPLICIT_TOKEN, is no secret, and would be found in any text.
_SHORTEST = 8


class Redactor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        secrets = {part for name, value in environment.items() if _SECRET_NAME.search(name) for part in value.split()}
        secrets.update(_ENDPOINT_KEY.findall(environment.get("TUNEYARD_GRADER_ENDPOINTS", "")))
        secrets.update(_HUB_TOKEN.findall(environment.get("TUNEYARD_HUB_TOKENS", "")))
        for credentials in _URL_CREDENTIALS.findall("\n".join(environment.values())):
            password = credentials.partition(":")[2] or credentials
            secrets |= {password, unquote(password)}
        self._secrets = sorted((each for each in secrets if len(each) >= _SHORTEST), key=len, reverse=True)

    def clean(self, text: str) -> str:
        text = _URL_CREDENTIALS.sub(_HIDDEN, text)
        for secret in self._secrets:
            text = text.replace(secret, _HIDDEN)
        return text


class RedactedStream:
    """Stands in for `sys.stdout` or `sys.stderr`."""

    def __init__(self, stream: TextIO, environment: Mapping[str, str]) -> None:
        self._stream = stream
        self._redactor = Redactor(environment)

    def write(self, text: str) -> int:
        self._stream.write(self._redactor.clean(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
