"""Turns whatever a request raises into an HTTP error. An API gives the body its shape."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ktformats.errors import KtError
from ktruntime.common.errors import ContextExceededError, ParameterError

log = logging.getLogger(__name__)
LONGEST_MESSAGE = 2000  # one may quote the request
SHUTTING_DOWN = "The server is shutting down."
CLIENT_LEFT = "The client has left."
TOO_LONG = "context_length_exceeded"
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(KtError):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:LONGEST_MESSAGE].encode(errors="replace").decode())
        self.status, self.param, self.code = status, param, code

    def response(self, request: Request) -> Response:
        body = request.app.state.error_body(request.scope["path"], self)
        return JSONResponse(body, self.status, HEADERS.get(self.status))


def too_many_tokens(most: int) -> ApiError:
    return ApiError(f"The text has more than {most:,} tokens. Send it in parts.")


async def refuse(request: Request, cause: Exception) -> Response:
    if isinstance(cause, RequestValidationError):
        error = _invalid(list(cause.errors()))
    elif isinstance(cause, HTTPException):
        error = ApiError(cause.detail, cause.status_code)
    elif isinstance(cause, ApiError):
        error = cause
    elif isinstance(cause, ParameterError):
        error = ApiError(str(cause), param=cause.param)
    elif isinstance(cause, KtError):
        too_long = isinstance(cause, ContextExceededError)
        error = ApiError(str(cause), code=TOO_LONG if too_long else None)
    else:
        error = ApiError("The server failed on this request. Its log has the details.", 500)
    log.info("%.80r: status %d, %.300r", request.scope["path"], error.status, str(error))
    return error.response(request)


def _invalid(problems: list[Any]) -> ApiError:
    """A union reports every alternative. The one that got furthest is what the client meant."""

    def progress(problem: Any) -> tuple[bool, int, bool]:
        kind = problem["type"]
        return kind == "too_long", len(problem["loc"]), not kind.endswith("_type")

    problem = max(problems, key=progress)
    steps = [str(step) for step in problem["loc"] if step not in ("body", "str")]
    param = ".".join(step for step in steps if "[" not in step and "-" not in step)[:200]
    message = problem["msg"].removeprefix("Value error, ")
    return ApiError(f"Invalid {param or 'request'}: {message}.", param=param or None)
