"""Runs a request's choices on the engine and sends the answer, whole or as a stream."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ktruntime.engine.request import Update
from ktruntime.server.errors import ApiError
from ktruntime.server.lazy_json import json_pieces
from ktruntime.server.service import Choice
from ktruntime.server.writer import Json, Writer
from ktruntime.text.parsing.pieces import Piece

log = logging.getLogger(__name__)
MOST_BACKLOG = 1024  # tokens that may wait for a slow reader before its answers pause
SLICE_BYTES = 1 << 14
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
        self._news: deque[Update | ApiError] = deque()
        self._backlog = 0  # the tokens in it
        self._writing = self._paused = False
        self._wake = asyncio.Event()
        self._arrived = self._written = arrived
        self._first_token: float | None = None
        self._outcome = "disconnected"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            self._link.submit([choice.request for choice in self._open.values()], self._hear)
            await (self._send_stream if self._stream else self._send_whole)(send)
            await send({"type": "http.response.body"})
        except ApiError as error:
            self._note(error)
            await error.response()(scope, receive, send)
        finally:
            watcher.cancel()
            self._cancel()
            self._account(scope["path"])

    def _cancel(self) -> None:
        while self._open:
            self._link.cancel(self._open.popitem()[0])

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._hear(ApiError("The client has left.", 499))

    def _hear(self, news: Update | ApiError) -> None:
        self._news.append(news)
        self._backlog += _weight(news)
        self._wake.set()
        if self._writing and self._backlog >= MOST_BACKLOG:
            self._pause(True)

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            for id in self._open:
                self._link.pause(id, paused)

    def _apply(self) -> Iterator[tuple[Choice, list[Piece]]]:
        """Gives each update that has arrived to its choice."""
        while self._news:
            self._backlog -= _weight(update := self._news.popleft())
            if isinstance(update, ApiError):
                if self._open:
                    raise update
            elif choice := self._open.get(update.id):
                if update.error:
                    raise ApiError(update.error, 400 if update.bad_request else 500)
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
        self._pause(False)

    async def _wait(self, seconds: float | None = None) -> None:
        timer = seconds and asyncio.get_running_loop().call_later(seconds, self._wake.set)
        await self._wake.wait()
        self._wake.clear()
        if timer:
            timer.cancel()

    async def _send_whole(self, send: Send) -> None:
        while self._open:
            await self._wait()
            list(self._apply())
        parts = []
        for part in _slices(json_pieces(self._writer.whole())):
            parts.append(part)
            await asyncio.sleep(0)
        length = b"content-length", b"%d" % sum(map(len, parts))
        headers = [(b"content-type", b"application/json"), length]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, parts)

    async def _send_stream(self, send: Send) -> None:
        writer, interval = self._writer, self._writer.service.options.keep_alive_seconds

        def encode(events: Iterable[Json]) -> Iterator[bytes]:
            return chain.from_iterable(map(writer.encode, events))

        def news() -> Iterator[Json]:
            try:
                for choice, pieces in self._apply():
                    yield from writer.delta(choice, pieces)
                if not self._open:
                    yield from writer.end()
            except ApiError as error:
                self._note(error)
                self._cancel()
                yield from writer.failed(error)

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        self._written = time.monotonic()
        await self._write(send, encode(writer.begin()))
        while self._open:
            await self._wait(max(0.001, self._written + interval - time.monotonic()))
            await self._write(send, encode(news()))
            if self._open and time.monotonic() - self._written >= interval:
                await self._write(send, [b": keep-alive\n\n"])
        await self._write(send, [writer.last_line])

    async def _write(self, send: Send, pieces: Iterable[bytes]) -> None:
        """Waits for a slow reader, and lets others have the event loop between slices."""
        self._writing = True
        for data in _slices(pieces):
            await send({"type": "http.response.body", "body": data, "more_body": True})
            self._written = time.monotonic()
            if len(data) >= SLICE_BYTES:
                await asyncio.sleep(0)
        self._writing = False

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


def _weight(news: Update | ApiError) -> int:
    return len(news.prompt_scores) if isinstance(news, Update) and news.prompt_scores else 1


def _slices(pieces: Iterable[bytes]) -> Iterator[bytes]:
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= SLICE_BYTES:
            yield bytes(data)
            data.clear()
    if data:
        yield bytes(data)
