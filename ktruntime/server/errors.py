"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from ktformats.errors import KtError
from ktruntime.engine.request import ContextExceededError

TYPES = {401: "authentication_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(KtError):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: KtError) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        too_long = isinstance(error, ContextExceededError)
        return ApiError(str(error), code="context_length_exceeded" if too_long else None)

    def body(self) -> dict[str, Any]:
        general = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = TYPES.get(self.status, general)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, HEADERS.get(self.status))
