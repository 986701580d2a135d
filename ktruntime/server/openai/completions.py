"""The answers of /v1/chat/completions and /v1/completions."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator

from ktruntime.server.lazy_json import LazyArray
from ktruntime.server.service import Choice, Scored, Service
from ktruntime.server.writer import Json, Writer
from ktruntime.text.parsing.pieces import Piece, joined
from ktruntime.text.tokenizer import Detokenizer

FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class ChoicesWriter(Writer):
    prefix: str
    chunk_object: str

    def __init__(self, service: Service, choices: list[Choice], wants_usage: bool) -> None:
        super().__init__(service, choices)
        self._wants_usage = wants_usage
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": service.name,
        }

    def end(self) -> Iterator[Json]:
        if self._wants_usage:
            yield self._head | {"choices": [], "usage": self.usage()}

    def _chunk(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]}


class ChatWriter(ChoicesWriter):
    prefix, chunk_object = "chatcmpl", "chat.completion.chunk"

    def whole(self) -> Json:
        choices = LazyArray(self._choice(one, message=self._message(one)) for one in self.choices)
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self.usage()}

    def begin(self) -> Iterator[Json]:
        for choice in self.choices:
            yield self._chunk(self._choice(choice, delta={"role": "assistant", "content": ""}))

    def delta(self, choice: Choice, pieces: list[Piece]) -> Iterator[Json]:
        call = choice.reply.calls - sum(piece.kind == "call" for piece in pieces) - 1
        for kind, text, id in joined(pieces):
            delta: Json
            if kind == "call":
                call += 1
                delta = {"tool_calls": [{"index": call} | _call(id, text)]}
            elif kind == "arguments":
                delta = {"tool_calls": [{"index": call, "function": {"arguments": text}}]}
            else:
                delta = {FIELDS[kind]: text}
            yield self._chunk(self._choice(choice, delta=delta, finish_reason=None))
        if choice.reply.finish:
            yield self._chunk(self._choice(choice, delta={}))

    def _choice(self, choice: Choice, **fields: object) -> Json:
        logprobs = self._logprobs(choice) if choice.scored else None
        finish = choice.reply.finish
        return {"index": choice.index, "logprobs": logprobs, "finish_reason": finish, **fields}

    def _message(self, choice: Choice) -> Json:
        reply, calls = choice.reply, []
        for kind, text, id in reply.pieces():
            if kind == "call":
                calls.append(_call(id, text))
            elif kind == "arguments":
                calls[-1]["function"]["arguments"] += text
        content = reply.text("content") or (None if calls else "")
        extras = {"reasoning_content": reply.text("reasoning"), "tool_calls": calls}
        given = {name: value for name, value in extras.items() if value}
        return {"role": "assistant", "content": content, "refusal": None, **given}

    def _logprobs(self, choice: Choice) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self.service.tokenizer.token_bytes(token)
            return {"token": _token_text(data), "logprob": logprob, "bytes": list(data)}

        scored, choice.scored = choice.scored, []
        content = LazyArray(
            entry(token, scores.chosen) | {"top_logprobs": [entry(*one) for one in scores.top]}
            for token, scores in scored
            if scores and token not in choice.request.stop_ids
        )
        return {"content": content, "refusal": None}


class CompletionWriter(ChoicesWriter):
    prefix, chunk_object = "cmpl", "text_completion"

    def __init__(self, service: Service, choices: list[Choice], wants_usage: bool) -> None:
        super().__init__(service, choices, wants_usage)
        self._offsets: Counter[int] = Counter()
        self._measures: dict[int, Detokenizer] = {}

    def whole(self) -> Json:
        choices = LazyArray(self._choice(one, one.reply.text("content")) for one in self.choices)
        return self._head | {"choices": choices, "usage": self.usage()}

    def begin(self) -> Iterator[Json]:
        yield from ()

    def delta(self, choice: Choice, pieces: list[Piece]) -> Iterator[Json]:
        if pieces or choice.reply.finish:
            yield self._chunk(self._choice(choice, "".join(piece.text for piece in pieces)))

    def _choice(self, choice: Choice, text: str) -> Json:
        logprobs = None if choice.request.logprobs is None else self._logprobs(choice)
        text, choice.echo = choice.echo + text, ""
        finish = choice.reply.finish
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, choice: Choice) -> Json:
        tokenizer, request, index = self.service.tokenizer, choice.request, choice.index
        scored, choice.scored = choice.scored, []
        hidden = [choice.reply.hides(token) for token, _ in scored]
        if index not in self._measures:
            before = () if request.score_prompt else request.prompt
            self._measures[index] = Detokenizer(tokenizer, before)
            if request.score_prompt:
                prompt: list[Scored] = list(zip(request.prompt, [None, *choice.prompt_scores]))
                added_bos = not choice.echo.startswith(tokenizer.special.get(request.prompt[0], ""))
                scored, hidden = prompt + scored, [added_bos, *[False] * len(prompt[1:]), *hidden]

        def offsets() -> Iterator[int]:
            for (token, _), is_hidden in zip(scored, hidden):
                yield self._offsets[index]
                self._offsets[index] += 0 if is_hidden else len(self._measures[index].add(token))

        def text(token: int) -> str:
            return _token_text(tokenizer.token_bytes(token))

        return {
            "tokens": LazyArray(text(token) for token, _ in scored),
            "token_logprobs": LazyArray(scores and scores.chosen for _, scores in scored),
            "top_logprobs": LazyArray(
                scores and {text(id): value for id, value in (*scores.top, (token, scores.chosen))}
                for token, scores in scored
            ),
            "text_offset": LazyArray(offsets()),
        }


def _call(id: str, name: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}


def _token_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
