"""MiniMax-M2: XML tags with untyped values."""

from ktruntime.text.dialects.dialect import Dialect, Tags, xml_markers

MINIMAX = Dialect(
    "MiniMax-M2",
    signs=("<minimax:tool_call>",),
    markers=xml_markers(("<minimax:tool_call>",), ("<invoke name=",), ("<parameter name=",)),
    opening="<minimax:tool_call>\n",
    head='<invoke name="NAME">\n',
    tags=Tags('<parameter name="KEY">', "</parameter>\n"),
    tail="</invoke>\n",
    closing="</minimax:tool_call>",
)
