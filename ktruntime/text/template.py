"""Finds a pack's chat template, renders it within limits, and learns what it can handle."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from ktformats.errors import KtError
from ktformats.pack import CHAT_TEMPLATE, Pack
from ktformats.text import decode_text, read_text
from ktruntime.text import confined, rendering
from ktruntime.text.dialects.dsml import MARK
from ktruntime.text.tokenizer import Tokenizer

Message = dict[str, Any]
SWITCHES = ("enable_thinking", "thinking")  # templates use one or the other
RESERVED = frozenset({"messages", "tools", "add_generation_prompt"})
MOST_SECONDS = 5

# DeepSeek-V3.2 is published with a Python encoder and no template.
DEEPSEEK_V32 = """\
{#- Calls are written in ｜DSML｜, and they and the tools arrive as text. -#}
{{- bos_token + messages | selectattr('role', 'eq', 'system') | join('\\n\\n', 'content') -}}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list -%}
{%- set last = namespace(question=0) -%}
{%- for turn in turns -%}
  {%- set last.question = loop.index if turn.role == 'user' else last.question -%}
{%- endfor -%}
{%- for turn in turns -%}
  {%- if turn.role == 'assistant' -%}
    {{- '\\n\\n' if turn.content.startswith('<｜DSML｜') -}}
    {{- turn.content + '<｜end▁of▁sentence｜>' -}}
  {%- else -%}
    {%- set next = {} if loop.last else loop.nextitem -%}
    {%- if turn.role == 'user' -%}
      {{- '<｜User｜>' + turn.content -}}
      {{- '<｜Assistant｜>' if next.role != 'user' -}}
    {%- else -%}
      {{- '\\n\\n<function_results>' if loop.first or loop.previtem.role != 'tool' -}}
      {{- '\\n<result>' + turn.content + '</result>' -}}
      {{- '\\n</function_results>\\n\\n' if next.role != 'tool' -}}
    {%- endif -%}
    {%- if loop.last or next.role == 'assistant' -%}
      {%- set current = loop.index >= last.question -%}
      {{- '<think>' + next.get('reasoning_content', '') if thinking and current -}}
      {{- '</think>' if not (thinking and loop.last) -}}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}
"""


def find_template(pack: Pack, tokenizer: Tokenizer, file: str | None) -> str | None:
    if file is not None:
        if file.lower().endswith(".json") or not (text := read_text(Path(file))).strip():
            raise KtError(f"{file} is not a Jinja template. Give --chat-template a file of Jinja.")
        return text
    if (data := pack.small_file(CHAT_TEMPLATE)) is not None:
        return decode_text(data, CHAT_TEMPLATE)
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list) and all(isinstance(one, dict) for one in source):
        source = next((one.get("template") for one in source if one.get("name") == "default"), None)
    if not isinstance(source, str | None):
        raise KtError("The pack's chat template is not text. Give one with --chat-template.")
    return source or (DEEPSEEK_V32 if MARK in tokenizer.added else None)


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self._source, self._defaults = source, {"documents": None, **named_tokens}
        self._run(rendering.check)

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        if taken := RESERVED & variables.keys():
            raise KtError(f"chat_template_kwargs may not set {min(taken)!r}.")
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        return self._run(rendering.render, self._defaults | variables | given)

    @cached_property
    def shows_tools(self) -> bool:
        function = {"name": "probe_tool", "description": "", "parameters": {"properties": {}}}
        return "probe_tool" in self._probe([], [{"type": "function", "function": function}])

    @cached_property
    def arguments_type(self) -> type | None:
        """What it wants as the arguments of an earlier call; None if it leaves calls out."""
        for arguments in ({"probe_key": 1}, '{"probe_key": 1}'):
            function = {"name": "f", "arguments": arguments}
            call = {"id": "call00001", "type": "function", "function": function}
            text = self._probe([{"role": "assistant", "content": "", "tool_calls": [call]}], [])
            if "probe_key" in text and "'probe_key'" not in text:
                return type(arguments)
        return None

    @cached_property
    def has_thinking_switch(self) -> bool:
        on, off = (self._probe([], [], **dict.fromkeys(SWITCHES, wish)) for wish in (True, False))
        return on != off

    def _probe(self, messages: list[Message], tools: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self.render([{"role": "user", "content": "Hi"}, *messages], tools, variables)
        except KtError:
            return ""

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return confined.run(MOST_SECONDS, function, self._source, *arguments)
        except confined.OverLimitError as error:
            raise KtError(
                f"The chat template {error}. Send fewer messages, or give another with "
                "--chat-template."
            ) from None
