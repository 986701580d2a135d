"""What the grammars of arguments that are not JSON have in common.

llguidance compiles schemas only to JSON. So they spell out the usual shapes, and whatever else a
schema demands is written as JSON, which the parsers read just as well.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ktruntime.text.schemas import Schema, Tool

NOTES = frozenset({"title", "description", "default", "examples", "deprecated", "$comment"})
NOTES |= {"$schema", "$defs", "definitions"}
OBJECT_WORDS = frozenset({"type", "properties", "required", "additionalProperties"})
ARRAY_WORDS = frozenset({"type", "items", "minItems", "maxItems"})


@dataclass
class ArgumentGrammar(ABC):
    """Each method returns an expression. The functions are those of a `Grammar`."""

    marker: str  # which ends a string
    tool: Tool
    literal: Callable[[str], str]
    text_until: Callable[[str], str]
    rule: Callable[[str], str]
    json: Callable[[Schema, bool], str]
    _done: dict[int, tuple[Schema, str]] = field(default_factory=dict)  # kept, so ids stay unique

    def value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return self._as_json({} if schema else {"enum": []})
        if id(schema) not in self._done:
            self._done[id(schema)] = schema, ""
            self._done[id(schema)] = schema, self._spelled_out(schema) or self._as_json(schema)
        return self._done[id(schema)][1] or self._as_json(schema)  # inside itself, it has no name

    def _as_json(self, schema: Schema) -> str:
        return self.json(self.tool.embedding(schema), self.tool.strict)

    def _spelled_out(self, schema: Schema) -> str | None:
        words, kind = schema.keys() - NOTES, schema.get("type")
        if words == {"$ref"} and (target := self.tool.target(schema)):
            return self.value(target)
        if words == {"type"} and kind == "string":
            return self._string()
        if words - {"type"} == {"enum"} and kind in (None, "string"):
            texts = schema["enum"]
            listed = isinstance(texts, list) and all(isinstance(one, str) for one in texts)
            return self._enum(texts) if listed and texts else None
        if kind == "array" and words <= ARRAY_WORDS and isinstance(schema.get("items"), dict):
            least, most = schema.get("minItems", 0), schema.get("maxItems")
            return self._array(schema["items"], least, most) if _are_bounds(least, most) else None
        if kind == "object" and words <= OBJECT_WORDS:
            properties, required = self._properties(schema), schema.get("required", [])
            if not isinstance(properties, dict) or not isinstance(required, list):
                return None
            listed = all(isinstance(key, str) and key in properties for key in required)
            return self._object(properties, set(required)) if listed else None
        return self._union(schema, words)

    def _properties(self, schema: Schema) -> Any:
        return schema.get("properties")

    @abstractmethod
    def _string(self) -> str: ...

    @abstractmethod
    def _enum(self, texts: list[str]) -> str | None: ...

    @abstractmethod
    def _array(self, items: Schema, least: int, most: int | None) -> str: ...

    @abstractmethod
    def _object(self, properties: dict[str, Any], required: set[str]) -> str: ...

    @abstractmethod
    def _union(self, schema: Schema, words: set[str]) -> str | None: ...


def _are_bounds(least: object, most: object) -> bool:
    if type(least) is not int or least < 0:
        return False
    return most is None or (type(most) is int and most >= max(least, 1))
