"""How an endpoint spells an answer, whole or as events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from ktruntime.server.errors import ApiError
from ktruntime.server.lazy_json import json_pieces
from ktruntime.server.service import Choice, Service
from ktruntime.text.parsing.pieces import Piece

Json = dict[str, Any]


class Writer(ABC):
    last_line = b"data: [DONE]\n\n"

    def __init__(self, service: Service, choices: list[Choice]) -> None:
        self.service, self.choices = service, choices

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def delta(self, choice: Choice, pieces: list[Piece]) -> Iterator[Json]:
        """Called for each update; for the last time when `choice.reply.finish` is set."""

    @abstractmethod
    def end(self) -> Iterator[Json]: ...

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield error.body()

    def encode(self, event: Json) -> Iterator[bytes]:
        yield b"data: "
        yield from json_pieces(event)
        yield b"\n\n"

    def usage(self) -> Json:
        counted = [choice for choice in self.choices if choice.counts_prompt]
        prompt = sum(len(choice.request.prompt) for choice in counted)
        generated = sum(choice.reply.tokens for choice in self.choices)
        reasoning = sum(choice.reply.reasoning_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached for one in counted)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
