"""The bodies of requests, their limits (as in docs/api.md), and their translation."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field, StrictInt

from ktruntime.common.errors import ParameterError
from ktruntime.engine.generation import AnyPrompt, GenerationRequest
from ktruntime.engine.request import SAMPLING_FIELDS
from ktruntime.text.chat import Conversation
from ktruntime.text.schemas import Schema, Tool

MOST_MESSAGES = 16_384
MOST_BIASES = 65_536
MOST_CHOICES = 128
MOST_PROMPTS = 256
MOST_STOPS = 64
LONGEST_STOP = 1024
MOST_TOOLS = 512
MOST_LOGPROBS = 20
DEEPEST_SCHEMA = 64

# These do not change the answer.
IGNORED = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "client_metadata"}
)
MISNAMED_CONTENT = frozenset({"contents", "text", "parts", "message", "value", "output", "result"})


def _shallow(schema: Schema) -> Schema:
    level: list[Any] = [schema]
    for _ in range(DEEPEST_SCHEMA):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"a schema may be nested {DEEPEST_SCHEMA} levels deep")
    return schema


def _few(biases: object) -> object:
    """pydantic would first describe every faulty entry, and only then count them."""
    if isinstance(biases, dict) and len(biases) > MOST_BIASES:
        raise ValueError(f"it may have {MOST_BIASES:,} entries")
    return biases


Item = TypeVar("Item")
# Only the first faulty item is described. A million would take a gigabyte.
Items = Annotated[list[Item], Field(fail_fast=True)]
JsonSchema = Annotated[Schema, AfterValidator(_shallow)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Alternatives = Annotated[StrictInt, Field(ge=0, le=MOST_LOGPROBS)]
Length = Annotated[StrictInt, Field(ge=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Body(BaseModel, extra="allow", allow_inf_nan=False):
    """A parameter that is not declared is refused, unless it is null or changes nothing."""

    neutral: ClassVar[dict[str, Any]] = {}
    model: str | None = None

    def model_post_init(self, _: object) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in IGNORED and value is not None and value != self.neutral.get(name):
                raise ValueError(f"the parameter {name!r} is not supported")


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(Body):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=MOST_STOPS)] | None = None
    ignore_eos: bool | None = None
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    # Sampling checks the ranges of these.
    temperature: float | None = None
    top_p: float | None = None
    top_k: StrictInt | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_few)] | None = None
    seed: StrictInt | None = None

    def _request(self, prompts: list[AnyPrompt], **settings: Any) -> GenerationRequest:
        return GenerationRequest(
            prompts,
            self.max_completion_tokens or self.max_tokens,
            {name: getattr(self, name) for name in SAMPLING_FIELDS},
            self.n or 1,
            [self.stop] if isinstance(self.stop, str) else self.stop or [],
            bool(self.ignore_eos),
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


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def template_message(role: str, content: str, **others: Any) -> dict[str, Any]:
    given = {key: value for key, value in others.items() if value}
    return {"role": "system" if role == "developer" else role, "content": content, **given}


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


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = None
    misnamed: Any = Field(
        None, validation_alias=AliasChoices("input_schema", "inputSchema"), exclude=True
    )

    def model_post_init(self, _: object) -> None:
        if self.misnamed and self.parameters is None:
            raise ValueError("a tool's schema is called `parameters`")

    def tool(self) -> Tool:
        shown = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        definition = {"type": "function", "function": shown}
        return Tool(self.name, self.parameters or {}, bool(self.strict), definition)


class FunctionTool(BaseModel):
    type: Literal["function"]
    function: Function
    strict: bool | None = None

    def model_post_init(self, _: object) -> None:
        if self.strict and not self.function.strict:
            raise ValueError("put `strict` inside `function`")


class Named(BaseModel):
    name: str


class NamedChoice(BaseModel):
    type: Literal["function"]
    function: Named


class SchemaFormat(BaseModel):
    definition: JsonSchema | None = Field(None, alias="schema")


class Format(SchemaFormat):
    type: Literal["text", "json_object", "json_schema"]

    def model_post_init(self, _: object) -> None:
        if self.type == "json_schema" and self.definition is None:
            raise ValueError("the type json_schema needs a schema")
        if self.type != "json_schema" and self.definition is not None:
            raise ValueError("a schema needs the type json_schema")

    def required_schema(self) -> Schema | None:
        return {"type": "object"} if self.type == "json_object" else self.definition


class NestedFormat(Format):
    json_schema: SchemaFormat | None = None

    def model_post_init(self, _: object) -> None:
        if self.definition is not None:
            raise ValueError("put `schema` inside `json_schema`, and use the type json_schema")
        self.definition = self.json_schema.definition if self.json_schema else None
        super().model_post_init(_)


def conversation(
    messages: list[dict[str, Any]],
    functions: Iterable[Function],
    variables: dict[str, Any] | None,
    choice: str | Named | None = None,
    parallel: bool | None = None,
    form: Format | None = None,
    effort: Effort | None = None,
) -> Conversation:
    tools, named = [function.tool() for function in functions], isinstance(choice, Named)
    must_call = tools if choice == "required" else []
    if isinstance(choice, Named):
        must_call = [tool for tool in tools if tool.name == choice.name]
    if choice not in (None, "auto", "none") and not must_call:
        raise ParameterError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    thinking = None if effort is None else effort != "none"
    return Conversation(
        messages,
        tools=[] if choice == "none" else tools,
        must_call=must_call,
        parallel_calls=parallel is not False and not named,
        schema=form.required_schema() if form else None,
        thinking=thinking,
        variables=({"reasoning_effort": effort} if thinking else {}) | (variables or {}),
    )


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
Tools = Annotated[Items[FunctionTool], Field(max_length=MOST_TOOLS)]


class ChatBody(ChoicesBody):
    neutral = {"modalities": ["text"], "verbosity": "medium"}
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: NestedFormat | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ParameterError("top_logprobs needs logprobs to be true.", "top_logprobs")
        choice = self.tool_choice
        prompt = conversation(
            [message.for_template() for message in self.messages],
            (tool.function for tool in self.tools or ()),
            self.chat_template_kwargs,
            choice.function if isinstance(choice, NamedChoice) else choice,
            self.parallel_tool_calls,
            self.response_format,
            self.reasoning_effort,
        )
        return self._request([prompt], logprobs=(self.top_logprobs or 0) if self.logprobs else None)


Ids = Items[StrictInt]
Several = Field(max_length=MOST_PROMPTS)


class CompletionBody(ChoicesBody):
    neutral = {"best_of": 1, "suffix": ""}
    prompt: str | Ids | Annotated[Items[str], Several] | Annotated[Items[Ids], Several]
    max_tokens: Annotated[StrictInt, Field(ge=0)] | None = 16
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
        functions = (tool.function for tool in self.tools or ())
        return conversation(messages, functions, self.chat_template_kwargs)


class DetokenizeBody(Body):
    tokens: Ids
