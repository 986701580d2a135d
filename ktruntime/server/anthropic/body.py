"""The body of /v1/messages, and its translation."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, Field, StrictInt

from ktruntime.common.errors import ParameterError
from ktruntime.engine.generation import GenerationRequest
from ktruntime.server import bodies
from ktruntime.server.anthropic.blocks import Message, System, template_parts
from ktruntime.server.bodies import Items, paragraphs
from ktruntime.server.writer import Json
from ktruntime.text import schemas
from ktruntime.text.schemas import as_json
from ktruntime.text.templates.template import Effort


class Tool(BaseModel):
    type: str | None = None
    name: bodies.Name
    description: str | None = None
    input_schema: bodies.JsonSchema | None = None
    input_examples: Items[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def model_post_init(self, _: object) -> None:
        if self.type not in (None, "custom"):
            raise ValueError(f"only Anthropic has the tool {self.type!r}, so leave it out")
        if self.input_schema is None:
            raise ValueError("a tool needs an input_schema")

    def tool(self) -> schemas.Tool:
        examples = (f"Example input: {as_json(one)}" for one in self.input_examples or ())
        about = paragraphs(self.description, *examples) or None
        fields = {"description": about, "parameters": self.input_schema, "strict": self.strict}
        function = bodies.Function.model_validate({"name": self.name} | fields)
        return replace(function.tool(), deferred=bool(self.defer_loading))


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_openai(self) -> str | bodies.Named:
        if self.type == "tool":
            return bodies.Named(name=self.name)
        return "required" if self.type == "any" else self.type


class OutputConfig(BaseModel):
    effort: Effort | None = None
    format: bodies.Format | None = None


class Edit(BaseModel):
    """Clearing only saves room, and would cost the prefix cache, so nothing is ever cleared."""

    type: str

    def model_post_init(self, _: object) -> None:
        if not self.type.startswith("clear_"):
            raise ValueError(f"this server edits no history, so drop {self.type!r}")


class ContextManagement(BaseModel):
    edits: Items[Edit] | None = None


class CountBody(bodies.Body):
    ignored = bodies.IGNORED | {"speed", "inference_geo", "diagnostics"}
    messages: Annotated[Items[Message], Field(min_length=1, max_length=bodies.MOST_MESSAGES)]
    system: System | None = None
    tools: Annotated[Items[Tool], Field(max_length=bodies.MOST_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: bodies.Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: bodies.Format | None = None  # the older place of `output_config.format`
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None

    def to_request(self) -> GenerationRequest:
        tools = [tool.tool() for tool in self.tools or ()]
        if tools and all(tool.deferred for tool in tools):
            raise ParameterError("At least one tool must be without defer_loading.", "tools")
        by_name = {tool.name: tool for tool in tools}
        messages = bodies.with_whole_turns(
            template_parts(self.system or [], self.messages, by_name)
        )
        choice, output = self.tool_choice or ToolChoice(type="auto"), self.output_config
        effort = {"reasoning_effort": output.effort} if output and output.effort else {}
        prompt = bodies.conversation(
            messages,
            tools,
            effort | (self.chat_template_kwargs or {}),  # here an effort switches nothing on
            choice.as_openai(),
            not choice.disable_parallel_tool_use,
            (output.format if output else None) or self.output_format,
            thinking=self.thinking.wish() if self.thinking else None,
            continues=bool(messages) and self._continues(messages[-1]),
        )
        return GenerationRequest([prompt])

    def _continues(self, last: Json) -> bool:
        """Clients also count histories that they would not send."""
        is_plain = last.keys() == {"role", "content"}
        return last["role"] == "assistant" and is_plain and len(self.messages) > 1


class MessagesBody(CountBody):
    max_tokens: bodies.Count  # 0 only fills the cache
    stream: bool | None = None
    stop_sequences: bodies.Stops | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: StrictInt | None = None

    def to_request(self) -> GenerationRequest:
        return replace(
            super().to_request(),
            max_tokens=self.max_tokens,
            sampling=self.model_dump(include={"temperature", "top_p", "top_k"}),
            stops=self.stop_sequences or [],
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def _continues(self, last: Json) -> bool:
        return last["role"] == "assistant"
