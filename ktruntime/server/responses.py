"""/v1/responses, as a translation to and from a chat completion. Nothing is stored."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from ktruntime.server.answer import Json, Writer
from ktruntime.server.errors import ApiError
from ktruntime.server.protocol import (
    MOST_TOOLS,
    Body,
    ChatBody,
    Content,
    Effort,
    Function,
    JsonSchema,
    Length,
    Named,
    text_of,
)
from ktruntime.server.service import Choice, Service
from ktruntime.text.calls import Piece


class MessageItem(BaseModel):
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
    input: list[Item] | str
    instructions: str | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    max_output_tokens: Length | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Annotated[list[FlatTool], Field(max_length=MOST_TOOLS)] | None = None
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
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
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
                turn()["reasoning_content"] = text_of(item.content)
            elif item.role == "assistant":
                turn()["content"] += text_of(item.content)
            else:
                messages.append({"role": item.role, "content": item.content})
        return messages


# By the type of an output item: what the events about its text are called.
TEXT_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}
ITEM_TYPES = {"content": "message", "reasoning": "reasoning", "arguments": "function_call"}


class ResponsesWriter(Writer):
    last_line = b""

    def __init__(self, service: Service, choices: list[Choice], body: ResponsesBody) -> None:
        super().__init__(service, choices)
        self._items: list[Json] = []
        self._events = 0
        repeated = {"instructions", "max_output_tokens", "tools", "tool_choice", "reasoning"}
        sampling = choices[0].request.sampling
        self._response = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "status": "in_progress",
            "output": self._items,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
        } | body.model_dump(include=repeated, exclude_none=True)

    def encode(self, event: Json) -> bytes:
        self._events += 1
        numbered = event | {"sequence_number": self._events - 1}
        return f"event: {event['type']}\n".encode() + super().encode(numbered)

    def whole(self) -> Json:
        (choice,) = self.choices
        events = [*self.delta(choice, choice.reply.pieces()), *self.end()]
        return events[-1]["response"]

    def begin(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}

    def delta(self, choice: Choice, pieces: list[Piece]) -> Iterator[Json]:
        for piece in pieces:
            if piece.kind == "call":
                yield from self._open("function_call", call_id=piece.id, name=piece.text)
                continue
            if not self._items or self._items[-1]["type"] != ITEM_TYPES[piece.kind]:
                yield from self._open(ITEM_TYPES[piece.kind])
            holder, key = self._text_place()
            holder[key] += piece.text
            yield self._text_event("delta", delta=piece.text)

    def end(self) -> Iterator[Json]:
        cut, usage = self.choices[0].reply.finish == "length", self.usage()
        status = "incomplete" if cut else "completed"
        yield from self._close(status)
        ending = {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        }
        yield {"type": f"response.{status}", "response": self._response | ending}

    def failed(self, error: ApiError) -> Iterator[Json]:
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield {"type": "response.failed", "response": self._response | failure}

    def _open(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        forms: dict[str, tuple[str, Json]] = {
            "message": ("msg", {"role": "assistant", "content": []}),
            "reasoning": ("rs", {"summary": [], "content": []}),
            "function_call": ("fc", {"arguments": ""}),
        }
        prefix, empty = forms[kind]
        item: Json = {"id": f"{prefix}_{secrets.token_hex(12)}", "type": kind}
        self._items.append(item := item | {"status": "in_progress", **empty, **fields})
        yield self._event("output_item.added", item=item)
        if "content" in item:
            extra: Json = {"annotations": []} if kind == "message" else {}
            item["content"].append(part := {"type": TEXT_EVENTS[kind], "text": "", **extra})
            yield self._part_event("content_part.added", part=part)

    def _close(self, status: str) -> Iterator[Json]:
        if not self._items:
            return
        item, (holder, key) = self._items[-1], self._text_place()
        item["status"] = status
        named = {"name": item["name"]} if "name" in item else {}
        yield self._text_event("done", **{key: holder[key]}, **named)
        if "content" in item:
            yield self._part_event("content_part.done", part=holder)
        yield self._event("output_item.done", item=item)

    def _text_place(self) -> tuple[Json, str]:
        item = self._items[-1]
        return (item["content"][0], "text") if "content" in item else (item, "arguments")

    def _text_event(self, stage: str, **fields: Any) -> Json:
        kind = self._items[-1]["type"]
        extra: Json = {"logprobs": []} if kind == "message" else {}
        return self._part_event(f"{TEXT_EVENTS[kind]}.{stage}", **fields, **extra)

    def _part_event(self, name: str, /, **fields: Any) -> Json:
        place = {"content_index": 0} if "content" in self._items[-1] else {}
        return self._event(name, item_id=self._items[-1]["id"], **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "output_index": len(self._items) - 1, **fields}
