"""Kimi-K2: the tool's name appears only inside the call's id, which is therefore kept."""

from ktruntime.text.calls import CallReader, Dialect
from ktruntime.text.scanner import Reading

OPEN, CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, END_CALL = "<|tool_call_begin|>", "<|tool_call_end|>"
ARGUMENTS = "<|tool_call_argument_begin|>"


def read(reader: CallReader) -> Reading[None]:
    while (yield from reader.expect(CALL, CLOSE)) == CALL:
        id, _ = yield from reader.read_until(ARGUMENTS)
        id = id.strip()
        reader.begin_call(id.removeprefix("functions.").rsplit(":", 1)[0], id)
        yield from reader.json_arguments(END_CALL)


KIMI = Dialect(
    "Kimi-K2",
    signs=(OPEN,),
    triggers=(OPEN,),
    read=read,
    opening=OPEN,
    head=f"{CALL}functions.NAME:INDEX{ARGUMENTS}",
    tail=END_CALL,
    closing=CLOSE,
)
