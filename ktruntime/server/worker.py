"""The engine process. It has no other busy thread that would compete with a step for the GIL."""

import ctypes
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from ktformats.errors import KtError
from ktruntime.common.console import USER_ERRORS, explain, ignore_stop_signals
from ktruntime.config.options import EngineOptions
from ktruntime.engine.request import Request, Update
from ktruntime.server.wire import HEADER, Command, Failure, Pause, Ready, Report, frame

PR_SET_PDEATHSIG = 1
# Waking the front end takes a core from the kernels, so the tokens of fast steps go together.
REPORT_SECONDS = 0.03


def run(connection: socket.socket, pack: Path, options: EngineOptions, parent: int) -> None:
    ignore_stop_signals()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    with suppress(ConnectionError, EOFError):  # the front end has gone
        try:
            _serve(connection, pack, options)
        except USER_ERRORS as error:
            connection.sendall(frame(Failure(explain(error))))


def _serve(connection: socket.socket, pack: Path, options: EngineOptions) -> None:
    from ktformats.pack.reader import Pack
    from ktruntime.engine.engine import Engine

    inbox = select.poll()
    inbox.register(connection, select.POLLIN)
    sending = threading.Lock()

    def send(message: Ready | Report | Failure) -> None:
        with sending:
            connection.sendall(frame(message))

    def rank_lost(cause: str) -> None:
        with suppress(ConnectionError):
            send(Failure(cause))
        os._exit(1)

    with Engine(Pack(pack, options.needs_whole_pack), options, rank_lost) as engine:
        scheduler, cache = engine.scheduler, engine.scheduler.cache
        send(Ready(engine.context, cache.total, scheduler.max_running))
        updates: list[Update] = []
        unread: deque[Command] = deque()
        reported = 0.0

        def report() -> None:
            nonlocal updates, reported
            sizes = len(scheduler.running), scheduler.queued, cache.total - cache.available
            drafts = engine.speculator.drafted, engine.speculator.accepted
            message = Report(updates, *sizes, scheduler.preemptions, engine.prefilled, *drafts)
            send(message)
            updates, reported, engine.prefilled = [], time.monotonic(), 0

        def obey(message: Command) -> None:
            if isinstance(message, Request):
                try:
                    engine.submit(message)
                except KtError as error:
                    failure = Update(message.id, 0, finish="error", error=str(error))
                    updates.append(failure._replace(bad_request=True))
            elif isinstance(message, Pause):
                engine.pause(*message)
            else:
                engine.cancel(message)

        def collect() -> deque[Command]:
            while inbox.poll(0):
                unread.append(_receive(connection))
            return unread

        engine.abandoned = lambda: [each for each in collect() if isinstance(each, int)]
        while True:
            if not (engine.busy or unread):
                unread.append(_receive(connection))
            if collect():
                while unread:
                    obey(unread.popleft())
                report()
            if engine.busy:
                began = time.monotonic()
                news = engine.step()
                updates += news
                next_chance = 2 * time.monotonic() - began
                urgent = engine.prefilled or any(update.finish for update in news)
                if urgent or not engine.busy or next_chance - reported > REPORT_SECONDS:
                    report()


def _receive(connection: socket.socket) -> Command:
    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += (part := connection.recv(size - len(data), socket.MSG_WAITALL))
            if not part:
                raise EOFError
        return data

    return pickle.loads(read(*HEADER.unpack(read(HEADER.size))))
