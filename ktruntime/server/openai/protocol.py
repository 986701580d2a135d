"""The bodies of requests, their limits (as in docs/api.md), and their translation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StrictInt, model_validator

from ktruntime.common.errors import ParameterError
from ktruntime.engine.generation import AnyPrompt, GenerationRequest
from ktruntime.engine.request import SAMPLING_FIELDS
from ktruntime.server.bodies import (
    IGNORED,
    MOST_MESSAGES,
    MOST_TOOLS,
    Body,
    Count,
    Format,
    Function,
    Items,
    LengthLimit,
    Limit,
    Named,
    SchemaFormat,
    Stop,
    Stops,
    Thinking,
    conversation,
    first_given,
    paragraphs,
    template_message,
    unseen,
)
from ktruntime.text.chat import Conversation
from ktruntime.text.templates.template import Effort

MOST_BIASES = 65_536
MOST_CHOICES = 128
MOST_PROMPTS = 256
MOST_LOGPROBS = 20

# Settings of llama.cpp and vLLM, at the values that ask for what happens anyway.
USUAL: dict[str, Any] = {"typical_p": 1, "mirostat": 0, "skip_special_tokens": True}
MEDIA = ("image", "image_url", "input_image", "file", "input_file", "input_audio")
MISNAMED_CONTENT = frozenset({"contents", "text", "parts", "message", "value", "output", "result"})


def _few(biases: object) -> object:
    """pydantic would first describe every faulty entry, and only then count them."""
    if isinstance(biases, dict) and len(biases) > MOST_BIASES:
        raise ValueError(f"it may have {MOST_BIASES:,} entries")
    return biases


Ids = Items[StrictInt]
Alternatives = Annotated[StrictInt, Field(ge=0, le=MOST_LOGPROBS)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(Body):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[Ids, Field(max_length=MOST_BIASES)] | None = None
    ignore_eos: bool | None = None
    max_tokens: LengthLimit = None
    max_completion_tokens: LengthLimit = None
    min_tokens: Count | None = None
    # Sampling checks the ranges of these.
    temperature: float | None = None
    top_p: float | None = None
    top_k: StrictInt | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for it
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_few)] | None = None
    seed: StrictInt | None = None

    def _request(self, prompts: list[AnyPrompt], **settings: Any) -> GenerationRequest:
        sampling = {name: getattr(self, name) for name in SAMPLING_FIELDS}
        sampling["repetition_penalty"] = first_given(self.repetition_penalty, self.repeat_penalty)
        return GenerationRequest(
            prompts,
            self.max_completion_tokens or self.max_tokens,
            sampling,
            self.n or 1,
            [self.stop] if isinstance(self.stop, str) else self.stop or [],
            bool(self.ignore_eos),
            stop_ids=self.stop_token_ids or [],
            min_tokens=self.min_tokens or 0,
            **settings,
        )


class Part(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None

    def model_post_init(self, _: object) -> None:
        if self.text is None and self.refusal is None:
            raise ValueError(f"only text is supported, and a part of type {self.type!r} has none")


Content = Items[Part] | str | None


def text_of(content: Content) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal or "" for part in content)
    return content or ""


def with_media_as_text(result: object) -> object:
    """For the parts of a tool's result, before they are validated."""

    def shown(part: object) -> object:
        kind = part.get("type") if isinstance(part, dict) else None
        return {"type": "text", "text": unseen(kind)} if kind in MEDIA else part

    return list(map(shown, result)) if isinstance(result, list) else result


class CalledFunction(BaseModel):
    name: str
    arguments: str = ""


