"""The grammar of arguments that have bare keys, and strings between two of a `Dialect.quote`."""

from typing import Any

from ktruntime.text.argument_grammar import ARRAY_WORDS, OBJECT_WORDS, ArgumentGrammar
from ktruntime.text.parsing.json_repair import BARE_KEY
from ktruntime.text.schemas import Schema, as_json


class QuotedArguments(ArgumentGrammar):
    """The marker is the quote."""

    def _union(self, schema: Schema, words: set[str]) -> str | None:
        choices, kinds = schema.get("anyOf") if words == {"anyOf"} else None, schema.get("type")
        if isinstance(kinds, list) and words <= OBJECT_WORDS | ARRAY_WORDS:
            choices = [schema | {"type": one} for one in kinds]
        if not isinstance(choices, list) or not choices:
            return None
        return self.rule(" | ".join(map(self.value, choices)))

    def _string(self) -> str:
        return self.rule(f"{self.literal(self.marker)} {self.text_until(self.marker)}")

    def _enum(self, texts: list[str]) -> str | None:
        if any(self.marker in one for one in texts):
            return None
        return self.rule(" | ".join(self.literal(self.marker + one + self.marker) for one in texts))

    def _array(self, items: Schema, least: int, most: int | None) -> str:
        item, more = self.value(items), "" if most is None else most - 1
        rest = f'("," {item}){{{max(least - 1, 0)},{more}}}' if more != 0 else ""
        return self.rule(f'"[" ({item} {rest}){"" if least else "?"} "]"')

    def _properties(self, schema: Schema) -> Any:
        properties = schema.get("properties")
        return (
            {} if properties is None and schema.get("additionalProperties") is False else properties
        )

    def _object(self, properties: dict[str, Any], required: set[str]) -> str:
        """Keys are sorted, as the template writes them. Only those that are listed may appear."""
        rest, first = "", ""  # the members from some key on: after another, or as the first
        may_be_empty = True
        for key in sorted(properties, key=str.lower, reverse=True):
            written = (
                key if key and BARE_KEY.fullmatch(key) and key == key.strip() else as_json(key)
            )
            member = f"{as_json(written + ':')} {self.value(properties[key])}"
            optional = key not in required
            first = self.rule(f"{member} {rest}" + (f" | {first}" if optional and first else ""))
            rest = self.rule(f'("," {member}){"?" * optional} {rest}')
            may_be_empty &= optional
        return self.rule(f'"{{" {first}{"?" if first and may_be_empty else ""} "}}"')
