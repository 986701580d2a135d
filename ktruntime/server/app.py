"""The endpoints."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from ktformats.errors import KtError
from ktruntime.server.answer import Answer
from ktruntime.server.errors import refuse
from ktruntime.server.guards import JsonRoute, RequireKey
from ktruntime.server.openai.completions import ChatWriter, CompletionWriter
from ktruntime.server.openai.protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from ktruntime.server.openai.responses import ResponsesWriter
from ktruntime.server.openai.responses_body import ResponsesBody
from ktruntime.server.origins import RefuseForeign, allowed_names
from ktruntime.server.service import Choice, Service
from ktruntime.server.text_thread import in_turn
from ktruntime.server.writer import Json


def create_app(service: Service, loopback: bool) -> FastAPI:
    # The documentation pages are off because they load scripts from other hosts.
    app = FastAPI(title="ktruntime", docs_url=None, redoc_url=None)
    app.router.route_class = JsonRoute
    for kind in (KtError, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, refuse)
    options, origins = service.options, []
    if options.api_key:
        app.add_middleware(RequireKey, key=options.api_key)
    if options.cors_origins:
        origins = [origin.strip() for origin in options.cors_origins.split(",")]
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    if options.allowed_hosts or (loopback and not options.api_key):
        hosts = allowed_names(options.allowed_hosts) if options.allowed_hosts else []
        app.add_middleware(RefuseForeign, hosts=[options.host.lower(), *hosts], origins=origins)
    _add_routes(app, service)
    return app


def _add_routes(app: FastAPI, service: Service) -> None:
    link, started = service.link, int(time.time())

    async def prepare(
        request: Request, make: Callable[..., list[Choice]], body: Any
    ) -> list[Choice]:
        service.check_model(body.model)
        async with link.arrival() as limits:
            link.check_size(body.answers)
            return await in_turn(request, make, body, limits.context)

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody, request: Request) -> Response:
        arrived, choices = time.monotonic(), await prepare(request, service.chat, body)
        return Answer(ChatWriter(service, choices, body.wants_usage), bool(body.stream), arrived)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        arrived, choices = time.monotonic(), await prepare(request, service.completion, body)
        writer = CompletionWriter(service, choices, body.wants_usage)
        return Answer(writer, bool(body.stream), arrived)

    @app.post("/v1/responses")
    async def responses(body: ResponsesBody, request: Request) -> Response:
        arrived, choices = time.monotonic(), await prepare(request, service.chat, body.as_chat())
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
    async def tokenize(body: TokenizeBody, request: Request) -> Json:
        service.check_model(body.model)
        async with link.arrival() as limits:
            ids = await in_turn(request, service.tokenize, body, limits.context)
        return {"tokens": ids, "count": len(ids), "max_model_len": limits.context}

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody, request: Request) -> Json:
        service.check_model(body.model)
        async with link.arrival() as limits:
            text = await in_turn(request, service.detokenize, body.tokens, limits.context)
        return {"prompt": text}

    @app.get("/health")
    async def health() -> Response:
        state = link.state
        return JSONResponse({"status": state}, 200 if state == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(link.metrics.registry), media_type=CONTENT_TYPE_LATEST)
