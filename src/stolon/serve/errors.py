"""Errors in the shape that OpenAI's clients read."""

import logging
import traceback
from typing import Any

from fastapi.responses import JSONResponse

from stolon.core.errors import InputError, MemoryLimitError

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, InputError | MemoryLimitError):
        return ApiError(400, str(error))
    # Only the client gets the message, which may quote its prompt.
    name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("stolon.serve").error("a request failed with %s\n%s", name, frames)
    return ApiError(500, f"{name}: {error}")
