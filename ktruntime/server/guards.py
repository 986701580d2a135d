"""What a request passes before its endpoint sees it: the API key, and the limits on its body."""

import asyncio
import codecs
import os
import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ktruntime.server.errors import SHUTTING_DOWN, ApiError, refuse

MOST_BODY_BYTES = 16 << 20
MOST_BODY_PARTS = 1_000_000  # objects, arrays and strings, which parse to 30 times their size


class Guard:
    """Middleware that answers a request itself if `check` raises."""

    def __init__(self, app: ASGIApp, check: Callable[[Request], None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, request = self._app, Request(scope)
        try:
            self._check(request)
        except ApiError as error:
            app = await refuse(request, error)
        await app(scope, receive, send)


def check_key(key: str, request: Request) -> None:
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    bearer = given if scheme.lower() == b"bearer" else b""
    offered = bearer, request.headers.get("x-api-key", "").encode("latin-1")
    known = any(secrets.compare_digest(one, os.fsencode(key)) for one in offered)
    if not known and request.scope["path"] != "/health":
        message = (
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or "
            "`x-api-key: KEY`."
        )
        raise ApiError(message, 401, code="invalid_api_key")


class JsonRequest(Request):
    """Has a limited size, and no NaN, unpaired surrogate or endless nesting."""

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            # A web page cannot send this type to another origin without asking first.
            if not self.headers.get("content-type", "").lower().startswith("application/json"):
                raise HTTPException(415, "Send the body with `Content-Type: application/json`.")
            too_large = HTTPException(413, f"The body may have {MOST_BODY_BYTES >> 20} MiB.")
            if int(self.headers.get("content-length", 0)) > MOST_BODY_BYTES:
                raise too_large
            data = bytearray()
            async for part in self.stream():
                data += part
                if len(data) > MOST_BODY_BYTES:
                    raise too_large
            self._body = bytes(data)
        return self._body

    async def json(self) -> Any:
        data = (await self.body()).removeprefix(codecs.BOM_UTF8)  # as from `curl -d @FILE`
        # Those inside strings count too, because the arguments of earlier calls get parsed.
        if data.count(b"{") + data.count(b"[") + data.count(b'"') // 2 > MOST_BODY_PARTS:
            message = f"The body may have {MOST_BODY_PARTS:,} objects, arrays and strings."
            raise HTTPException(413, message)
        try:
            return from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}.") from None


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            try:
                return await handle(JsonRequest(request.scope, request.receive))
            except asyncio.CancelledError:  # by uvicorn, when the time for draining is over
                return ApiError(SHUTTING_DOWN, 503).response(request)

        return handle_json
