"""The answers of /v1/messages, and the body of an error."""

import re
import secrets
from collections.abc import Iterator

from ktruntime.engine.generation import Delta, Generation
from ktruntime.server.anthropic.body import MessagesBody
from ktruntime.server.errors import TOO_LONG, ApiError
from ktruntime.server.writer import Encoded, Json, Writer, event_pieces
from ktruntime.text.parsing.pieces import Piece

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# By the kind of a piece: the type of its delta, and the key of its text.
DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
SIGNATURE = "ktpack"  # nothing checks it, but clients drop thinking that has none
FINISHES = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def error_body(error: ApiError) -> Json:
    general, message = "api_error" if error.status >= 500 else "invalid_request_error", str(error)
    if error.code == TOO_LONG:  # Claude Code reads these words and numbers, and then compacts
        context, length = map(int, re.findall(r"(\d+) tokens", message))
        message = f"prompt is too long: {length} tokens > {context - 1} maximum. {message}"
    kind = ERROR_TYPES.get(error.status, general)
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesWriter(Writer):
    def __init__(self, body: MessagesBody, generation: Generation, model: str) -> None:
        self._body, self._generation, (self._choice,) = body, generation, generation.choices
        self._index, self._kind = -1, ""  # of the open block
        # Claude Code drops earlier thinking if it seems to be another model's.
        model = body.model or model
        id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": id, "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Json:
        reply, blocks = self._choice.reply, []
        for piece in reply.pieces():
            if piece.kind != "arguments":
                blocks.append(_block(piece))
            elif reply.is_whole(blocks[-1]["id"]):  # as streamed: parsers refuse some valid JSON
                blocks[-1]["input"] = Encoded([piece.text.encode()])
        return self._head | {"content": blocks, **self._ending(), "usage": self._usage()}

    def begin(self) -> Iterator[Json]:
        """What is cached is known only later, so `message_delta` corrects this usage."""
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._head | empty | {"usage": self._usage()}}

    def delta(self, delta: Delta) -> Iterator[Json]:
        for piece in delta.pieces:
            if piece.kind == "call":
                yield from self._open("arguments", _block(piece))
                continue
            if piece.kind != self._kind:
                yield from self._open(piece.kind, _block(piece._replace(text=""), signature=""))
            kind, key = DELTAS[piece.kind]
            yield self._event("delta", delta={"type": kind, key: piece.text})

    def keep_alive(self) -> Iterator[bytes]:
        return event_pieces([{"type": "ping"}])

    def end(self) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def _open(self, kind: str, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index, self._kind = self._index + 1, kind
        yield self._event("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        if self._kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        if self._kind:
            yield self._event("stop")

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": self._index, **fields}

    def _ending(self) -> Json:
        choice, reply = self._choice, self._choice.reply
        reason = FINISHES[reply.finish or "stop"]
        if stop := self._generation.stop_string(choice, self._body.stop_sequences or []):
            reason = "stop_sequence"
        elif (
            reply.finish == choice.engine_finish == "length"
            and reply.tokens < self._body.max_tokens
        ):
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        prompt, cached, generated, reasoning = self._generation.usage
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
            "output_tokens_details": {"thinking_tokens": reasoning},
        }


def _block(piece: Piece, signature: str = SIGNATURE) -> Json:
    if piece.kind == "call":
        return {"type": "tool_use", "id": piece.id, "name": piece.text, "input": {}}
    if piece.kind == "reasoning":
        return {"type": "thinking", "thinking": piece.text, "signature": signature}
    return {"type": "text", "text": piece.text}
