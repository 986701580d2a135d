"""A `ktruntime serve` process and a client for it, for the scripts that put load on one."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click

KTRUNTIME = [str(Path(sys.executable).with_name("ktruntime"))]
PROSE = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
SILENT_SECONDS = 600


class Client:
    """Much lighter than the openai package, whose parsing would take a core from the server."""

    def __init__(self, port: int, pid: int) -> None:
        self.port, self.pid = port, pid

    @contextmanager
    def request(
        self, path: str, body: dict[str, Any] | None = None, status: int = 200
    ) -> Iterator[http.client.HTTPResponse]:
        """A GET without a body. Leaving the block early is a disconnect."""
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection = http.client.HTTPConnection("127.0.0.1", self.port, SILENT_SECONDS)
        with closing(connection):
            connection.request(method, path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != status:
                    text = response.read().decode()[:500]
                    raise click.ClickException(f"{path} gave status {response.status}: {text}")
                yield response

    def json(self, path: str, **body: Any) -> Any:
        with self.request(path, body or None) as response:
            return json.load(response)


@contextmanager
def serving(pack: str, flags: Sequence[str]) -> Iterator[Client]:
    """A server whose model is loaded."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [*KTRUNTIME, "serve", pack, *flags, "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        client = Client(port, process.pid)
        try:
            while process.poll() is None:
                try:
                    client.json("/v1/models")  # waits for the model
                except ConnectionError:
                    time.sleep(0.02)
                else:
                    yield client
                    break
        finally:
            process.terminate()
        status, text = process.wait(), Path(log.name).read_text(errors="replace")
        if status or "Traceback" in text:
            text = text[max(0, text.find("Traceback")) :][-3000:]
            raise click.ClickException(f"The server failed (exit status {status}):\n{text}")
