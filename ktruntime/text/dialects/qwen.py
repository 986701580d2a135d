"""Qwen3: one JSON object for each call, between tags."""

from ktruntime.text.dialects.dialect import Dialect, Markers

CALL, END_CALL = "<tool_call>", "</tool_call>"
MARKERS = Markers(calls=(CALL,), end_calls=(END_CALL,), unmarked=('{"name"',))

QWEN = Dialect(
    "Qwen3",
    signs=(CALL,),
    markers=MARKERS,
    head=CALL + '\n{"name": "NAME", "arguments": ',
    tail="}\n" + END_CALL,
    separator="\n",
)
