"""Renders a chat template in the sandbox, and probes which parts of a conversation it shows."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from ktformats.errors import KtError
from ktruntime.text import sandbox
from ktruntime.text.control_tokens import END_THINK, THINK, ControlTokens
from ktruntime.text.dialects import dialect_of
from ktruntime.text.schemas import as_json
from ktruntime.text.templates import jinja

Message = dict[str, Any]
SWITCHES = ("enable_thinking", "thinking")  # templates use one or the other
RESERVED = frozenset({"messages", "tools", "add_generation_prompt"})
MOST_SECONDS = 5
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"properties": {}}},
}


class Template:
    """What it renders has its control tokens marked, for `Tokenizer.encode_prompt`."""

    def __init__(
        self, source: str, named_tokens: dict[str, str], control_tokens: Iterable[str] = ()
    ) -> None:
        self._source, self.has_think_block = source, END_THINK in source
        self.dialect = dialect_of(source)
        self.control = ControlTokens(frozenset({THINK, END_THINK, *control_tokens}))
        named = {name: self.control.marked(text) for name, text in named_tokens.items()}
        self._defaults = {"documents": None, **named}
        self._run(jinja.check)

    @classmethod
    def for_chat(
        cls, source: str, named_tokens: dict[str, str], control_tokens: Iterable[str] = ()
    ) -> Self:
        """Refuses a text that is no chat template. Any text at all is valid Jinja."""
        template = cls(source, named_tokens, control_tokens)
        text = template._probe(_turns("user"))
        if text is not None and not re.search("(?i)probe_0", text):
            raise KtError(
                "The chat template leaves out the user's message, so it is not a Jinja template "
                f"for chat. It begins with {source.strip()[:60]!r}. Give one with --chat-template."
            )
        template.control = replace(template.control, assembled=template._assembled_tokens())
        return template

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        if taken := RESERVED & variables.keys():
            raise KtError(f"chat_template_kwargs may not set {min(taken)!r}.")
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        text = self._run(jinja.render, self._defaults | variables | given)
        if self.dialect and self.dialect.fix_prompt:
            return self.dialect.fix_prompt(text, self._source, self.control.marked)
        return text

    def check_complete(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> None:
        """Raises if a message or call is dropped. Labels stand in, as text may be rewritten."""
        parts: list[str] = []

        def label(part: str) -> str:
            parts.append(part)
            return f"probe_{len(parts) - 1}_"

        def labelled(call: dict[str, Any]) -> dict[str, Any]:
            function = call["function"]
            arguments = {"key": label(f"the call of {function['name']!r:.60}")}
            typed = arguments if self.arguments_type is dict else as_json(arguments)
            return call | {"function": function | {"arguments": typed}}

        outline = [message.copy() for message in messages]
        for message in outline:
            if message["content"].strip():
                start = self.control.plain(message["content"])[:40]
                message["content"] = label(f"the {message['role']} message {start!r}")
            if "tool_calls" in message:
                message["tool_calls"] = [labelled(call) for call in message["tool_calls"]]
        shown = set(re.findall(r"(?i)probe_(\d+)_", self.render(outline, tools, variables)))
        for number, part in enumerate(parts):
            if str(number) not in shown:
                raise KtError(
                    f"The chat template leaves out {part}. Send the conversation in a form that "
                    "the model knows, or give another template with --chat-template."
                )

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in (self._probe(_turns("user"), PROBE_TOOL) or "")

    @cached_property
    def shows_system(self) -> bool:
        return self._shows(_turns("system", "user"))

    @cached_property
    def shows_later_system(self) -> bool:
        return self._shows(_turns("system", "system", "user", "assistant", "system", "user"))

    @cached_property
    def shows_names(self) -> bool:
        return "probe_name" in (self._probe([_turns("user")[0] | {"name": "probe_name"}]) or "")

    @cached_property
    def shows_call_ids(self) -> bool:
        return "call00001" in (self._probe(_rounds(self.arguments_type)[:2]) or "")

    @cached_property
    def shows_later_calls(self) -> bool:
        """DeepSeek-R1 opens only the first round of calls, and drops the text beside the others."""
        text = self._probe(_rounds(self.arguments_type)) or ""
        return "probe_1" not in text or "probe_3" in text

    @cached_property
    def arguments_type(self) -> type | None:
        """The type that it takes for an earlier call's arguments; None if it leaves calls out."""
        for kind in (dict, str):
            question, calls, *_ = _rounds(kind)
            text = self._probe([question, calls | {"content": ""}]) or ""
            if "probe_key" in text and "'probe_key'" not in text:
                return kind
        return None

    @cached_property
    def has_thinking_switch(self) -> bool:
        on, off = (self._probe(_turns("user"), thinking=wish) for wish in (True, False))
        return on != off

    def _assembled_tokens(self) -> frozenset[str]:
        """Control tokens that the template concatenates from parts, and so come out unmarked."""
        texts = (
            self._probe(messages, *tools, thinking=wish) or ""
            for messages, tools in [
                (_turns("user", "assistant", "user"), []),
                (_turns("system", "user"), []),
                (_rounds(self.arguments_type), [PROBE_TOOL]),
            ]
            for wish in (True, False)
        )
        return self.control.unmarked_tokens("\n".join(texts))

    def _shows(self, messages: list[Message]) -> bool:
        """True also if no probe at all renders, as when the template needs a variable."""
        if (text := self._probe(messages)) is None:
            return self._probe(_turns("user")) is None
        return all(message["content"] in text.lower() for message in messages)

    def _probe(
        self, messages: list[Message], *tools: dict[str, Any], thinking: bool | None = None
    ) -> str | None:
        variables = {} if thinking is None else dict.fromkeys(SWITCHES, thinking)
        try:
            return self.render(messages, list(tools), variables)
        except sandbox.OverLimitError:
            raise
        except KtError:
            return None

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        refusal = "The chat template {}. Send fewer messages, or give another with --chat-template."
        return sandbox.run(MOST_SECONDS, refusal, function, self._source, self.control, *arguments)


def _turns(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"probe_{at}"} for at, role in enumerate(roles)]


def _rounds(arguments_type: type | None) -> list[Message]:
    """A question, and two rounds of a call and its result."""
    arguments = {"probe_key": 1} if arguments_type is dict else '{"probe_key": 1}'
    function = {"name": "f", "arguments": arguments}
    call = {"id": "call00001", "type": "function", "function": function}
    extras: dict[str, Message] = {
        "assistant": {"tool_calls": [call], "reasoning_content": "Hm."},
        "tool": {"tool_call_id": call["id"]},
    }
    turns = _turns("user", "assistant", "tool", "assistant", "tool")
    return [turn | extras.get(turn["role"], {}) for turn in turns]