class Call(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Thought(BaseModel):
    text: str | None = Field(None, validation_alias=AliasChoices("text", "summary", "thinking"))


class Turn(BaseModel, extra="allow"):
    """Clients echo much that says nothing, so an unknown key is refused only if it may say more."""

    unread: ClassVar[set[str]] = {"audio", "images", "function_call", "prefix", "partial", "tools"}
    content: Content = None
    name: str | None = None

    def model_post_init(self, _: object) -> None:
        for key, value in (self.model_extra or {}).items():
            if value and (key in self.unread or (key in MISNAMED_CONTENT and not self.content)):
                raise ValueError(f"the key {key!r} is not supported in a message")


class Message(Turn):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    # Each server has its own name for earlier reasoning, and clients may send several at once.
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    thinking: str | None = None
    reasoning_details: Items[Thought] | None = None
    thinking_blocks: Items[Thought] | None = None

    @model_validator(mode="before")
    @classmethod
    def _readable(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("role") == "tool":
            return given | {"content": with_media_as_text(given.get("content"))}
        return given

    def model_post_init(self, _: object) -> None:
        super().model_post_init(_)
        if self.role != "assistant" and (self.tool_calls or self._reasoning()):
            raise ValueError("only an assistant message may have tool_calls or reasoning")

    def for_template(self) -> dict[str, Any]:
        others = self.model_dump(include={"name", "tool_calls", "tool_call_id"})
        content = paragraphs(text_of(self.content), self.refusal)
        return template_message(self.role, content, **others, reasoning_content=self._reasoning())

    def _reasoning(self) -> str:
        texts = (self.reasoning_content, self.reasoning, self.reasoning_text, self.thinking)
        thoughts = self.reasoning_details or self.thinking_blocks or []
        whole = paragraphs(*dict.fromkeys(texts))
        return whole or paragraphs(*(thought.text for thought in thoughts))


class FunctionTool(BaseModel):
    type: Literal["function"]
    function: Function
    strict: bool | None = None

    def model_post_init(self, _: object) -> None:
        if self.strict and not self.function.strict:
            raise ValueError("put `strict` inside `function`")


class NamedChoice(BaseModel):
    type: Literal["function"]
    function: Named


class NestedFormat(Format):
    json_schema: SchemaFormat | None = None

    def model_post_init(self, _: object) -> None:
        if self.definition is not None:
            raise ValueError("put `schema` inside `json_schema`, and use the type json_schema")
        self.definition = self.json_schema.definition if self.json_schema else None
        super().model_post_init(_)


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
Tools = Annotated[Items[FunctionTool], Field(max_length=MOST_TOOLS)]


class Reasoning(BaseModel):
    """OpenRouter's."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Limit = None
    exclude: bool | None = None  # from the answer


class UsageWish(BaseModel):
    """OpenRouter's."""

    include: bool | None = None


class ChatBody(ChoicesBody):
    ignored = IGNORED | {"provider", "transforms"}  # OpenRouter's
    neutral = {"modalities": ["text"], "verbosity": "medium", "include_reasoning": True} | USUAL
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: NestedFormat | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    usage: UsageWish | None = None
    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: Limit = None  # vLLM's name
    thinking_budget_tokens: Limit = None  # llama.cpp's
    thinking_budget: Limit = None  # Alibaba's
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ParameterError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.add_generation_prompt == bool(self.continue_final_message):
            message = "add_generation_prompt must be the opposite of continue_final_message."
            raise ParameterError(message, "add_generation_prompt")
        choice, reasoning = self.tool_choice, self.reasoning or Reasoning()
        prompt = conversation(
            [message.for_template() for message in self.messages],
            [tool.function.tool() for tool in self.tools or ()],
            self.chat_template_kwargs,
            choice.function if isinstance(choice, NamedChoice) else choice,
            self.parallel_tool_calls,
            self.response_format,
            self.reasoning_effort or reasoning.effort,
            self._wants_thinking(reasoning),
            bool(self.continue_final_message),
        )
        return self._request(
            [prompt],
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            reasoning_budget=self._budget(reasoning),
        )

    def _wants_thinking(self, reasoning: Reasoning) -> bool | None:
        thinking = self.thinking.wish() if isinstance(self.thinking, Thinking) else self.thinking
        if self._budget(reasoning) == 0:
            return False
        implied = True if reasoning.max_tokens else None
        return first_given(self.enable_thinking, thinking, reasoning.enabled, implied)

    def _budget(self, reasoning: Reasoning) -> int | None:
        own = self.thinking_token_budget, self.thinking_budget_tokens, self.thinking_budget
        nested = self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None
        return first_given(*own, nested, reasoning.max_tokens)


Several = Field(max_length=MOST_PROMPTS)


class CompletionBody(ChoicesBody):
    neutral = {"best_of": 1, "suffix": ""} | USUAL
    prompt: str | Ids | Annotated[Items[str], Several] | Annotated[Items[Ids], Several]
    max_tokens: Limit = 16
    echo: bool | None = None
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if several else [prompt]

    def to_request(self) -> GenerationRequest:
        scores = bool(self.echo) and self.logprobs is not None
        return self._request(self.prompts, logprobs=self.logprobs, score_prompt=scores)


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def conversation(self) -> Conversation:
        messages = [message.for_template() for message in self.messages or ()]
        tools = [tool.function.tool() for tool in self.tools or ()]
        return conversation(messages, tools, self.chat_template_kwargs)


class DetokenizeBody(Body):
    tokens: Ids
