"""Runs a chat template as transformers does, in Jinja's sandbox. Call it through `sandbox`."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Const, Node, Scope, TemplateData
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from ktformats.errors import KtError
from ktruntime.text.control_tokens import ControlTokens

LONGEST_PROMPT = 1 << 25  # characters


def check(source: str, control: ControlTokens) -> None:
    try:
        _compiled(source, control)
        return
    except jinja2.TemplateSyntaxError as error:
        problem = f"has an error in line {error.lineno}: {str(error.message).rstrip('.')}"
    except (SyntaxError, RecursionError, ValueError) as error:  # Python's limits, not Jinja's
        problem = f"cannot be compiled: {error}"
    raise KtError(f"The chat template {problem}. Give a correct one with --chat-template.")


def render(source: str, control: ControlTokens, variables: dict[str, Any]) -> str:
    try:
        text = _compiled(source, control).render(variables)
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and may raise anything
        cause = control.plain(str(error))
        raise KtError(f"The chat template cannot render these messages: {cause:.1000}") from None
    if len(text) > LONGEST_PROMPT:
        raise KtError(
            f"The chat template wrote more than {LONGEST_PROMPT:,} characters. Send less, or give "
            "another with --chat-template."
        )
    return text


class Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@lru_cache(4)
def _compiled(source: str, control: ControlTokens) -> jinja2.Template:
    # Not the immutable sandbox: templates from GGUF files append to lists.
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters.update(tojson=_to_json, from_json=json.loads)
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    tree = environment.parse(source)
    for text in tree.find_all(TemplateData):
        text.data = control.marked(text.data)
    for constant in tree.find_all(Const):
        if isinstance(constant.value, str):
            constant.value = control.marked(constant.value)
    return environment.from_string(tree)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
