"""Turns the body of a request into the engine's requests. It runs beside the event loop."""

from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from ktformats.pack.reader import Pack
from ktruntime.common.console import as_typed
from ktruntime.common.errors import ContextExceededError
from ktruntime.config.options import ChatOptions, ServerOptions
from ktruntime.engine.defaults import default_sampling, with_overrides
from ktruntime.engine.request import Logprobs, Request, Sampling, check_ids
from ktruntime.server.errors import ApiError
from ktruntime.server.link import EngineLink
from ktruntime.server.openai.protocol import (
    ChatBody,
    CompletionBody,
    GenerationBody,
    NamedChoice,
    TokenizeBody,
)
from ktruntime.text.chat import Chat, Conversation
from ktruntime.text.output import Reply
from ktruntime.text.tokenizer import Tokenizer

CHAT_PARTS = ("messages", "tools", "chat_template_kwargs")
MOST_TOKENIZED = 1 << 18  # by /tokenize and /detokenize, unless the context is longer
SEED_STRIDE = 1 << 64  # so that no choice repeats the first choice of another seed

Scored = tuple[int, Logprobs | None]


@dataclass
class Choice:
    index: int
    request: Request
    reply: Reply
    counts_prompt: bool  # in the usage, a prompt counts once however many answers it gets
    echo: str = ""
    cached: int = 0  # prompt tokens that came from the prefix cache
    prompt_scores: list[Logprobs] = field(default_factory=list)  # from the second token on
    scored: list[Scored] = field(default_factory=list)  # with logprobs, not yet sent


class Service:
    def __init__(
        self, pack: Pack, chat: ChatOptions, options: ServerOptions, link: EngineLink
    ) -> None:
        self.options, self.link = options, link
        name = options.served_model_name or Path(pack.manifest.source.name).name or "ktpack"
        self.name = as_typed(name).encode(errors="replace").decode()
        self.tokenizer = Tokenizer(pack)
        self._chat = Chat(pack, self.tokenizer, chat)
        self._sampling = default_sampling(pack)

    def check_model(self, name: str | None) -> None:
        if self.options.served_model_name and name not in (None, self.name):
            message = f"The model {name!r} does not exist. This server has {self.name!r}."
            raise ApiError(message, 404, param="model", code="model_not_found")

    def chat(self, body: ChatBody, context: int) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        conversation = self._conversation(body)
        prompt = self._chat.prompt(conversation, context)
        if prompt.grammar and body.ignore_eos:
            raise ApiError("A schema ends the answer, so drop ignore_eos.", param="ignore_eos")
        requests = self._requests(
            body,
            prompt.ids,
            context,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            grammar=prompt.grammar,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        return [
            Choice(index, request, self._chat.reply(conversation, prompt, body.stops), not index)
            for index, request in enumerate(requests)
        ]

    def completion(self, body: CompletionBody, context: int) -> list[Choice]:
        scores = bool(body.echo) and body.logprobs is not None
        choices: list[Choice] = []
        for prompt in body.prompts:
            ids = (
                self.tokenizer.encode(prompt, True, context) if isinstance(prompt, str) else prompt
            )
            requests = self._requests(
                body,
                ids,
                context,
                max_tokens=body.max_completion_tokens or body.max_tokens,
                logprobs=body.logprobs,
                score_prompt="logprobs" if scores else None,
            )
            echo = ""
            if body.echo:
                echo = prompt if isinstance(prompt, str) else self.tokenizer.decode(ids)
            for number, request in enumerate(requests):
                reply = Reply(self.tokenizer, body.stops, continues=ids)
                choices.append(Choice(len(choices), request, reply, not number, echo))
        return choices

    def tokenize(self, body: TokenizeBody, context: int) -> list[int]:
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("Give either prompt or messages.")
        if body.prompt is not None:
            if body.tools or body.chat_template_kwargs:
                raise ApiError("tools and chat_template_kwargs need messages, not prompt.")
            encode = partial(self.tokenizer.encode, body.prompt, body.add_special_tokens)
        else:
            chat = ChatBody.model_validate({name: getattr(body, name) for name in CHAT_PARTS})
            encode = partial(self._chat.encode, self._conversation(chat))
        most = max(context, MOST_TOKENIZED)
        with suppress(ContextExceededError):
            if len(ids := encode(most)) <= most:
                return ids
        raise ApiError(f"The text has more than {most:,} tokens. Send it in parts.")

    def detokenize(self, ids: list[int], context: int) -> str:
        if len(ids) > (most := max(context, MOST_TOKENIZED)):
            raise ApiError(f"These are more than {most:,} tokens. Send them in parts.")
        check_ids("tokens", ids, self.tokenizer.vocab)
        return self.tokenizer.decode(ids)

    def _conversation(self, body: ChatBody) -> Conversation:
        tools, choice = [tool.function.tool() for tool in body.tools or ()], body.tool_choice
        must_call = tools if choice == "required" else []
        if isinstance(choice, NamedChoice):
            must_call = [tool for tool in tools if tool.name == choice.function.name]
        if choice not in (None, "auto", "none") and not must_call:
            raise ApiError("tool_choice asks for a tool that is not in tools.", param="tool_choice")
        effort, variables = body.reasoning_effort, body.chat_template_kwargs or {}
        if effort not in (None, "none"):
            if not self._chat.can_think:
                message = "This model does not reason, so reasoning_effort is not supported."
                raise ApiError(message, param="reasoning_effort")
            variables = {"reasoning_effort": effort} | variables
        one_call = body.parallel_tool_calls is False or isinstance(choice, NamedChoice)
        return Conversation(
            [message.for_template() for message in body.messages],
            tools=[] if choice == "none" else tools,
            must_call=must_call,
            parallel_calls=not one_call,
            schema=body.response_format.required_schema() if body.response_format else None,
            thinking=None if effort is None else effort != "none",
            variables=variables,
        )

    def _requests(
        self, body: GenerationBody, ids: list[int], context: int, **settings: Any
    ) -> list[Request]:
        given = {item.name: getattr(body, item.name) for item in fields(Sampling)}
        sampling = with_overrides(self._sampling, given)
        stop_ids = frozenset() if body.ignore_eos else self.tokenizer.stop_ids
        requests = []
        for number in range(body.n or 1):
            seed = None if body.seed is None else body.seed + number * SEED_STRIDE
            seeded = replace(sampling, seed=seed)
            requests.append(Request(ids, sampling=seeded, stop_ids=stop_ids, **settings))
        requests[0].check(self.tokenizer.vocab, context)
        return requests
