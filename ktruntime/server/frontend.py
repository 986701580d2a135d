"""Runs the HTTP side for as long as the engine lives, and ends both in order."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path

import uvicorn

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.config.options import ChatOptions, SamplingDefaults, ServerOptions
from ktruntime.server.app import create_app
from ktruntime.server.link import EngineLink
from ktruntime.server.service import Service

log = logging.getLogger(__name__)
IDLE_CONNECTION_SECONDS = 120  # longer than clients keep theirs, so that they close first


class Server(uvicorn.Server):
    def __init__(self, service: Service, loopback: bool) -> None:
        options = service.options
        config = uvicorn.Config(
            create_app(service, loopback),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=int(min(options.drain_seconds + 2, sys.maxsize)),
        )
        super().__init__(config)
        self._service = service

    async def run_with_engine(self, listener: socket.socket, connection: socket.socket) -> None:
        reading = asyncio.create_task(self._service.link.read_messages(connection))
        reading.add_done_callback(lambda _: setattr(self, "should_exit", True))
        await self.serve([listener])
        self._service.link.close()
        await reading

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        link, seconds = self._service.link, self._service.options.drain_seconds
        if link.open_requests:
            log.info("Finishing %d open requests, for up to %g s", link.open_requests, seconds)
        asyncio.get_running_loop().call_later(seconds if link.limits else 0, link.close)
        await super().shutdown(sockets)


def run(
    pack: Path,
    chat: ChatOptions,
    options: ServerOptions,
    defaults: SamplingDefaults,
    listener: socket.socket,
    connection: socket.socket,
    process: BaseProcess,
) -> None:
    link = EngineLink(process, options)
    service = Service(Pack(pack, whole=False), chat, options, defaults, link)
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    server = Server(service, loopback := ipaddress.ip_address(host).is_loopback)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again after draining
        signal.signal(number, server.handle_exit)
    log.info("Listening on %s as %s", url, service.name)
    log.info("Open that address in a browser to chat, and for the settings of coding agents")
    if not options.api_key and not loopback:
        log.warning("Anyone who can reach this address can use the server. Consider --api-key.")
    asyncio.run(server.run_with_engine(listener, connection))
    if link.failure:
        raise KtError(link.failure)
