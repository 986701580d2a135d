"""Each dialect's spelling of a call, and the markers that its vocabulary has as single tokens."""

from itertools import pairwise

from ktruntime.text.dialects import DIALECTS
from ktruntime.text.parsing.parser import AnswerParser
from ktruntime.text.parsing.pieces import joined
from ktruntime.text.schemas import Tool

BY_NAME = {one.name: one for one in DIALECTS if not (one.headers or one.quote or one.namespace)}
DISTINCT = [name for name in BY_NAME if name != "DeepSeek-V4"]  # which only renames a tag of V3.2
SAMPLES = {  # f(s="x")
    "DeepSeek-V3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
    '```json\n{"s": "x"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    "DeepSeek-V3.1": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"s": "x"}'
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DeepSeek-V3.2": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
    '<｜DSML｜parameter name="s" string="true">x</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "DeepSeek-V4": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="f">\n'
    '<｜DSML｜parameter name="s" string="true">x</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "Kimi-K2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
    '<|tool_call_argument_begin|>{"s": "x"}<|tool_call_end|><|tool_calls_section_end|>',
    "GLM-4.5": "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>x</arg_value>\n</tool_call>",
    "GLM-4.7": "<tool_call>f<arg_key>s</arg_key><arg_value>x</arg_value></tool_call>",
    "MiniMax-M2": '<minimax:tool_call>\n<invoke name="f">\n<parameter name="s">x</parameter>\n'
    "</invoke>\n</minimax:tool_call>",
    "Qwen3": '<tool_call>\n{"name": "f", "arguments": {"s": "x"}}\n</tool_call>',
    "Qwen3-Coder": "<tool_call>\n<function=f>\n<parameter=s>\nx\n</parameter>\n</function>\n"
    "</tool_call>",
    "Granite": '<|tool_call|>[{"name": "f", "arguments": {"s": "x"}}]',
}
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "｜DSML｜"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<｜tool▁sep｜>"),
    *("<minimax:tool_call>", "</minimax:tool_call>", "<|tool_call_argument_begin|>"),
    *(f"<｜tool▁{what}▁{edge}｜>" for what in ("call", "calls") for edge in ("begin", "end")),
    *(f"<|tool_{what}_{edge}|>" for what in ("call", "calls_section") for edge in ("begin", "end")),
]
PARAMETERS = {
    "type": "object",
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "flag": {"type": "boolean"},
        "items": {"type": "array", "items": {"type": "number"}},
        "maybe": {"anyOf": [{"$ref": "#/$defs/Text"}, {"type": "null"}]},
    },
    "$defs": {"Text": {"type": "string"}},
}
CALLS = [
    ("g", {}),
    ("f", {"s": "42", "n": 42, "flag": True, "items": [1.5], "maybe": "7"}),
    ("f", {"s": ' <b>"é"</b> }\\\n\n```', "maybe": None}),
]
TOOLS = [Tool("f", PARAMETERS), Tool("g")]


def parse(name, text, cuts=(), thinking=False):
    parser = AnswerParser(thinking, BY_NAME[name], TOOLS)
    chunks = [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]
    pieces = [piece for chunk in chunks for piece in parser.add(chunk)] + parser.add("", last=True)
    return [(piece.kind, piece.text) for piece in joined(pieces)]
