"""The endpoints."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from ktformats.errors import KtError
from ktruntime.server.answer import Answer
from ktruntime.server.completions import ChatWriter, CompletionWriter
from ktruntime.server.errors import refuse
from ktruntime.server.guards import JsonRoute, RequireKey
from ktruntime.server.protocol import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from ktruntime.server.responses import ResponsesWriter
from ktruntime.server.responses_body import ResponsesBody
from ktruntime.server.service import Choice, Service
from ktruntime.server.writer import Json

Result = TypeVar("Result")


def create_app(service: Service) -> FastAPI:
    # The documentation pages are off because they load scripts from other hosts.
    app = FastAPI(title="ktruntime", docs_url=None, redoc_url=None)
    app.router.route_class = JsonRoute
    for kind in (KtError, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, refuse)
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
    # One thread, because each that tokenizes keeps a word cache and a heap of its own.
    text_thread = ThreadPoolExecutor(1, "text")

    async def aside(work: Callable[[Any, int], Result], given: Any, context: int) -> Result:
        return await asyncio.wrap_future(text_thread.submit(work, given, context))

    async def prepare(make: Callable[[Any, int], list[Choice]], body: Any) -> list[Choice]:
        service.check_model(body.model)
        context = (await link.ready()).context
        link.check_size(body.answers)
        return await aside(make, body, context)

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
        context = (await link.ready()).context
        ids = await aside(service.tokenize, body, context)
        return {"tokens": ids, "count": len(ids), "max_model_len": context}

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Json:
        service.check_model(body.model)
        context = (await link.ready()).context
        return {"prompt": await aside(service.detokenize, body.tokens, context)}

    @app.get("/health")
    async def health() -> Response:
        state = link.state
        return JSONResponse({"status": state}, 200 if state == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(link.metrics.registry), media_type=CONTENT_TYPE_LATEST)
