"""The body of /v1/responses, and its translation. Nothing is stored."""

from itertools import groupby
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from ktruntime.common.errors import ParameterError
from ktruntime.engine.generation import GenerationRequest
from ktruntime.server.openai import protocol
from ktruntime.server.openai.protocol import Content, Items, paragraphs, template_message, text_of
from ktruntime.server.writer import Json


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
    name: str
    arguments: str

    def for_template(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        call = {"id": self.call_id, "type": "function", "function": function}
        return template_message("assistant", "", tool_calls=[call])


class OutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content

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


def _typed(item: object) -> object:
    return {"type": "message"} | item if isinstance(item, dict) else item


Item = Annotated[
    MessageItem | CallItem | OutputItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class FlatTool(protocol.Function):
    type: Literal["function"]


class FlatChoice(protocol.Named):
    type: Literal["function"]


class Text(BaseModel):
    format: protocol.Format | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(BaseModel):
    effort: protocol.Effort | None = None


class ResponsesBody(protocol.Body):
    neutral = {"background": False, "truncation": "disabled", "top_logprobs": 0}  # noqa: RUF012
    input: Annotated[Items[Item], Field(min_length=1, max_length=protocol.MOST_MESSAGES)] | str
    instructions: str | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    include: Items[Literal["reasoning.encrypted_content"]] | None = None
    max_output_tokens: protocol.Length | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Annotated[Items[FlatTool], Field(max_length=protocol.MOST_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | FlatChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: Json | None = None

    def to_request(self) -> GenerationRequest:
        prompt = protocol.conversation(
            self.messages(),
            self.tools or (),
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
        parts = filter(None, (item.for_template() for item in self.input))
        for role, run in groupby(parts, lambda part: part["role"]):
            adjacent = list(run)
            messages += [_one_turn(adjacent)] if role == "assistant" else adjacent
        if not messages:
            raise ParameterError("Invalid input: it has no message.", "input")
        return messages


def _one_turn(parts: list[Json]) -> Json:
    """The assistant's reasoning, text and calls are separate items, but one message."""
    first, *others = [part["content"] for part in parts if part["content"]] or [""]
    return template_message(
        "assistant",
        # The text that follows a call may bring its own white space.
        first + "".join(text if text[0].isspace() else f"\n\n{text}" for text in others),
        name=next((part["name"] for part in reversed(parts) if "name" in part), None),
        tool_calls=[call for part in parts for call in part.get("tool_calls", ())],
        reasoning_content=paragraphs(*(part.get("reasoning_content") for part in parts)),
    )
