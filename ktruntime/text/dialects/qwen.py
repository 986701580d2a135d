"""Qwen3: one JSON object for each call, between tags."""

from ktruntime.text.calls import CallReader, Dialect
from ktruntime.text.scanner import Reading

CALL, END_CALL = "<tool_call>", "</tool_call>"


def read(reader: CallReader) -> Reading[None]:
    yield from reader.json_call()
    yield from reader.expect(END_CALL)


QWEN = Dialect(
    "Qwen3",
    signs=(CALL,),
    triggers=(CALL,),
    read=read,
    head=CALL + '\n{"name": "NAME", "arguments": ',
    tail="}\n" + END_CALL,
    separator="\n",
)
