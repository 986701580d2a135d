"""How an API spells a generation, whole or as server-sent events."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from ktruntime.engine.generation import Delta
from ktruntime.server.errors import ApiError

Json = dict[str, Any]
_PLACEHOLDER = secrets.token_hex(16)  # no text from a client or the model can equal it


class Writer(ABC):
    last_line = b""  # of a stream

    @abstractmethod
    def whole(self) -> Json: ...

    def begin(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def delta(self, delta: Delta) -> Iterable[Json]: ...

    def keep_alive(self) -> Iterable[bytes]:
        """What a stream sends when it has been silent for long."""
        return [b": keep-alive\n\n"]

    @abstractmethod
    def end(self) -> Iterable[Json]: ...

    @abstractmethod
    def failed(self, error: ApiError) -> Iterable[Json]: ...


class Encoded:
    """A value that is JSON already."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.pieces = pieces


def lazy_array(items: Iterable[object]) -> Encoded:
    """Its items are made only as they are encoded."""

    def pieces() -> Iterator[bytes]:
        yield b"["
        for at, item in enumerate(items):
            if at:
                yield b","
            yield from json_pieces(item)
        yield b"]"

    return Encoded(pieces())


def json_pieces(value: object) -> Iterator[bytes]:
    """In pieces, so that the event loop can serve others while a large answer is encoded."""
    parts: list[Encoded] = []

    def set_aside(part: Encoded) -> str:
        parts.append(part)
        return _PLACEHOLDER

    first, *rest = to_json(value, fallback=set_aside).split(to_json(_PLACEHOLDER))
    yield first
    for part, after in zip(parts, rest, strict=True):
        yield from part.pieces
        yield after


def event_pieces(events: Iterable[Json]) -> Iterator[bytes]:
    for event in events:
        yield f"event: {event['type']}\ndata: ".encode() if "type" in event else b"data: "
        yield from json_pieces(event)
        yield b"\n\n"
