"""What the request bodies of all APIs share: limits, tools, and the way to a `Conversation`."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field, StrictInt

from ktruntime.common.errors import ParameterError
from ktruntime.text.chat import Conversation
from ktruntime.text.schemas import Schema, Tool
from ktruntime.text.templates.template import Effort

MOST_MESSAGES = 16_384
MOST_STOPS = 64
LONGEST_STOP = 1024
MOST_TOOLS = 512
DEEPEST_SCHEMA = 64

# These do not change the answer.
IGNORED = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "client_metadata"}
    | {"cache_prompt", "cache_control", "session_id"}
)


def _shallow(schema: Schema) -> Schema:
    level: list[Any] = [schema]
    for _ in range(DEEPEST_SCHEMA):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"a schema may be nested {DEEPEST_SCHEMA} levels deep")
    return schema


def _unlimited(count: object) -> object:
    return None if count == -1 else count  # llama.cpp's way to say that there is no limit


Item = TypeVar("Item")
# Only the first faulty item is described. A million would take a gigabyte.
Items = Annotated[list[Item], Field(fail_fast=True)]
JsonSchema = Annotated[Schema, AfterValidator(_shallow)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Stops = Annotated[Items[Stop], Field(max_length=MOST_STOPS)]
Length = Annotated[StrictInt, Field(ge=1)]
Count = Annotated[StrictInt, Field(ge=0)]
Limit = Annotated[Count | None, BeforeValidator(_unlimited)]
LengthLimit = Annotated[Length | None, BeforeValidator(_unlimited)]


class Body(BaseModel, extra="allow", allow_inf_nan=False):
    """A parameter that is not declared is refused, unless it is null or changes nothing."""

    ignored: ClassVar[frozenset[str]] = IGNORED
    neutral: ClassVar[dict[str, Any]] = {}
    model: str | None = None

    def model_post_init(self, _: object) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in self.ignored and value is not None and value != self.neutral.get(name):
                raise ValueError(f"the parameter {name!r} is not supported")


def first_given(*values: Item | None) -> Item | None:
    return next((value for value in values if value is not None), None)


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def template_message(role: str, content: str, **others: Any) -> dict[str, Any]:
    given = {key: value for key, value in others.items() if value}
    return {"role": "system" if role == "developer" else role, "content": content, **given}


def call_message(id: str, name: str, arguments: str) -> dict[str, Any]:
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return template_message("assistant", "", tool_calls=[call])


def with_whole_turns(parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The assistant's reasoning, text and calls may come apart, but are one message."""
    messages = []
    for role, run in groupby(parts, lambda part: part["role"]):
        adjacent = list(run)
        messages += [_one_turn(adjacent)] if role == "assistant" else adjacent
    return messages


def _one_turn(parts: list[dict[str, Any]]) -> dict[str, Any]:
    first, *others = [part["content"] for part in parts if part["content"]] or [""]
    return template_message(
        "assistant",
        # The text that follows a call may bring its own white space.
        first + "".join(text if text[0].isspace() else f"\n\n{text}" for text in others),
        name=next((part["name"] for part in reversed(parts) if "name" in part), None),
        tool_calls=[call for part in parts for call in part.get("tool_calls", ())],
        reasoning_content=paragraphs(*(part.get("reasoning_content") for part in parts)),
    )


def unseen(kind: str) -> str:
    """Stands for a part of a tool's result. Refusing it would end an agent's whole run."""
    return f"[The tool returned content of type {kind}, which you cannot see: you read only text.]"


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


class Named(BaseModel):
    name: str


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


class Thinking(BaseModel):
    """Anthropic's switch, which Z.ai, DeepSeek and Moonshot take too."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Limit = None

    def wish(self) -> bool | None:
        return None if self.type == "adaptive" else self.type == "enabled"


def conversation(
    messages: list[dict[str, Any]],
    tools: list[Tool],
    variables: dict[str, Any] | None,
    choice: str | Named | None = None,
    parallel: bool | None = None,
    form: Format | None = None,
    effort: Effort | None = None,
    thinking: bool | None = None,
    continues: bool = False,
) -> Conversation:
    must_call = tools if choice == "required" else []
    if isinstance(choice, Named):
        must_call = [tool for tool in tools if tool.name == choice.name]
    if choice not in (None, "auto", "none") and not must_call:
        raise ParameterError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    if thinking is None and effort is not None:
        thinking = effort != "none"
    depth = {"reasoning_effort": effort} if thinking and effort not in (None, "none") else {}
    return Conversation(
        messages,
        tools=tools,
        must_call=must_call,
        parallel_calls=parallel is not False and not isinstance(choice, Named),
        schema=form.required_schema() if form else None,
        thinking=thinking,
        variables=depth | (variables or {}),
        may_call=choice != "none",
        continues=continues,
    )
