"""Starts the server. The order matters: the port, the engine process, and only then FastAPI."""

import multiprocessing
import os
import socket
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from ktformats.errors import KtError
from ktruntime.config.options import (
    API_KEY_VARIABLE,
    ChatOptions,
    EngineOptions,
    SamplingDefaults,
    ServerOptions,
)
from ktruntime.server import worker

EXIT_SECONDS = 3


def serve(
    pack: Path,
    engine: EngineOptions,
    chat: ChatOptions,
    options: ServerOptions,
    defaults: SamplingDefaults,
) -> None:
    options = _with_api_key(options)
    if not engine.prefix_cache:
        options = replace(options, idle_prefill=False)
    listener = _listen(options.host, options.port)
    ours, theirs = socket.socketpair()
    parent = os.getpid()

    def run_engine() -> None:
        listener.close()
        ours.close()
        worker.run(Connection(theirs.detach()), pack, engine, parent)

    # No thread exists yet, so forking is safe, and it saves starting a second interpreter.
    process = multiprocessing.get_context("fork").Process(target=run_engine, name="engine")
    process.start()
    theirs.close()
    try:
        from ktruntime.server.frontend import run

        run(pack, chat, options, defaults, listener, ours, process)
        process.join(EXIT_SECONDS)
    finally:
        process.kill()
        process.join()


def check(options: ServerOptions) -> None:
    """Raises what `serve` would for these options, for a caller with long work to do first."""
    _with_api_key(options)
    _listen(options.host, options.port).close()


def _with_api_key(options: ServerOptions) -> ServerOptions:
    if options.api_key is None:
        options = replace(options, api_key=os.environ.get(API_KEY_VARIABLE))
    if options.api_key == "":
        raise KtError(f"The API key is empty. Give one, or drop --api-key and {API_KEY_VARIABLE}.")
    return options


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise KtError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a streamed token can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
