"""Granite: a marker, then a JSON list of calls."""

from ktruntime.text.calls import CallReader, Dialect
from ktruntime.text.scanner import Reading

OPEN = "<|tool_call|>"


def read(reader: CallReader) -> Reading[None]:
    listed = yield from reader.accept("[")
    yield from reader.json_call()
    while listed and (yield from reader.expect(",", "]")) == ",":
        yield from reader.json_call()


GRANITE = Dialect(
    "Granite",
    signs=(OPEN,),
    triggers=(OPEN, "<tool_call>"),  # Granite 3.1 writes the second, whatever its prompt says
    read=read,
    opening=f"{OPEN}[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    separator=", ",
    closing="]",
)
