"""Qwen3 writes a JSON object for each call. Qwen3-Coder writes XML tags with untyped values."""

from ktruntime.text.dialects.dialect import Dialect, Markers, Tags, xml_markers

QWEN = Dialect(
    "Qwen3",
    signs=("<tool_call>",),
    markers=Markers(calls=("<tool_call>",), end_calls=("</tool_call>",), unmarked=('{"name"',)),
    head='<tool_call>\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n",
)
CODER = Dialect(
    "Qwen3-Coder",
    signs=("<tool_call>", "<function="),
    markers=xml_markers(("<tool_call>",), ("<function=",), ("<parameter=",)),
    head="<tool_call>\n<function=NAME>\n",
    tags=Tags("<parameter=KEY>\n", "\n</parameter>\n"),
    tail="</function>\n</tool_call>",
    separator="\n",
)
