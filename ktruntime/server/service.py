"""What an API's endpoints call: admission, preparing a request, and answering it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from starlette.requests import Request

from ktformats.pack.reader import Pack
from ktruntime.common.console import as_typed
from ktruntime.config.options import ChatOptions, SamplingDefaults, ServerOptions
from ktruntime.engine.generation import Generation, GenerationRequest, Processor
from ktruntime.server.answer import Answer
from ktruntime.server.errors import CLIENT_LEFT, ApiError
from ktruntime.server.link import EngineLink
from ktruntime.server.next_turn import NextTurns
from ktruntime.server.writer import Writer


class GenerationBody(Protocol):
    model: str | None
    stream: bool | None

    def to_request(self) -> GenerationRequest: ...


MOST_TOKENIZED = 1 << 18  # by the routes that only count, unless the context is longer
Body = TypeVar("Body", bound=GenerationBody)
Result = TypeVar("Result")


class Service:
    def __init__(
        self,
        pack: Pack,
        chat: ChatOptions,
        options: ServerOptions,
        defaults: SamplingDefaults,
        link: EngineLink,
    ) -> None:
        self.options, self.link = options, link
        name = options.served_model_name or Path(pack.manifest.source.name).name or "ktpack"
        self.name = as_typed(name).encode(errors="replace").decode()
        self.processor = Processor(pack, chat, defaults)
        self.chat = self.processor.chat  # now, so that a faulty template stops the start
        # One thread, because each that tokenizes keeps a word cache and a heap of its own.
        self._text_thread = ThreadPoolExecutor(1, "text")
        self._next_turns = NextTurns(link, self.processor, self._text_thread)

    def check_model(self, name: str | None) -> None:
        if self.options.served_model_name and name not in (None, self.name):
            message = f"The model {name!r} does not exist. This server has {self.name!r}."
            raise ApiError(message, 404, param="model", code="model_not_found")

    async def generate(
        self, http: Request, body: Body, writer: Callable[[Body, Generation, str], Writer]
    ) -> Answer:
        def prepare(context: int) -> tuple[GenerationRequest, Generation]:
            asked = body.to_request()
            if (answers := asked.n * len(asked.prompts)) > (most := self.link.capacity):
                raise ApiError(f"This asks for {answers} answers; the server takes {most}.")
            return asked, self.processor.prepare(asked, context)

        arrived, (asked, generation) = time.monotonic(), await self.run(http, body.model, prepare)
        writing = writer(body, generation, self.name)
        answer = Answer(self.link, generation, writing, bool(body.stream), arrived)
        answer.on_end = lambda: self._next_turns.add(asked, generation)
        return answer

    async def run(self, http: Request, model: str | None, work: Callable[[int], Result]) -> Result:
        """Calls `work(context)` beside the event loop, unless the client leaves before its turn."""

        async def in_turn() -> Result:
            limits = await self.link.ready()
            return await asyncio.wrap_future(self._text_thread.submit(work, limits.context))

        self.check_model(model)
        with self.link.arrival():
            result = asyncio.create_task(in_turn())
            # After the body, only a disconnect can come.
            leaving: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
            try:
                await asyncio.wait([result, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                result.cancel()
        if not result.done():
            raise ApiError(CLIENT_LEFT, 499)
        return result.result()
