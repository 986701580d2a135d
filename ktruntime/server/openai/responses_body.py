"""The body of /v1/responses, translated to that of a chat completion. Nothing is stored."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from ktruntime.server.openai.protocol import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Body,
    ChatBody,
    Content,
    Effort,
    Function,
    Items,
    JsonSchema,
    Length,
    Named,
    Turn,
    paragraphs,
    text_of,
)
from ktruntime.server.writer import Json


class MessageItem(Turn):
    unread = Turn.unread | {"tool_calls", "reasoning", "reasoning_content"}  # items of their own
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class OutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Content = None
    summary: Content = None
    encrypted_content: str | None = None

    @model_validator(mode="after")
    def _is_readable(self) -> Self:
        if self.encrypted_content and not self.text:
            raise ValueError("encrypted reasoning cannot be read here, so leave this item out")
        return self

    @property
    def text(self) -> str:
        return text_of(self.content) or text_of(self.summary)


def _typed(item: object) -> object:
    return {"type": "message"} | item if isinstance(item, dict) else item


Item = Annotated[
    MessageItem | CallItem | OutputItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class FlatTool(Function):
    type: Literal["function"]


class FlatChoice(Named):
    type: Literal["function"]


class Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: JsonSchema | None = Field(None, alias="schema")


class Text(BaseModel):
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(BaseModel):
    effort: Effort | None = None


class ResponsesBody(Body):
    neutral = {"background": False, "truncation": "disabled", "top_logprobs": 0}  # noqa: RUF012
    input: Annotated[Items[Item], Field(min_length=1, max_length=MOST_MESSAGES)] | str
    instructions: str | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    include: Items[Literal["reasoning.encrypted_content"]] | None = None
    max_output_tokens: Length | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Annotated[Items[FlatTool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | FlatChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: Json | None = None

    def as_chat(self) -> ChatBody:
        same = {"model", "temperature", "top_p", "parallel_tool_calls", "chat_template_kwargs"}
        chat = self.model_dump(include=same | {"stream", "tool_choice"}) | {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": tool} for tool in self.tools or ()],
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }
        if isinstance(self.tool_choice, FlatChoice):
            chat["tool_choice"] = {"type": "function", "function": self.tool_choice}
        if form := self.text and self.text.format:
            schema = {"schema": form.definition}
            chat["response_format"] = {"type": form.type, "json_schema": schema}
        return ChatBody.model_validate(chat)

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]

        def turn() -> Json:
            """The assistant's reasoning, text and calls are separate items, but one message."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(
                    {"role": "assistant", "content": [], "reasoning": [], "tool_calls": []}
                )
            return messages[-1]

        for item in self.input:
            if isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                turn()["tool_calls"].append({"id": item.call_id, "function": function})
            elif isinstance(item, OutputItem):
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
                )
            elif isinstance(item, ReasoningItem):
                if item.text:
                    turn()["reasoning"].append(item.text)
            elif item.role == "assistant":
                turn()["content"].append(text_of(item.content))
                turn()["name"] = item.name or turn().get("name")
            else:
                messages.append({"role": item.role, "content": item.content, "name": item.name})
        for message in messages:
            if message["role"] == "assistant":
                message["content"] = _run_on(message["content"])
                message["reasoning"] = paragraphs(*message["reasoning"])
        return messages


def _run_on(texts: list[str]) -> str:
    """The text that follows a call may bring its own white space."""
    first, *others = [text for text in texts if text] or [""]
    return first + "".join(text if text[0].isspace() else f"\n\n{text}" for text in others)
