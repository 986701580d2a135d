"""Renders a chat template in the sandbox, and probes which parts of a conversation it shows."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, get_args

from ktformats.errors import KtError
from ktruntime.text import sandbox
from ktruntime.text.control_tokens import ControlTokens
from ktruntime.text.dialects import dialect_of
from ktruntime.text.dialects.dialect import MODES, USUAL_THINK, Message
from ktruntime.text.schemas import as_json
from ktruntime.text.templates import jinja

SWITCHES = ("enable_thinking", "thinking")  # templates use one or the other
EFFORT = "reasoning_effort"
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS = get_args(Effort)
# These keep the reasoning of earlier turns, as the makers of GLM and Qwen advise for agents.
KEEPERS = {"clear_thinking": False, "preserve_thinking": True}
RESERVED = frozenset({"messages", "tools", "add_generation_prompt"})
MOST_SECONDS = 5
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"properties": {}}},
}


class Template:
    """What it renders has its control tokens marked, for `Tokenizer.encode_prompt`."""

    def __init__(self, source: str, named: dict[str, str], control: Iterable[str] = ()) -> None:
        """`named` are tokens such as `bos_token`, and `control` are all control tokens."""
        self._source, self.dialect = source, dialect_of(source)
        self.think = think = self.dialect.think if self.dialect else USUAL_THINK
        self.has_think_block = think.end in source
        self.control = ControlTokens(frozenset({think.token, think.end, *control}))
        named = {name: self.control.marked(text) for name, text in named.items()}
        self._defaults = {"documents": None, **named}
        self._run(jinja.check)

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

    def switches(self, thinking: bool) -> dict[str, Any]:
        mode = {self.think.mode: MODES[thinking]} if self.think.mode else {}
        return dict.fromkeys(SWITCHES, thinking) | mode

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        refusal = "The chat template {}. Send fewer messages, or give another with --chat-template."
        return sandbox.run(MOST_SECONDS, refusal, function, self._source, self.control, *arguments)


class ChatTemplate(Template):
    """Finds out with probe conversations what the template shows, and what it drops."""

    def __init__(self, source: str, named: dict[str, str], control: Iterable[str] = ()) -> None:
        super().__init__(source, named, control)
        question = _turns("user")
        text = self._probe(question)
        if text is not None and not re.search("(?i)probe_0", text):  # any text is valid Jinja
            raise KtError(
                "The chat template leaves out the user's message, so it is not a Jinja template "
                f"for chat. It begins with {source.strip()[:60]!r}. Give one with --chat-template."
            )

        def shows(*roles: str, in_place: bool = False) -> bool:
            if (shown := self._probe(turns := _turns(*roles))) is None:
                return text is None  # no probe at all renders, as when it needs a variable
            places = [shown.lower().find(turn["content"]) for turn in turns]
            return min(places) >= 0 and (places == sorted(places) or not in_place)

        self.shows_system = shows("system", "user")
        roles = "system", "system", "user", "assistant", "system", "user"
        self.shows_later_system = shows(*roles, in_place=True)  # DeepSeek moves it to the top
        self.shows_tools = self._shows("probe_tool", question, PROBE_TOOL)
        self.shows_names = self._shows("probe_name", [question[0] | {"name": "probe_name"}])
        # The type that it takes for an earlier call's arguments; None if it leaves calls out.
        self.arguments_type = next(filter(self._takes_arguments, (dict, str)), None)
        rounds = _rounds(self.arguments_type)
        self.shows_call_ids = self._shows("call00001", rounds[:2])
        # DeepSeek-R1 opens only the first round of calls, and drops the text beside the others.
        history = self._probe(rounds) or ""
        self.shows_later_calls = "probe_3" in history or "probe_1" not in history
        on, off = (self._probe(question, thinking=wish) for wish in (True, False))
        self.has_thinking_switch = on != off
        self.keepers = {name: value for name, value in KEEPERS.items() if name in source}
        self.control = replace(self.control, assembled=self._assembled_tokens(rounds))
        self._efforts = (self.dialect and self.dialect.efforts) or self._accepted_efforts()

    def nearest_effort(self, effort: object) -> object:
        """Clients know only OpenAI's names, of which a model has some. A tie goes to the higher."""
        if effort not in EFFORTS or not self._efforts:
            return effort
        wanted = EFFORTS.index(effort)
        return min(reversed(self._efforts), key=lambda one: abs(EFFORTS.index(one) - wanted))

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

    def _accepted_efforts(self) -> tuple[str, ...]:
        if EFFORT not in self._source:
            return ()
        question = _turns("user")
        texts = {one: self._probe(question, thinking=True, effort=one) for one in EFFORTS}
        words = {one: {*re.findall("[a-z]+", text.lower())} for one, text in texts.items() if text}
        stated = {one: own - own.intersection(*words.values()) for one, own in words.items()}
        # GLM refuses none, but states its highest effort in place of one that it does not know.
        if all(own.intersection(EFFORTS) for own in stated.values()):
            return tuple(one for one, own in stated.items() if one in own)
        return tuple(words)

    def _takes_arguments(self, kind: type) -> bool:
        question, calls, *_ = _rounds(kind)
        text = self._probe([question, calls | {"content": ""}]) or ""
        return "probe_key" in text and "'probe_key'" not in text

    def _assembled_tokens(self, rounds: list[Message]) -> frozenset[str]:
        """Control tokens that the template concatenates from parts, and so come out unmarked."""
        probes = _turns("user", "assistant", "user"), _turns("system", "user"), rounds
        texts = (
            self._probe(messages, *tools, thinking=wish) or ""
            for messages, tools in zip(probes, ([], [], [PROBE_TOOL]))
            for wish in (True, False)
        )
        return self.control.unmarked_tokens("\n".join(texts))

    def _shows(self, word: str, messages: list[Message], *tools: dict[str, Any]) -> bool:
        return word in (self._probe(messages, *tools) or "")

    def _probe(
        self,
        messages: list[Message],
        *tools: dict[str, Any],
        thinking: bool | None = None,
        effort: str | None = None,
    ) -> str | None:
        variables = {} if thinking is None else self.switches(thinking)
        depth = {EFFORT: effort} if effort else {}
        try:
            return self.render(messages, list(tools), variables | depth)
        except sandbox.OverLimitError:
            raise
        except KtError:
            return None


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
