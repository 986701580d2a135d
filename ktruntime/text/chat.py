"""Turns a conversation into a prompt, a grammar, and a parser for the answer."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.config.options import ChatOptions
from ktruntime.text import sandbox
from ktruntime.text.control_tokens import MARK
from ktruntime.text.dialects.dialect import MODES, USUAL_THINK, Dialect, Message, Think
from ktruntime.text.grammar import REFUSAL, answer_grammar, messages_grammar, prose_grammar
from ktruntime.text.output import Reply
from ktruntime.text.parsing.messages import MessageParser
from ktruntime.text.parsing.parser import AnswerParser
from ktruntime.text.parsing.pieces import Kind
from ktruntime.text.schemas import Schema, Tool, as_json
from ktruntime.text.templates import history
from ktruntime.text.templates.loading import find_template
from ktruntime.text.templates.template import EFFORT, RESERVED, SWITCHES, ChatTemplate
from ktruntime.text.tokenizer import Tokenizer

MOST_GRAMMAR_SECONDS = 2  # the engine compiles it again, and no other answer moves meanwhile
CUT = f"cut{MARK}here"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # in OpenAI's form, with every content a string
    tools: list[Tool] = field(default_factory=list)
    must_call: list[Tool] = field(default_factory=list)  # one of these has to be called
    parallel_calls: bool = True
    schema: Schema | None = None  # of the content
    thinking: bool | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    may_call: bool = True  # if not, the tools stay in the prompt, for the prefix cache
    continues: bool = False  # the last message is the beginning of the answer


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    grammar: str | None
    thinking: bool | None = False  # whether the answer begins in reasoning; None if it may open it
    begun: Kind | None = None  # the text that the answer continues


class Chat:
    def __init__(self, pack: Pack, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self._tokenizer = tokenizer
        source = find_template(pack, tokenizer, options.chat_template)
        tokens = tokenizer.named_tokens, tokenizer.control
        self._template = template = ChatTemplate(source, *tokens) if source else None
        self.has_template = template is not None
        self.dialect = template.dialect if template else None
        self._think = think = template.think if template else USUAL_THINK
        self._has_think_block = bool(template and template.has_think_block)
        self._headers = headers = self.dialect.headers if self.dialect else None
        if headers and (missing := set(headers.tokens) - tokenizer.added.keys()):
            raise KtError(
                f"The chat template needs the token {min(missing)}, which this model lacks. Give "
                "the model's own template with --chat-template."
            )
        self._has_reasoning_markers = self._has_think_block or bool(headers)
        has_switch = bool(template and template.has_thinking_switch)
        self.can_think = self._has_reasoning_markers or has_switch
        self._thinking = {"auto": None, "on": True, "off": False}[options.thinking]
        if self._thinking and not self.can_think:
            raise KtError("This model's chat template has no think block. Drop --thinking on.")
        ends_reasoning = headers or (self.can_think and think.end in tokenizer.added)
        if options.reasoning_budget and not ends_reasoning:
            raise KtError("This model has no token that ends reasoning. Drop --reasoning-budget.")
        self._variables = self._default_variables(dict(options.chat_template_kwargs or {}))

    def _default_variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """A thinking switch among them acts as --thinking, which any request can overrule."""
        if taken := RESERVED & given.keys():
            raise KtError(f"--chat-template-kwargs may not set {min(taken)!r}.")
        switches = {*SWITCHES, self._think.mode} - {""}
        if self._thinking is not None and given.keys() & switches:
            raise KtError("Switch thinking with --thinking or --chat-template-kwargs, not both.")
        self._thinking = self._wants_thinking(Conversation([], variables=given))
        return {name: value for name, value in given.items() if name not in switches}

    def prompt(self, conversation: Conversation, context: int | None = None) -> Prompt:
        marked, begun = self._marked(conversation)
        ids, text = self._tokenizer.encode_prompt(marked, context), marked.replace(MARK, "")
        thinking = begun == "reasoning" if begun else self._thinking_after(text)
        return Prompt(text, ids, self._grammar(conversation, thinking, begun), thinking, begun)

    def reply(self, conversation: Conversation, prompt: Prompt, stops: list[str]) -> Reply:
        tools = conversation.tools if conversation.may_call else []
        parser: AnswerParser | MessageParser
        if self.dialect and (headers := self._headers):
            parser, markup = MessageParser(self.dialect, headers, tools), "".join(headers.tokens)
        else:
            constrained = prompt.grammar is not None
            parser = AnswerParser(bool(prompt.thinking), self.dialect, tools, constrained)
            markup = self.dialect.markup if self.dialect and tools else ""
            markup += self._think.start + self._think.end + self._argument_tags(tools)
        if prompt.begun:
            parser.resume(prompt.begun)
        return Reply(
            self._tokenizer,
            stops,
            continues=prompt.ids if prompt.begun else (),
            parser=parser,
            markup=markup,
            one_call=not conversation.parallel_calls,
        )

    def encode(self, conversation: Conversation, context: int | None = None) -> list[int]:
        return self._tokenizer.encode_prompt(self._marked(conversation)[0], context)

    def reasoning_bounds(self, prompt: Prompt) -> tuple[list[int], int] | None:
        """The ids with which the answer would open its reasoning, and the id that ends that."""
        if not self.can_think or (prompt.thinking is False and self._has_reasoning_markers):
            return None
        headers, tokenizer, think = self._headers, self._tokenizer, self._think
        opening = headers.reasoning + headers.body if headers else think.start
        if (closing := tokenizer.added.get(headers.end if headers else think.end)) is None:
            raise KtError("This model has no token that ends reasoning. Drop the reasoning budget.")
        return [] if prompt.thinking else tokenizer.encode(opening), closing

    def _marked(self, conversation: Conversation) -> tuple[str, Kind | None]:
        """The prompt, and the kind of text that it ends in if it continues a message."""
        thinking = self._wants_thinking(conversation)
        if not conversation.continues:
            return self._opened(conversation, thinking), None
        earlier, last = history.split_last(conversation.messages, self._think)
        before = replace(conversation, messages=earlier)
        if last["content"]:
            return self._continued(before, last, thinking), "content"
        if "reasoning_content" not in last:
            return self._opened(before, thinking), None
        if not self._has_reasoning_markers:
            raise KtError("This model does not reason, so it cannot continue reasoning. Drop that.")
        return self._reasoning(before) + last["reasoning_content"], "reasoning"

    def _opened(self, conversation: Conversation, thinking: bool | None) -> str:
        """The prompt of a new answer."""
        text, template = self._rendered(conversation, thinking), self._required_template()
        if self._headers and thinking is False:
            return text + template.control.marked(self._headers.no_reasoning)
        if thinking is None or not self._has_think_block or template.has_thinking_switch:
            return text
        # The template has no switch, so the think block is opened or closed here.
        text = _with_think(text, self._think)
        return text if thinking else f"{text}\n{MARK}{self._think.end}\n\n"

    def _reasoning(self, conversation: Conversation) -> str:
        """The prompt of a new answer, up to the first word of its reasoning."""
        text = self._rendered(conversation, thinking=True)
        if headers := self._headers:
            return text + self._required_template().control.marked(headers.reasoning + headers.body)
        return _with_think(text, self._think)

    def _continued(self, before: Conversation, last: Message, thinking: bool | None) -> str:
        """The template writes the message with a word after it, and is cut off at that word."""
        reasoning = last.get("reasoning_content")
        if reasoning and (headers := self._headers):  # its template drops that before an answer
            turn = headers.end + headers.speaker + headers.answers[0] + headers.body
            marked = self._required_template().control.marked(turn)
            return self._reasoning(before) + reasoning + marked + last["content"]
        messages = [*before.messages, last | {"content": last["content"] + CUT}]
        text = self._rendered(replace(before, messages=messages), thinking)
        if CUT not in text:
            raise KtError("The chat template cuts the last message, so it cannot be continued.")
        return text[: text.rindex(CUT)]

    def _rendered(self, conversation: Conversation, thinking: bool | None) -> str:
        template, messages = self._required_template(), conversation.messages
        tools = conversation.tools if conversation.may_call or self.dialect else []
        if tools:
            history.required(self.dialect)
        tools = [tool for tool in tools if not tool.deferred]
        messages = history.adapted(messages, tools, template)
        variables = self._variables | conversation.variables
        if template.keepers and (tools or any(one.get("reasoning_content") for one in messages)):
            variables = template.keepers | variables
            messages = messages if thinking is False else history.with_reasoning_given(messages)
        if thinking is not None:
            variables = variables | template.switches(thinking)
        if self._headers and thinking is False:
            variables = {EFFORT: "none"} | variables
        if EFFORT in variables:
            variables = variables | {EFFORT: template.nearest_effort(variables[EFFORT])}
        definitions = history.definitions(tools, self.dialect)
        text = template.render(messages, definitions, variables)
        template.check_complete(messages, definitions, variables)
        return text

    def _required_template(self) -> ChatTemplate:
        if self._template is None:
            raise KtError(
                "This pack has no chat template. Give one with --chat-template, or send a plain "
                "prompt (/v1/completions, or `ktruntime generate --raw`)."
            )
        return self._template

    def _thinking_after(self, text: str) -> bool | None:
        if self._headers:
            return False if text.endswith(self._headers.no_reasoning) else None
        if _ends_with(text, self._think.start):
            return True
        return None if self._has_think_block and not _ends_with(text, self._think.end) else False

    def _wants_thinking(self, conversation: Conversation) -> bool | None:
        """Turning it off is accepted for any model, because clients send that to all."""
        wishes = {name: conversation.variables.get(name) for name in SWITCHES}
        for name, wish in wishes.items():
            if wish not in (None, True, False):
                raise KtError(f"In chat_template_kwargs, {name} must be true or false.")
            if wish and not self.can_think:
                raise KtError(
                    f"This model does not reason, so {name} cannot turn that on. Drop it."
                )
        if (name := self._think.mode) and (mode := conversation.variables.get(name)) is not None:
            if mode not in MODES.values():
                raise KtError(
                    f"In chat_template_kwargs, {name} must be {' or '.join(MODES.values())}."
                )
            return next(wish for wish in MODES if MODES[wish] == mode)
        ranked = (*wishes.values(), conversation.thinking, self._thinking)
        return next((bool(wish) for wish in ranked if wish is not None), None)

    def _grammar(
        self, conversation: Conversation, thinking: bool | None, begun: Kind | None
    ) -> str | None:
        tools, must_call, schema = conversation.tools, conversation.must_call, conversation.schema
        optional, dialect = schema is None and not must_call, self.dialect
        if begun == "content" and not optional:
            raise KtError(
                "A message cannot be continued under a schema or a forced call. Drop those, or "
                "the last message."
            )
        forbidden = bool(tools and dialect) and not conversation.may_call
        tools = tools if conversation.may_call else []
        if optional and not forbidden and not any(tool.strict for tool in tools):
            return None
        several, calls = conversation.parallel_calls, None
        if tools:
            calls = (history.required(dialect), must_call or tools, several, optional)
        run = partial(sandbox.run, MOST_GRAMMAR_SECONDS, REFUSAL)
        atoms, schema = self._tokenizer.atoms, None if must_call else schema
        if self._headers and begun != "content":
            return run(messages_grammar, atoms, self._headers, bool(thinking), calls, schema)
        if self._headers or (optional and forbidden):  # no call follows a final message
            return prose_grammar(atoms, self._call_starts(history.required(dialect)), self._think)
        return run(answer_grammar, atoms, thinking, calls, schema, self._think)

    def _argument_tags(self, tools: list[Tool]) -> str:
        """The special tokens that are also the tag of an argument, such as `<filename>`."""
        if not (self.dialect and self.dialect.namespace):
            return ""
        schemas, special = as_json([tool.parameters for tool in tools]), self._tokenizer.special
        return "".join(tag for tag in special.values() if as_json(tag.strip("</>")) in schemas)

    def _call_starts(self, dialect: Dialect) -> list[str]:
        """With the tokens inside them, so that the model is stopped early in a long marker."""
        starts = dialect.markers.starts
        return [*starts, *sorted(one for one in self._tokenizer.control if one in starts[0])]


def _with_think(text: str, think: Think) -> str:
    return text if _ends_with(text, MARK + think.start) else f"{text}{MARK}{think.start}\n"


def _ends_with(text: str, tag: str) -> bool:
    return text[-64:].rstrip().endswith(tag)
