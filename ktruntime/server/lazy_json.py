"""JSON in pieces, so that the event loop can serve others while a large answer is encoded."""

import secrets
from collections.abc import Iterable, Iterator

from pydantic_core import to_json

_PLACEHOLDER = secrets.token_hex(16)  # no text from a client or the model can equal it
_ENCODED_PLACEHOLDER = to_json(_PLACEHOLDER)


class LazyArray:
    """Its items are made only as they are encoded."""

    def __init__(self, items: Iterable[object]) -> None:
        self.items = items


def json_pieces(value: object) -> Iterator[bytes]:
    arrays: list[LazyArray] = []

    def set_aside(array: LazyArray) -> str:
        arrays.append(array)
        return _PLACEHOLDER

    first, *rest = to_json(value, fallback=set_aside).split(_ENCODED_PLACEHOLDER)
    yield first
    for array, after in zip(arrays, rest, strict=True):
        yield b"["
        for at, item in enumerate(array.items):
            if at:
                yield b","
            yield from json_pieces(item)
        yield b"]" + after
