"""The answers of /v1/responses."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from ktruntime.server.errors import ApiError
from ktruntime.server.openai.responses_body import ResponsesBody
from ktruntime.server.service import Choice, Service
from ktruntime.server.writer import Json, Writer
from ktruntime.text.parsing.pieces import Piece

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
        self._text: list[str] = []  # of the last item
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

    def encode(self, event: Json) -> Iterator[bytes]:
        self._events += 1
        numbered = event | {"sequence_number": self._events - 1}
        yield f"event: {event['type']}\n".encode()
        yield from super().encode(numbered)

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
            self._text.append(piece.text)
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
        if self._items:
            self._store_text()
        code = "invalid_prompt" if error.status == 400 else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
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
        item, (holder, key) = self._items[-1], self._store_text()
        if "call_id" in item:
            whole = self.choices[0].reply.is_whole(item["call_id"])
            status = "completed" if whole else "incomplete"
        item["status"] = status
        named = {"name": item["name"]} if "name" in item else {}
        yield self._text_event("done", **{key: holder[key]}, **named)
        if "content" in item:
            yield self._part_event("content_part.done", part=holder)
        yield self._event("output_item.done", item=item)

    def _store_text(self) -> tuple[Json, str]:
        """Puts the last item's text into it, and says where."""
        item = self._items[-1]
        holder, key = (item["content"][0], "text") if "content" in item else (item, "arguments")
        holder[key], self._text = "".join(self._text), []
        return holder, key

    def _text_event(self, stage: str, **fields: Any) -> Json:
        kind = self._items[-1]["type"]
        extra: Json = {"logprobs": []} if kind == "message" else {}
        return self._part_event(f"{TEXT_EVENTS[kind]}.{stage}", **fields, **extra)

    def _part_event(self, name: str, /, **fields: Any) -> Json:
        place = {"content_index": 0} if "content" in self._items[-1] else {}
        return self._event(name, item_id=self._items[-1]["id"], **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "output_index": len(self._items) - 1, **fields}
