"""Turns a conversation into a prompt, a grammar, and a way to read the answer."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from ktformats.errors import KtError
from ktformats.pack import Pack
from ktruntime.options import ChatOptions
from ktruntime.text import confined
from ktruntime.text.calls import Dialect
from ktruntime.text.dialects import dialect_of
from ktruntime.text.grammar import answer_grammar
from ktruntime.text.parser import END_THINK, THINK, AnswerParser
from ktruntime.text.reply import Reply
from ktruntime.text.schemas import Schema, Tool, as_json
from ktruntime.text.template import SWITCHES, Message, Template, find_template
from ktruntime.text.tokenizer import Tokenizer

MOST_GRAMMAR_SECONDS = 2  # the engine compiles it again, and no other answer moves meanwhile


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
        self._has_think_block = END_THINK in (source or "")
        self._thinking = {"auto": None, "on": True, "off": False}[options.thinking]
        if self._thinking and not self.can_think:
            raise KtError("This model's chat template has no think block. Drop --thinking on.")

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @property
    def can_think(self) -> bool:
        return self._has_think_block or bool(self._template and self._template.has_thinking_switch)

    def prompt(self, conversation: Conversation, context: int | None = None) -> Prompt:
        text = self.render(conversation)
        ids = self._tokenizer.encode(text, context=context)
        return Prompt(text, ids, self._grammar(conversation, text))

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
        variables, thinking = conversation.variables, self._wants_thinking(conversation)
        if thinking is not None:
            variables = variables | dict.fromkeys(SWITCHES, thinking)
        text = template.render(
            messages, [tool.definition for tool in conversation.tools], variables
        )
        if thinking is None or not self._has_think_block or template.has_thinking_switch:
            return text
        # The template has no switch, so the think block is opened or closed here.
        opened = text if _ends_with(text, THINK) else f"{text}{THINK}\n"
        return opened if thinking else f"{opened}\n{END_THINK}\n\n"

    def _wants_thinking(self, conversation: Conversation) -> bool | None:
        """Clients send "off" to every model, and it holds for one that cannot think."""
        wishes = {name: conversation.variables.get(name) for name in SWITCHES}
        for name, wish in wishes.items():
            if wish not in (None, True, False):
                raise KtError(f"In chat_template_kwargs, {name} must be true or false.")
            if wish and not self.can_think:
                raise KtError(
                    f"This model does not reason, so {name} cannot turn that on. Drop it."
                )
        ranked = (*wishes.values(), conversation.thinking, self._thinking)
        return next((bool(wish) for wish in ranked if wish is not None), None)

    def _require_dialect(self) -> Dialect:
        if self.dialect is None:
            raise KtError(
                "This model's chat template has no known format for tools. Omit `tools` and "
                "earlier `tool_calls`."
            )
        return self.dialect

    def _adapted(self, template: Template, message: Message) -> Message:
        """The message, with its tool calls in the form that this template wants."""
        if not (calls := message.get("tool_calls")) or template.arguments_type is str:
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
        tools, must_call, schema = conversation.tools, conversation.must_call, conversation.schema
        optional = schema is None and not must_call
        if optional and not any(tool.strict for tool in tools):
            return None
        several, calls = conversation.parallel_calls, None
        if tools:
            calls = (self._require_dialect(), must_call or tools, several, optional)
        thinking: bool | None = _ends_with(text, THINK)
        if not thinking and self._has_think_block and not _ends_with(text, END_THINK):
            thinking = None
        parts = (self._tokenizer.atoms, thinking, calls, None if must_call else schema)
        try:
            return confined.run(MOST_GRAMMAR_SECONDS, answer_grammar, *parts)
        except confined.OverLimitError as error:
            raise KtError(f"The schema cannot be enforced: it {error}. Simplify it.") from None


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
