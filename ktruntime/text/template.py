"""Renders a chat template as transformers does, in a sandbox, and learns what it can handle."""

import json
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from ktformats.errors import KtError
from ktformats.pack import CHAT_TEMPLATE, Pack
from ktformats.text import decode_text, read_text
from ktruntime.text.dialects.dsml import MARK
from ktruntime.text.tokenizer import Tokenizer

Message = dict[str, Any]
SWITCHES = ("enable_thinking", "thinking")  # templates use one or the other
RESERVED = frozenset({"messages", "tools", "add_generation_prompt"})

# DeepSeek-V3.2 is published with a Python encoder and no template.
DEEPSEEK_V32 = """\
{#- Calls are written in ｜DSML｜, and they and the tools arrive as text. -#}
{{- bos_token + messages | selectattr('role', 'eq', 'system') | join('\\n\\n', 'content') -}}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list -%}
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
      {%- set current = not turns[loop.index:] | selectattr('role', 'eq', 'user') | list -%}
      {{- '<think>' + next.get('reasoning_content', '') if thinking and current -}}
      {{- '</think>' if not (thinking and loop.last) -}}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}
"""


def find_template(pack: Pack, tokenizer: Tokenizer, file: str | None) -> str | None:
    if file:
        return read_text(Path(file))
    if (data := pack.small_file(CHAT_TEMPLATE)) is not None:
        return decode_text(data, CHAT_TEMPLATE)
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):
        source = next((one["template"] for one in source if one["name"] == "default"), None)
    return source or (DEEPSEEK_V32 if MARK in tokenizer.added else None)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        # Not the immutable sandbox: templates from GGUF files append to lists.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters.update(tojson=_to_json, from_json=json.loads)
        environment.globals.update(
            named_tokens,
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
        try:
            self._compiled = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise KtError(
                f"The chat template has an error in line {error.lineno}: {error.message} "
                "Give a correct one with --chat-template."
            ) from None

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        if taken := RESERVED & variables.keys():
            raise KtError(f"chat_template_kwargs may not set {min(taken)!r}.")
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        try:
            return self._compiled.render({"documents": None} | variables | given)
        except Exception as error:  # a template is a program, and may raise anything
            raise KtError(f"The chat template cannot render these messages: {error}") from None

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
