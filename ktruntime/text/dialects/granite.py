"""Granite: a marker, then a JSON list of calls."""

from ktruntime.text.dialects.dialect import Dialect, Markers

OPEN = "<|tool_call|>"
MARKERS = Markers(
    opens=(OPEN, "<tool_call>"),  # Granite 3.1 writes the second, whatever its prompt says
    closes=("]", "</tool_call>"),
    unmarked=('[{"name"',),
)

GRANITE = Dialect(
    "Granite",
    signs=(OPEN,),
    markers=MARKERS,
    opening=f"{OPEN}[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    separator=", ",
    closing="]",
)
