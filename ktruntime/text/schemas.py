"""Tools, and as much of JSON Schema as is needed to give their arguments types."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

Schema = dict[str, Any]
ITEM = "item"  # the name of an array's members, where arguments are nested elements
STRING_RULES = frozenset({"enum", "const", "pattern", "format", "minLength", "maxLength"})
TYPE_NAMES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
TYPE_NAMES |= {int: "number", float: "number"}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema = field(default_factory=dict)
    strict: bool = False
    definition: dict[str, Any] = field(default_factory=dict)  # as the template gets it
    deferred: bool = False  # only a message describes it, so that adding it spoils no cache

    @cached_property
    def root(self) -> Schema:
        """The schema of the arguments, behind a reference if that is all there is."""
        reference = self.parameters.get("$ref")
        target = _follow(self.parameters, reference) if isinstance(reference, str) else None
        rest = {key: value for key, value in self.parameters.items() if key != "$ref"}
        return target | rest if isinstance(target, dict) else self.parameters

    def target(self, schema: Schema) -> Schema | None:
        """What a part of the tool's schema refers to, if anything."""
        reference = schema.get("$ref")
        is_own = isinstance(reference, str) and reference.partition("/")[0] == "#"
        target = _follow(self.parameters, schema["$ref"]) if is_own else None
        return target if isinstance(target, dict) else None

    def embedding(self, schema: Schema) -> Schema:
        """A part of the tool's schema, with the whole one embedded if its `$ref`s need that."""

        def moved(value: Any, name: str = "") -> Any:
            if name == "$ref" and isinstance(value, str) and value.startswith("#"):
                return f"#/$defs/tool{value[1:]}"
            if isinstance(value, dict) and name != "const":
                return {inner: moved(item, inner) for inner, item in value.items()}
            return list(map(moved, value)) if isinstance(value, list) and name != "enum" else value

        if '"$ref"' not in as_json(schema):
            return schema
        whole = {name: value for name, value in self.parameters.items() if name != "$id"}
        return moved(schema) | {"$defs": {"tool": moved(whole)}}

    @property
    def properties(self) -> dict[str, Any]:
        properties = self.root.get("properties")
        return properties if isinstance(properties, dict) else {}

    @cached_property
    def required(self) -> set[str]:
        names = self.root.get("required")
        return {key for key in names if isinstance(key, str)} if isinstance(names, list) else set()


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class Parameter:
    """One argument of a tool, in a dialect that writes strings without quotes."""

    def __init__(self, tool: Tool, key: str | None, within: "Parameter | None" = None) -> None:
        """It may lie `within` another: in an object, or without a key, in an array."""
        self.types: set[str] = set()  # empty when the schema does not say
        restricted = False
        outer = within.schemas if within else [{"properties": tool.properties}]
        branches, seen = [_member(one, key) for one in outer], set()  # references may form a loop
        self.schemas: list[Schema] = []  # all that describe it
        for branch in branches:
            if not isinstance(branch, dict) or id(branch) in seen:
                continue
            seen.add(id(branch))
            self.schemas.append(branch)
            restricted |= not STRING_RULES.isdisjoint(branch)
            names = [name for name in _listed(branch.get("type")) if isinstance(name, str)]
            self.types |= {"number" if name == "integer" else name for name in names}
            constants = [branch["const"]] if "const" in branch else _listed(branch.get("enum"))
            self.types |= {TYPE_NAMES[type(value)] for value in constants}
            for word in ("anyOf", "oneOf", "allOf"):
                branches += _listed(branch.get(word))
            if isinstance(branch.get("$ref"), str):
                branches.append(_follow(tool.parameters, branch["$ref"]))
        self.free_text = not restricted and self.types - {"null"} == {"string"}
        self.allows_text = not self.types or "string" in self.types


def _member(schema: Schema, key: str | None) -> Any:
    if key is None:
        return schema.get("items")
    properties, others = schema.get("properties"), schema.get("additionalProperties")
    return properties.get(key, others) if isinstance(properties, dict) else others


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _follow(root: Schema, reference: str) -> object:
    target: object = root
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    return target
