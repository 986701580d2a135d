"""Anthropic's endpoints."""

from fastapi import FastAPI, Request, Response

from ktruntime.common.errors import ContextExceededError
from ktruntime.server.anthropic.body import CountBody, MessagesBody
from ktruntime.server.anthropic.messages import MessagesWriter
from ktruntime.server.errors import too_many_tokens
from ktruntime.server.service import MOST_TOKENIZED, Service
from ktruntime.server.writer import Json

PATH = "/v1/messages"


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post(PATH)
    async def messages(body: MessagesBody, request: Request) -> Response:
        return await service.generate(request, body, MessagesWriter)

    @app.post(f"{PATH}/count_tokens")
    async def count_tokens(body: CountBody, request: Request) -> Json:
        def count(context: int) -> int:
            most = max(context, MOST_TOKENIZED)
            try:
                return service.processor.prepare(body.to_request(), most + 1).usage.prompt
            except ContextExceededError:
                raise too_many_tokens(most) from None

        return {"input_tokens": await service.run(request, body.model, count)}
