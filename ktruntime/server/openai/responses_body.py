"""The body of /v1/responses, and its translation. Nothing is stored."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from ktruntime.common.errors import ParameterError
from ktruntime.engine.generation import GenerationRequest
from ktruntime.server import bodies
from ktruntime.server.bodies import Items, call_message, template_message, with_whole_turns
from ktruntime.server.openai import protocol
from ktruntime.server.openai.protocol import Content, text_of
from ktruntime.server.openai.responses_tools import INPUT, AnyTool, Offer, full_name, offers
from ktruntime.server.writer import Json
from ktruntime.text.schemas import as_json
from ktruntime.text.templates.template import Effort

Tools = Annotated[Items[AnyTool], Field(max_length=bodies.MOST_TOOLS)]
# What `include` may ask for: no answer has it, as no hosted tool runs and nothing is encrypted.
Absent = Literal[
    "reasoning.encrypted_content",
    "web_search_call.results",
    "web_search_call.action.sources",
    "file_search_call.results",
    "code_interpreter_call.outputs",
]


class MessageItem(protocol.Turn):
    unread = protocol.Turn.unread | {"tool_calls", "reasoning", "reasoning_content"}
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def for_template(self) -> Json:
        return template_message(self.role, text_of(self.content), name=self.name)


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str

    def for_template(self) -> Json:
        return call_message(self.call_id, full_name(self.namespace, self.name), self.arguments)


class CustomCallItem(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: str | None = None
    name: str
    input: str

    def for_template(self) -> Json:
        arguments = as_json({INPUT: self.input})
        return call_message(self.call_id, full_name(self.namespace, self.name), arguments)


class OutputItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[Content, BeforeValidator(protocol.with_media_as_text)]

    def for_template(self) -> Json:
        return template_message("tool", text_of(self.output), tool_call_id=self.call_id)


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Content = None
    summary: Content = None
    encrypted_content: str | None = None

    def model_post_init(self, _: object) -> None:
        if self.encrypted_content and not self.for_template():
            raise ValueError("encrypted reasoning cannot be read here, so leave this item out")

    def for_template(self) -> Json:
        text = text_of(self.content) or text_of(self.summary)
        return template_message("assistant", "", reasoning_content=text) if text else {}


class AgentPart(BaseModel):
    # OpenAI's servers would encrypt what one agent writes to another. Here it stays plain text.
    text: str = Field(validation_alias=AliasChoices("text", "encrypted_content"))


class AgentItem(BaseModel):
    """A message between Codex's agents."""

    type: Literal["agent_message"]
    content: Items[AgentPart]

    def for_template(self) -> Json:
        return template_message("user", "".join(part.text for part in self.content))


class ToolsItem(BaseModel):
    """Where Codex lists its tools for OpenAI's newer models."""

    type: Literal["additional_tools"]
    tools: Tools

    def for_template(self) -> Json:
        return {}


def _typed(item: object) -> object:
    return {"type": "message"} | item if isinstance(item, dict) else item


Item = Annotated[
    MessageItem | CallItem | CustomCallItem | OutputItem | ReasoningItem | AgentItem | ToolsItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class FlatChoice(bodies.Named):
    type: Literal["function", "custom"]


class Text(BaseModel):
    format: bodies.Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(BaseModel):
    effort: Effort | None = None


class ResponsesBody(bodies.Body):
    neutral = {"background": False, "top_logprobs": 0}  # noqa: RUF012
    input: Annotated[Items[Item], Field(min_length=1, max_length=bodies.MOST_MESSAGES)] | str
    instructions: str | None = None
    stream: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    stream_options: Json | None = None
    include: Items[Absent] | None = None
    max_output_tokens: bodies.Length | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | FlatChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: Json | None = None

    @cached_property
    def offers(self) -> dict[str, Offer]:
        added = (tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools)
        return offers([*(self.tools or ()), *added])

    def to_request(self) -> GenerationRequest:
        prompt = bodies.conversation(
            self.messages(),
            [offer.function.tool() for offer in self.offers.values()],
            self.chat_template_kwargs,
            self.tool_choice,
            self.parallel_tool_calls,
            self.text.format if self.text else None,
            self.reasoning.effort if self.reasoning else None,
        )
        sampling = {"temperature": self.temperature, "top_p": self.top_p}
        return GenerationRequest([prompt], self.max_output_tokens, sampling)

    def messages(self) -> list[Json]:
        messages = [template_message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, template_message("user", self.input)]
        messages += with_whole_turns(filter(None, (item.for_template() for item in self.input)))
        if not messages:
            raise ParameterError("Invalid input: it has no message.", "input")
        return messages
