"""Runs a request's choices on the engine and sends the answer, whole or as a stream."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ktruntime.engine.request import Update
from ktruntime.server.errors import ApiError
from ktruntime.server.service import Choice
from ktruntime.server.writer import Json, Writer
from ktruntime.text.calls import Piece

log = logging.getLogger(__name__)
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    def __init__(self, writer: Writer, stream: bool, arrived: float) -> None:
        super().__init__()
        self._writer, self._stream, self._link = writer, stream, writer.service.link
        self._open = {choice.request.id: choice for choice in writer.choices}
        self._news: list[Update | ApiError] = []
        self._wake = asyncio.Event()
        self._arrived = arrived
        self._first_token: float | None = None
        self._outcome = "disconnected"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            self._link.submit([choice.request for choice in self._open.values()], self._hear)
            if self._stream:
                await self._send_stream(send)
            else:
                while self._open:
                    await self._wait()
                    list(self._apply())
                body = to_json(self._writer.whole())
                await Response(body, media_type="application/json")(scope, receive, send)
        except ApiError as error:
            self._note(error)
            await error.response()(scope, receive, send)
        finally:
            watcher.cancel()
            for id in self._open:
                self._link.cancel(id)
            self._account(scope["path"])

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._hear(ApiError("The client has left.", 499))

    def _hear(self, news: Update | ApiError) -> None:
        self._news.append(news)
        self._wake.set()

    def _apply(self) -> Iterator[tuple[Choice, list[Piece]]]:
        """Gives each update that has arrived to its choice."""
        news, self._news = self._news, []
        for update in news:
            if isinstance(update, ApiError):
                if self._open:
                    raise update
            elif update.error:
                raise ApiError(update.error, 400 if update.bad_request else 500)
            elif choice := self._open.get(update.id):
                if update.prompt_scores is not None:
                    choice.prompt_scores += update.prompt_scores
                    continue
                self._first_token = self._first_token or time.monotonic()
                if update.token is not None and update.logprobs:
                    choice.scored.append((update.token, update.logprobs))
                choice.cached = update.cached
                pieces = choice.reply.add(update.token, update.finish)
                if choice.reply.finish:
                    self._outcome = choice.reply.finish
                    self._link.cancel(update.id)  # the engine knows nothing of stop strings
                    del self._open[update.id]
                yield choice, pieces

    async def _wait(self, seconds: float | None = None) -> None:
        timer = seconds and asyncio.get_running_loop().call_later(seconds, self._wake.set)
        await self._wake.wait()
        self._wake.clear()
        if timer:
            timer.cancel()

    async def _send_stream(self, send: Send) -> None:
        writer, interval = self._writer, self._writer.service.options.keep_alive_seconds

        async def write(data: bytes, more: bool = True) -> float:
            await send({"type": "http.response.body", "body": data, "more_body": more})
            return time.monotonic()

        def encode(events: Iterable[Json]) -> bytes:
            return b"".join(map(writer.encode, events))

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        written, data = await write(encode(writer.begin())), b""
        try:
            while self._open:
                await self._wait(max(0.001, written + interval - time.monotonic()))
                for choice, pieces in self._apply():
                    data += encode(writer.delta(choice, pieces))
                if data or time.monotonic() - written >= interval:
                    written, data = await write(data or b": keep-alive\n\n"), b""
            data += encode(writer.end())
        except ApiError as error:
            self._note(error)
            data += encode(writer.failed(error))
        await write(data + writer.last_line, more=False)

    def _note(self, error: ApiError) -> None:
        self._outcome = {499: "disconnected", 429: "refused"}.get(error.status, "error")
        if self._outcome == "error":
            log.warning("A request failed: %s", error)

    def _account(self, path: str) -> None:
        metrics, usage = self._link.metrics, self._writer.usage()
        prompt, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        generated, timing = usage["completion_tokens"], ""
        metrics.requests.labels(self._outcome).inc()
        if self._first_token:
            waited, seconds = (
                self._first_token - self._arrived,
                time.monotonic() - self._first_token,
            )
            metrics.prompt_tokens.inc(prompt)
            metrics.cached_tokens.inc(cached)
            metrics.first_token.observe(waited)
            timing = f", first after {waited:.2f} s"
            if (later := generated - len(self._writer.choices)) > 0:
                metrics.speed.observe(later / seconds)
                timing += f", then {later / seconds:.1f} tok/s"
        log.info(
            "%s: %d prompt tokens (%d cached), %d generated%s; %s",
            *(path, prompt, cached, generated, timing, self._outcome),
        )
