"""The endpoints, and the checks that every request passes first."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ktformats.errors import KtError
from ktruntime.server.answer import Answer, Json
from ktruntime.server.completions import ChatWriter, CompletionWriter
from ktruntime.server.errors import ApiError
from ktruntime.server.protocol import (
    MOST_BODY_BYTES,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from ktruntime.server.responses import ResponsesBody, ResponsesWriter
from ktruntime.server.service import Choice, Service

log = logging.getLogger(__name__)


def create_app(service: Service) -> FastAPI:
    # The documentation pages are off because they load scripts from other hosts.
    app = FastAPI(title="ktruntime", docs_url=None, redoc_url=None)
    app.router.route_class = JsonRoute
    for kind in (KtError, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, _refuse)
    if service.options.api_key:
        app.add_middleware(RequireKey, key=service.options.api_key)
    if origins := service.options.cors_origins:
        allowed = [origin.strip() for origin in origins.split(",")]
        app.add_middleware(
            CORSMiddleware, allow_origins=allowed, allow_methods=["*"], allow_headers=["*"]
        )
    _add_routes(app, service)
    return app


def _add_routes(app: FastAPI, service: Service) -> None:
    link, started = service.link, int(time.time())

    async def prepare(make: Callable[[Any, int], list[Choice]], body: Any) -> list[Choice]:
        service.check_model(body.model)
        return await asyncio.to_thread(make, body, (await link.ready()).context)

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody) -> Response:
        arrived, choices = time.monotonic(), await prepare(service.chat, body)
        return Answer(ChatWriter(service, choices, body.wants_usage), bool(body.stream), arrived)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        arrived, choices = time.monotonic(), await prepare(service.completion, body)
        writer = CompletionWriter(service, choices, body.wants_usage)
        return Answer(writer, bool(body.stream), arrived)

    @app.post("/v1/responses")
    async def responses(body: ResponsesBody) -> Response:
        arrived, choices = time.monotonic(), await prepare(service.chat, body.as_chat())
        return Answer(ResponsesWriter(service, choices, body), bool(body.stream), arrived)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(service.name)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_model(name)
        card = {"id": service.name, "object": "model", "created": started, "owned_by": "ktpack"}
        return card | {"max_model_len": (await link.ready()).context}

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Json:
        service.check_model(body.model)
        ids = await asyncio.to_thread(service.tokenize, body)
        return {"tokens": ids, "count": len(ids), "max_model_len": (await link.ready()).context}

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Json:
        service.check_model(body.model)
        return {"prompt": await asyncio.to_thread(service.detokenize, body.tokens)}

    @app.get("/health")
    async def health() -> Response:
        state = link.state
        return JSONResponse({"status": state}, 200 if state == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(link.metrics.registry), media_type=CONTENT_TYPE_LATEST)


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        known = scheme.lower() == b"bearer" and secrets.compare_digest(key, self._key)
        if known or scope["path"] == "/health":
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            error = ApiError(message, 401, code="invalid_api_key")
            await (await _refuse(Request(scope), error))(scope, receive, send)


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
        try:
            return from_json(await self.body(), allow_inf_nan=False)
        except ValueError as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}.") from None


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            return await handle(JsonRequest(request.scope, request.receive))

        return handle_json


async def _refuse(request: Request, cause: Exception) -> Response:
    if isinstance(cause, RequestValidationError | ValidationError):
        error = _invalid(list(cause.errors()))
    elif isinstance(cause, HTTPException):
        error = ApiError(cause.detail, cause.status_code)
    elif isinstance(cause, KtError):
        error = ApiError.of(cause)
    else:
        error = ApiError("The server failed on this request. Its log has the details.", 500)
    log.info("%.80r: status %d, %.300r", request.scope["path"], error.status, str(error))
    return error.response()


def _invalid(problems: list[Any]) -> ApiError:
    """A union reports every alternative. The one that got furthest is what the client meant."""

    def progress(problem: Any) -> tuple[int, bool]:
        return len(problem["loc"]), not problem["type"].endswith("_type")

    problem = max(problems, key=progress)
    steps = [str(step) for step in problem["loc"] if step not in ("body", "str")]
    param = ".".join(step for step in steps if "[" not in step and "-" not in step)
    message = problem["msg"].removeprefix("Value error, ")
    return ApiError(f"Invalid {param or 'request'}: {message}.", param=param or None)
