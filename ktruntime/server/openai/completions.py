"""The answers of /v1/chat/completions and /v1/completions, and the body of an error."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator

from ktruntime.engine.generation import Choice, Delta, Generation, Scored
from ktruntime.server.errors import ApiError
from ktruntime.server.openai.protocol import ChatBody, ChoicesBody, CompletionBody
from ktruntime.server.writer import Json, Writer, lazy_array
from ktruntime.text.parsing.pieces import joined
from ktruntime.text.tokenizer import Detokenizer

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
FIELDS = {"content": "content", "reasoning": "reasoning_content"}


def error_body(error: ApiError) -> Json:
    general = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = ERROR_TYPES.get(error.status, general)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class ChoicesWriter(Writer):
    last_line = b"data: [DONE]\n\n"
    prefix: str
    chunk_object: str

    def __init__(self, body: ChoicesBody, generation: Generation, model: str) -> None:
        self._generation, self._tokenizer = generation, generation.tokenizer
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }

    def end(self) -> Iterator[Json]:
        if self._wants_usage:
            yield self._with_usage(choices=[])

    def failed(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def _with_usage(self, **fields: object) -> Json:
        prompt, cached, generated, reasoning = self._generation.usage
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
        return self._head | fields | {"usage": usage}

    def _chunk(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]}


class ChatWriter(ChoicesWriter):
    prefix, chunk_object = "chatcmpl", "chat.completion.chunk"

    def __init__(self, body: ChatBody, generation: Generation, model: str) -> None:
        super().__init__(body, generation, model)
        self._wants_usage |= bool(body.usage and body.usage.include)
        self._hides_reasoning = bool(body.reasoning and body.reasoning.exclude)

    def whole(self) -> Json:
        choices = (
            self._choice(one, message=_message(one, self._hides_reasoning))
            for one in self._generation.choices
        )
        return self._with_usage(object="chat.completion", choices=lazy_array(choices))

    def begin(self) -> Iterator[Json]:
        for choice in self._generation.choices:
            yield self._chunk(self._choice(choice, delta={"role": "assistant", "content": ""}))

    def delta(self, delta: Delta) -> Iterator[Json]:
        choice, pieces = delta
        call = choice.reply.calls - sum(piece.kind == "call" for piece in pieces) - 1
        for kind, text, id in joined(pieces):
            if kind == "reasoning" and self._hides_reasoning:
                continue
            call += kind == "call"
            part = _call(id, text) if kind == "call" else {"function": {"arguments": text}}
            new = (
                {FIELDS[kind]: text} if kind in FIELDS else {"tool_calls": [{"index": call} | part]}
            )
            yield self._chunk(self._choice(choice, delta=new, finish_reason=None))
        if choice.reply.finish:
            yield self._chunk(self._choice(choice, delta={}))

    def _choice(self, choice: Choice, **fields: object) -> Json:
        logprobs = self._logprobs(choice) if choice.scored else None
        finish = choice.reply.finish
        return {"index": choice.index, "logprobs": logprobs, "finish_reason": finish, **fields}

    def _logprobs(self, choice: Choice) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._tokenizer.token_bytes(token)
            return {"token": _token_text(data), "logprob": logprob, "bytes": list(data)}

        scored, choice.scored = choice.scored, []
        content = lazy_array(
            entry(token, scores.chosen) | {"top_logprobs": [entry(*one) for one in scores.top]}
            for token, scores in scored
            if scores and token not in choice.request.stop_ids
        )
        return {"content": content, "refusal": None}


class CompletionWriter(ChoicesWriter):
    prefix, chunk_object = "cmpl", "text_completion"

    def __init__(self, body: CompletionBody, generation: Generation, model: str) -> None:
        super().__init__(body, generation, model)
        self._echoed = body.prompts if body.echo else None
        self._offsets: Counter[Choice] = Counter()
        self._measures: dict[Choice, Detokenizer] = {}  # of those that have begun

    def whole(self) -> Json:
        choices = (self._choice(one, one.reply.text("content")) for one in self._generation.choices)
        return self._with_usage(choices=lazy_array(choices))

    def delta(self, delta: Delta) -> Iterator[Json]:
        choice, pieces = delta
        if pieces or choice.reply.finish:
            yield self._chunk(self._choice(choice, "".join(piece.text for piece in pieces)))

    def _choice(self, choice: Choice, text: str) -> Json:
        request, tokenizer, finish = choice.request, self._tokenizer, choice.reply.finish
        scored, choice.scored = choice.scored, []
        hidden = [choice.reply.hides(token) for token, _ in scored]
        if choice not in self._measures:
            before = () if request.score_prompt else request.prompt
            self._measures[choice] = Detokenizer(tokenizer, before)
            prompt = self._echoed[choice.index // self._generation.n] if self._echoed else ""
            echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            text = echo + text
            if request.score_prompt:
                scored[:0] = zip(request.prompt, [None, *choice.prompt_scores])
                added_bos = not echo.startswith(tokenizer.special.get(request.prompt[0], ""))
                hidden[:0] = [added_bos, *[False] * len(choice.prompt_scores)]
        logprobs = None if request.logprobs is None else self._logprobs(choice, scored, hidden)
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, choice: Choice, scored: list[Scored], hidden: list[bool]) -> Json:
        def offsets() -> Iterator[int]:
            for (token, _), is_hidden in zip(scored, hidden):
                yield self._offsets[choice]
                self._offsets[choice] += 0 if is_hidden else len(self._measures[choice].add(token))

        def text(token: int) -> str:
            return _token_text(self._tokenizer.token_bytes(token))

        return {
            "tokens": lazy_array(text(token) for token, _ in scored),
            "token_logprobs": lazy_array(scores and scores.chosen for _, scores in scored),
            "top_logprobs": lazy_array(
                scores and {text(id): value for id, value in (*scores.top, (token, scores.chosen))}
                for token, scores in scored
            ),
            "text_offset": lazy_array(offsets()),
        }


def _message(choice: Choice, hides_reasoning: bool) -> Json:
    reply, calls = choice.reply, []
    for kind, text, id in reply.pieces():
        if kind == "call":
            calls.append(_call(id, text))
        elif kind == "arguments":
            calls[-1]["function"]["arguments"] += text
    content = reply.text("content") or (None if calls else "")
    reasoning = "" if hides_reasoning else reply.text("reasoning")
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    given = {name: value for name, value in extras.items() if value}
    return {"role": "assistant", "content": content, "refusal": None, **given}


def _call(id: str, name: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}


def _token_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
