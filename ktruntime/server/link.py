"""The front end's handle on the engine process: admission, delivery and the watchdog."""

import asyncio
import logging
import pickle
import signal
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

from starlette.datastructures import Headers
from starlette.types import Scope

from ktruntime.config.options import ServerOptions
from ktruntime.engine.idle import IdlePrefill
from ktruntime.engine.request import Request, Update
from ktruntime.server.activity import Activity, Caller
from ktruntime.server.errors import SHUTTING_DOWN, ApiError
from ktruntime.server.metrics import Metrics
from ktruntime.server.worker import Command, Loading, Message, Ready, Report

log = logging.getLogger(__name__)
Listener = Callable[[Update | ApiError], None]
# The framing of `multiprocessing.connection`, whose own calls would block the event loop.
HEADER = struct.Struct("!i")
QUEUE_FULL = "The queue is full. Try again shortly."


class EngineLink:
    def __init__(self, process: BaseProcess, options: ServerOptions) -> None:
        self.metrics, self.activity, self.loading = Metrics(), Activity(), Loading()
        self.limits: Ready | None = None
        self.failure: str | None = None
        self.options, self._process = options, process
        self._listeners: dict[int, Listener] = {}
        self._arriving = 0
        self._idle_prefill: int | None = None  # its id
        self._settled = asyncio.Event()  # loading has ended, one way or the other
        self._closed: str | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._silent_since: float | None = None  # None while the engine has nothing to do

    @property
    def open_requests(self) -> int:
        return len(self._listeners) - (self._idle_prefill in self._listeners)

    @property
    def state(self) -> str:
        if self._closed:
            return "stopped"
        if self.limits is None:
            return "loading"
        return "stuck" if self._silence() > self.options.stall_seconds else "ready"

    @property
    def capacity(self) -> int:
        """How many sequences may run and wait."""
        return (self.limits.max_running if self.limits else 1) + self.options.max_queued_requests

    async def ready(self) -> Ready:
        await self._settled.wait()
        if self._closed:
            raise ApiError(self._closed, 503)
        assert self.limits
        return self.limits

    @contextmanager
    def arrival(self) -> Iterator[None]:
        """Limits the requests that wait for the model or to be prepared, as each holds its body."""
        if self._arriving >= self.capacity:
            self.metrics.requests.labels("refused").inc()
            raise ApiError(QUEUE_FULL, 429, code="queue_full")
        self._arriving += 1
        self._stop_idle_prefill()
        try:
            yield
        finally:
            self._arriving -= 1

    async def submit(self, requests: list[Request], listener: Listener, scope: Scope) -> None:
        await self.ready()
        self._stop_idle_prefill()
        if len(self._listeners) + len(requests) > self.capacity:
            raise ApiError(QUEUE_FULL, 429, code="queue_full")
        self._listeners |= {request.id: listener for request in requests}
        caller = Caller(scope["path"], Headers(scope=scope).get("x-request-id"))
        for request in requests:
            self.activity.add(request, caller, time.monotonic())
        self._send(*(("submit", request) for request in requests))

    def cancel(self, id: int) -> None:
        if self._listeners.pop(id, None):
            self.activity.remove(id)
            self._send(("cancel", id))

    @property
    def idle(self) -> bool:
        return not (self._listeners or self._arriving or self._closed)

    async def prefill(self, idle: IdlePrefill) -> Update | ApiError:
        """Only while `idle`. Any request ends it at once, with an `ApiError`."""
        ended: asyncio.Future[Update | ApiError] = asyncio.get_running_loop().create_future()
        self._idle_prefill, self._listeners[idle.id] = idle.id, ended.set_result
        self._send(("prefill", idle))
        return await ended

    def _stop_idle_prefill(self) -> None:
        if (id := self._idle_prefill) is not None and (listener := self._listeners.get(id)):
            self.cancel(id)
            listener(ApiError("A request has come.", 503))

    def pause(self, id: int, paused: bool) -> None:
        if id in self._listeners:
            self._send(("pause" if paused else "resume", id))

    def close(self, reason: str = SHUTTING_DOWN) -> None:
        """Fails whatever is open. The engine ends when it sees the socket close."""
        self._closed = self._closed or reason
        self._settled.set()
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(ApiError(reason, 503))
        if self._writer:
            self._writer.transport.abort()

    async def read_messages(self, connection: socket.socket) -> None:
        """Handles the engine's messages until it ends or is closed."""
        reader, self._writer = await asyncio.open_unix_connection(sock=connection)
        watchdog = asyncio.create_task(self._watch())
        try:
            while not self._closed:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._handle(pickle.loads(await reader.readexactly(size)))
        except (asyncio.IncompleteReadError, ConnectionError):
            if not self._closed:
                self._fail(self._cause_of_death())
        finally:
            watchdog.cancel()

    def _handle(self, message: Message) -> None:
        if isinstance(message, Report):
            stats = message.stats
            self._silent_since = time.monotonic() if stats.running or stats.waiting else None
            self.metrics.record_step(stats)
            self.activity.record(message, time.monotonic())
            for update in message.updates:
                find = self._listeners.pop if update.finish else self._listeners.get
                if listener := find(update.id, None):
                    listener(update)
        elif isinstance(message, Loading):
            self.loading = message
        elif isinstance(message, Ready):
            self.limits = message
            self.metrics.pages.set(message.pages)
            self._settled.set()
            sizes = f"{message.context:,}", message.max_running
            log.info("Ready, with a context of %s tokens and %d sequences at a time", *sizes)
        else:
            self._fail(message)

    def _send(self, *commands: Command) -> None:
        assert self._writer
        pickles = map(pickle.dumps, commands)
        self._writer.write(b"".join(HEADER.pack(len(data)) + data for data in pickles))
        self._silent_since = self._silent_since or time.monotonic()

    def _silence(self) -> float:
        return time.monotonic() - self._silent_since if self._silent_since else 0

    async def _watch(self) -> None:
        limit = 2 * self.options.stall_seconds
        while self._silence() < limit:
            await asyncio.sleep(limit - self._silence())
        self._process.kill()
        self._fail(
            f"The engine did not finish a step in {limit:g} s and was stopped. If steps really "
            "take that long, lower --chunk-size or raise --stall-seconds."
        )

    def _fail(self, message: str) -> None:
        self.failure = message
        self.close(message)

    def _cause_of_death(self) -> str:
        self._process.join(1)
        code = self._process.exitcode
        if code == -signal.SIGKILL:
            return "The engine process was killed, perhaps for lack of memory. Try --kv-tokens."
        if code == -signal.SIGBUS:
            return "The engine got a Bus error: a mapped pack was overwritten, or its disk failed."
        how = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
        return f"The engine process ended unexpectedly ({how})."
