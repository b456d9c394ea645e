"""Why a chat gets no answer."""

from fastapi.responses import JSONResponse

from .openai_errors import openai_error_response

_RETRY_SECONDS = 5


class ChatError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def response(self) -> JSONResponse:
        response = openai_error_response(self.status, self.code, str(self), self.param)
        if self.status == 503:
            response.headers["Retry-After"] = str(_RETRY_SECONDS)
        return response
