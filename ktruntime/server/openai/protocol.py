"""The bodies of requests, with their limits. docs/api.md lists both."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    StringConstraints,
    model_validator,
)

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
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]
Stop = Annotated[str, StringConstraints(max_length=LONGEST_STOP)]
Alternatives = Annotated[StrictInt, Field(ge=0, le=MOST_LOGPROBS)]
Length = Annotated[StrictInt, Field(ge=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Body(BaseModel):
    """A parameter that is not declared is refused, unless it is null or changes nothing."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    neutral: ClassVar[dict[str, Any]] = {}
    model: str | None = None

    @model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in IGNORED and value is not None and value != self.neutral.get(name):
                raise ValueError(f"the parameter {name!r} is not supported")
        return self


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(Body):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=MOST_STOPS)] | None = None
    ignore_eos: bool | None = None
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

    @property
    def answers(self) -> int:
        return self.n or 1

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class Part(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _only_text(self) -> Self:
        if self.text is None and self.refusal is None:
            raise ValueError(f"only text is supported, and a part of type {self.type!r} has none")
        return self


Content = Items[Part] | str | None


def text_of(content: Content) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal or "" for part in content)
    return content or ""


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


class CalledFunction(BaseModel):
    name: str
    arguments: str = ""


class Call(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Thought(BaseModel):
    text: str | None = Field(None, validation_alias=AliasChoices("text", "summary", "thinking"))


class Turn(BaseModel):
    """Clients echo much that says nothing, so an unknown key is refused only if it may say more."""

    model_config = ConfigDict(extra="allow")
    unread: ClassVar[set[str]] = {"audio", "images", "function_call", "prefix", "partial", "tools"}
    content: Content = None
    name: str | None = None

    @model_validator(mode="after")
    def _refuse_unread(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if value and (key in self.unread or (key in MISNAMED_CONTENT and not self.content)):
                raise ValueError(f"the key {key!r} is not supported in a message")
        return self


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

    @model_validator(mode="after")
    def _only_the_assistant_acts(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self._reasoning()):
            raise ValueError("only an assistant message may have tool_calls or reasoning")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        others = self.model_dump(include={"name", "tool_calls", "tool_call_id"})
        others["reasoning_content"] = self._reasoning()
        given = {key: value for key, value in others.items() if value}
        return {"role": role, "content": paragraphs(text_of(self.content), self.refusal), **given}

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

    @model_validator(mode="after")
    def _has_parameters(self) -> Self:
        if self.misnamed and self.parameters is None:
            raise ValueError("a tool's schema is called `parameters`")
        return self

    def tool(self) -> Tool:
        shown = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        definition = {"type": "function", "function": shown}
        return Tool(self.name, self.parameters or {}, bool(self.strict), definition)


class FunctionTool(BaseModel):
    type: Literal["function"]
    function: Function
    strict: bool | None = None

    @model_validator(mode="after")
    def _strict_is_inside(self) -> Self:
        if self.strict and not self.function.strict:
            raise ValueError("put `strict` inside `function`")
        return self


class Named(BaseModel):
    name: str


class NamedChoice(BaseModel):
    type: Literal["function"]
    function: Named


class SchemaFormat(BaseModel):
    definition: JsonSchema | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None
    misplaced: Any = Field(None, alias="schema")

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        given = self.json_schema is not None and self.json_schema.definition is not None
        if self.misplaced is not None:
            raise ValueError("put `schema` inside `json_schema`, and use the type json_schema")
        if self.type == "json_schema" and not given:
            raise ValueError("the type json_schema needs a schema")
        if self.type != "json_schema" and given:
            raise ValueError("a schema needs the type json_schema")
        return self

    def required_schema(self) -> Schema | None:
        if self.type == "json_schema":
            return self.json_schema.definition if self.json_schema else None
        return {"type": "object"} if self.type == "json_object" else None


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
Tools = Annotated[Items[FunctionTool], Field(max_length=MOST_TOOLS)]


class ChatBody(GenerationBody):
    neutral = {"modalities": ["text"], "verbosity": "medium"}
    messages: Messages
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None


Ids = Items[StrictInt]
Several = Field(max_length=MOST_PROMPTS)


class CompletionBody(GenerationBody):
    neutral = {"best_of": 1, "suffix": ""}
    prompt: str | Ids | Annotated[Items[str], Several] | Annotated[Items[Ids], Several]
    max_tokens: Annotated[StrictInt, Field(ge=0)] | None = 16
    max_completion_tokens: Length | None = None
    echo: bool | None = None
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if several else [prompt]

    @property
    def answers(self) -> int:
        return super().answers * len(self.prompts)


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class DetokenizeBody(Body):
    tokens: Ids
