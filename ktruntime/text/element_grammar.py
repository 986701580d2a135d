"""The grammar of arguments that are nested elements."""

from typing import Any

from ktruntime.text.argument_grammar import ARRAY_WORDS, OBJECT_WORDS, ArgumentGrammar
from ktruntime.text.schemas import ITEM, Schema, as_json

NULL = {"type": "null"}


class ElementArguments(ArgumentGrammar):
    """The marker is the tags' namespace. A value runs up to and includes the closing tag's."""

    def members(self, properties: dict[str, Any], required: set[str]) -> str:
        return " ".join(
            self._element(key, schema) + "?" * (key not in required)
            for key, schema in properties.items()
        )

    def any_element(self, key: str) -> str:
        """`key` is a pattern. That the two names agree is left to the parser."""
        text = self.text_until(self.marker)
        return self.rule(f'{self.literal(self.marker)} "<" {key} ">" {text} "</" {key} ">"')

    def _element(self, name: str, schema: Any) -> str:
        opening, closing = self._tag(f"<{name}>"), self._tag(f"</{name}>")
        content = self.value(schema if isinstance(schema, dict) else {})
        return self.rule(f"{self.literal(self.marker)} {opening} {content} {closing}")

    def _tag(self, tag: str) -> str:
        """A vocabulary may have it as a special token."""
        return f"({' | '.join(dict.fromkeys((as_json(tag), self.literal(tag))))})"

    def _ended(self, expression: str) -> str:
        return self.rule(f"{expression} {self.literal(self.marker)}")

    def _as_json(self, schema: Schema) -> str:
        return self._ended(super()._as_json(schema))

    def _union(self, schema: Schema, words: set[str]) -> str | None:
        if (other := _beside_null(schema, words)) is None:
            return None
        null = self._ended('"null"')
        return self.rule(f"{self.value(other)} | {null}")

    def _string(self) -> str:
        return self.rule(self.text_until(self.marker))

    def _enum(self, texts: list[str]) -> str | None:
        if not all(one and '"' not in one for one in texts):  # the parser would take quotes off
            return None
        return self._ended(f"({' | '.join(map(as_json, texts))})")

    def _array(self, items: Schema, least: int, most: int | None) -> str:
        return self._ended(f"{self._element(ITEM, items)}{{{least},{most or ''}}}")

    def _object(self, properties: dict[str, Any], required: set[str]) -> str:
        return self._ended(self.members(properties, required))


def _beside_null(schema: Schema, words: set[str]) -> Schema | None:
    """Other choices stay JSON: bare text would not show which of them it is."""
    choices, kinds = schema.get("anyOf"), schema.get("type")
    if words == {"anyOf"} and isinstance(choices, list) and len(choices) == 2 and NULL in choices:
        other = choices[1 - choices.index(NULL)]
        return other if isinstance(other, dict) else None
    plain = words <= OBJECT_WORDS | ARRAY_WORDS
    if plain and isinstance(kinds, list) and len(kinds) == 2 and "null" in kinds:
        return schema | {"type": kinds[1 - kinds.index("null")]}
    return None
