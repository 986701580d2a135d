"""Turns a conversation into a prompt, a grammar, and a way to read the answer."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from ktformats.errors import KtError
from ktformats.pack import Pack
from ktruntime.options import ChatOptions
from ktruntime.text.calls import Dialect
from ktruntime.text.dialects import dialect_of
from ktruntime.text.grammar import Grammar
from ktruntime.text.parser import END_THINK, THINK, AnswerParser
from ktruntime.text.reply import Reply
from ktruntime.text.schemas import Schema, Tool, as_json
from ktruntime.text.template import SWITCHES, Message, Template, find_template
from ktruntime.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # in OpenAI's form, with every content a string
    tools: list[Tool] = field(default_factory=list)
    must_call: list[Tool] = field(default_factory=list)  # one of these has to be called
    parallel_calls: bool = True
    schema: Schema | None = None  # of the content
    thinking: bool | None = None
    variables: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    grammar: str | None


class Chat:
    def __init__(self, pack: Pack, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self._tokenizer = tokenizer
        source = find_template(pack, tokenizer, options.chat_template)
        self._template = Template(source, tokenizer.named_tokens) if source else None
        self.dialect = dialect_of(source or "")
        self.can_think = END_THINK in (source or "")
        self._thinking = {"auto": None, "on": True, "off": False}[options.thinking]
        if self._thinking and not self.can_think:
            raise KtError("This model's chat template has no think block. Drop --thinking on.")

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def prompt(self, conversation: Conversation) -> Prompt:
        text = self.render(conversation)
        return Prompt(text, self._tokenizer.encode(text), self._grammar(conversation, text))

    def reply(self, conversation: Conversation, prompt: Prompt, stops: list[str]) -> Reply:
        parser = AnswerParser(_ends_with(prompt.text, THINK), self.dialect, conversation.tools)
        markup = THINK + END_THINK
        if self.dialect and conversation.tools:
            markup += self.dialect.write([("", {"": ""})]) + "".join(self.dialect.triggers)
        return Reply(
            self._tokenizer,
            stops,
            parser=parser,
            markup=markup,
            one_call=not conversation.parallel_calls,
        )

    def render(self, conversation: Conversation) -> str:
        if (template := self._template) is None:
            raise KtError(
                "This pack has no chat template. Give one with --chat-template, or send a plain "
                "prompt (/v1/completions, or `ktruntime generate --raw`)."
            )
        messages = [self._adapted(template, message) for message in conversation.messages]
        if conversation.tools:
            dialect = self._require_dialect()
            if not template.shows_tools:
                messages = _with_tools_described(messages, conversation.tools, dialect)
        variables = conversation.variables
        wishes = (*map(variables.get, SWITCHES), conversation.thinking, self._thinking)
        thinking = next((bool(wish) for wish in wishes if wish is not None), None)
        if thinking is not None:
            variables = variables | dict.fromkeys(SWITCHES, thinking)
        text = template.render(
            messages, [tool.definition for tool in conversation.tools], variables
        )
        if thinking is None or not self.can_think or template.has_thinking_switch:
            return text
        # The template has no switch, so the think block is opened or closed here.
        opened = text if _ends_with(text, THINK) else f"{text}{THINK}\n"
        return opened if thinking else f"{opened}\n{END_THINK}\n\n"

    def _require_dialect(self) -> Dialect:
        if self.dialect is None:
            raise KtError("This model's chat template has no known format for tools. Omit `tools`.")
        return self.dialect

    def _adapted(self, template: Template, message: Message) -> Message:
        """The message, with its tool calls in the form that this template wants."""
        if not (calls := message.get("tool_calls")):
            return message
        if template.arguments_type is str:
            return message
        parsed = [(call["function"]["name"], _arguments(call["function"])) for call in calls]
        if template.arguments_type is dict:
            functions = ({"name": name, "arguments": arguments} for name, arguments in parsed)
            typed = [call | {"function": function} for call, function in zip(calls, functions)]
            return message | {"tool_calls": typed}
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        gap = "\n\n" if message["content"] else ""
        return plain | {"content": message["content"] + gap + self._require_dialect().write(parsed)}

    def _grammar(self, conversation: Conversation, text: str) -> str | None:
        tools, schema = conversation.tools, conversation.schema
        if schema is None and not conversation.must_call and not any(t.strict for t in tools):
            return None
        grammar, forms = Grammar(self._tokenizer), []
        optional = schema is None and not conversation.must_call
        if tools:
            allowed, several = conversation.must_call or tools, conversation.parallel_calls
            forms.append(grammar.calls(self._require_dialect(), allowed, several, optional))
        if schema is not None and not conversation.must_call:
            forms.append(grammar.json(schema))
        opened = _ends_with(text, THINK)
        may_think = opened or (self.can_think and not _ends_with(text, END_THINK))
        reasoning = grammar.reasoning(opened) if may_think else ""
        return grammar.finish(f"{reasoning} ({' | '.join(forms)})")


def _ends_with(text: str, tag: str) -> bool:
    return text[-64:].rstrip().endswith(tag)


def _arguments(function: dict[str, str]) -> dict[str, Any]:
    """An earlier call may have been cut off. The conversation must be able to go on."""
    text = function["arguments"].strip() or "{}"
    try:
        value = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        value = text
    return value if isinstance(value, dict) else {"arguments": value}


def _with_tools_described(
    messages: list[Message], tools: list[Tool], dialect: Dialect
) -> list[Message]:
    listing = "\n".join(as_json(tool.definition["function"]) for tool in tools)
    example = dialect.write([("tool_name", {"parameter_name": "value"})])
    text = (
        f"## Tools\n\nYou can call these tools, given with their JSON schemas:\n\n{listing}\n\n"
        f"To call tools, write exactly this format, with one entry for each call:\n\n{example}"
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
