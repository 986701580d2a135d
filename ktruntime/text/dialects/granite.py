"""Granite: a marker, then a JSON list of calls."""

from ktruntime.text.dialects.dialect import Dialect, Markers

GRANITE = Dialect(
    "Granite",
    signs=("<|tool_call|>",),
    markers=Markers(
        opens=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 writes the second all the same
        closes=("]", "</tool_call>"),
        unmarked=('[{"name"',),
    ),
    opening="<|tool_call|>[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    separator=", ",
    closing="]",
)
