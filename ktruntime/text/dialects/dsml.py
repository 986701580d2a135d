"""DeepSeek-V3.2: XML tags, each of which says whether its value is a string."""

from ktruntime.text.dialects.dialect import Dialect, Tags, xml_markers

MARKS = ("｜DSML｜", "")  # models sometimes leave it out
KEY = '<｜DSML｜parameter name="KEY"'

# The model is published with a Python encoder and no template.
TEMPLATE = """\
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

DSML = Dialect(
    "DeepSeek-V3.2",
    signs=("｜DSML｜",),
    markers=xml_markers(
        opens=tuple(f"<{mark}{kind}_calls>" for mark in MARKS for kind in ("function", "tool")),
        calls=tuple(f"<{mark}invoke name=" for mark in MARKS),
        keys=tuple(f"<{mark}parameter name=" for mark in MARKS),
    ),
    opening="<｜DSML｜function_calls>\n",
    head='<｜DSML｜invoke name="NAME">\n',
    tags=Tags(f'{KEY} string="true">', "</｜DSML｜parameter>\n", f'{KEY} string="false">'),
    tail="</｜DSML｜invoke>\n",
    closing="</｜DSML｜function_calls>",
    template=TEMPLATE,
)
