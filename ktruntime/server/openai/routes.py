"""OpenAI's endpoints, and vLLM's for tokenizing."""

import logging
import time
from contextlib import suppress
from functools import partial

from fastapi import FastAPI, Request, Response

from ktruntime.common.errors import ContextExceededError
from ktruntime.engine.request import check_ids
from ktruntime.server.errors import ApiError, too_many_tokens
from ktruntime.server.openai.completions import ChatWriter, CompletionWriter
from ktruntime.server.openai.protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from ktruntime.server.openai.responses import ResponsesWriter, too_long_stream
from ktruntime.server.openai.responses_body import ResponsesBody
from ktruntime.server.service import MOST_TOKENIZED, Service
from ktruntime.server.writer import Json

log = logging.getLogger(__name__)


def add_routes(app: FastAPI, service: Service) -> None:
    started = int(time.time())

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody, request: Request) -> Response:
        return await service.generate(request, body, ChatWriter)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        return await service.generate(request, body, CompletionWriter)

    @app.post("/v1/responses")
    async def responses(body: ResponsesBody, request: Request) -> Response:
        try:
            return await service.generate(request, body, ResponsesWriter)
        except ContextExceededError as error:
            if not body.stream:
                raise
            log.info("'/v1/responses': failed, %r", str(error))
            return too_long_stream(body, service.name, error)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(service.name)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_model(name)
        entry = {"id": service.name, "object": "model", "created": started, "owned_by": "ktpack"}
        return entry | {"max_model_len": (await service.link.ready()).context}

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody, request: Request) -> Json:
        return await service.run(request, body.model, partial(_tokenize, service, body))

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody, request: Request) -> Json:
        return await service.run(request, body.model, partial(_detokenize, service, body.tokens))


def _tokenize(service: Service, body: TokenizeBody, context: int) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Give either prompt or messages.")
    if body.prompt is None:
        encode = partial(service.chat.encode, body.conversation())
    elif body.tools or body.chat_template_kwargs:
        raise ApiError("tools and chat_template_kwargs need messages, not prompt.")
    else:
        encode = partial(service.processor.tokenizer.encode, body.prompt, body.add_special_tokens)
    most = max(context, MOST_TOKENIZED)
    with suppress(ContextExceededError):
        if len(ids := encode(most)) <= most:
            return {"tokens": ids, "count": len(ids), "max_model_len": context}
    raise too_many_tokens(most)


def _detokenize(service: Service, ids: list[int], context: int) -> Json:
    if len(ids) > (most := max(context, MOST_TOKENIZED)):
        raise ApiError(f"These are more than {most:,} tokens. Send them in parts.")
    check_ids("tokens", ids, service.processor.tokenizer.vocab)
    return {"prompt": service.processor.tokenizer.decode(ids)}
