"""The little of JSON Schema that is needed to give tool arguments their types."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic_core import from_json

from ktruntime.text.parsing.json_repair import PYTHON_WORDS, mended

Schema = dict[str, Any]
STRING_RULES = frozenset({"enum", "const", "pattern", "format", "minLength", "maxLength"})
TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema = field(default_factory=dict)
    strict: bool = False
    definition: dict[str, Any] = field(default_factory=dict)  # as the template gets it

    @cached_property
    def root(self) -> Schema:
        """The schema of the arguments, behind a reference if that is all there is."""
        reference = self.parameters.get("$ref")
        target = _follow(self.parameters, reference) if isinstance(reference, str) else None
        rest = {key: value for key, value in self.parameters.items() if key != "$ref"}
        return target | rest if isinstance(target, dict) else self.parameters

    def standalone(self, key: str) -> Schema:
        """One argument's schema, with its references still leading into the whole."""

        def moved(value: Any, name: str = "") -> Any:
            if name == "$ref" and isinstance(value, str) and value.startswith("#"):
                return f"#/$defs/tool{value[1:]}"
            if isinstance(value, dict) and name != "const":
                return {inner: moved(item, inner) for inner, item in value.items()}
            return list(map(moved, value)) if isinstance(value, list) and name != "enum" else value

        schema = self.properties[key] if isinstance(self.properties[key], dict) else {}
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

    def __init__(self, tool: Tool, key: str) -> None:
        self.types: set[str] = set()  # empty when the schema does not say
        restricted = False
        branches, seen = [tool.properties.get(key)], set()  # references may form a loop
        for branch in branches:
            if not isinstance(branch, dict) or id(branch) in seen:
                continue
            seen.add(id(branch))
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

    def allows_text(self) -> bool:
        return not self.types or "string" in self.types

    def to_json(self, text: str, marked_as_json: bool = False) -> str:
        source = PYTHON_WORDS.get(text.strip(), text)
        if not self.allows_text() or (marked_as_json and not self.types):
            source = mended(text) or text
        try:
            value = from_json(source, allow_inf_nan=False)
            encoded = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except ValueError:
            return as_json(text)
        if isinstance(value, str):  # a grammar quotes the strings that have rules
            return as_json(text) if self.free_text and not marked_as_json else encoded
        fits = "string" not in self.types or TYPE_NAMES[type(value)] in self.types
        return encoded if fits else as_json(text)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _follow(root: Schema, reference: str) -> object:
    target: object = root
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    return target
