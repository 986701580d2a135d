"""Converts arguments that are nested elements to JSON while they are streamed.

Every tag begins with a token of its own, so none is text. An array's members are named `item`.
"""

from dataclasses import dataclass

from ktruntime.text.parsing.scanner import CutTextError, Reading, Sink, UnexpectedTextError
from ktruntime.text.parsing.values import Value
from ktruntime.text.parsing.xml_arguments import XmlReader
from ktruntime.text.schemas import ITEM, Parameter, Tool, as_json

DEEPEST = 32
EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}  # the first allowed wins


@dataclass
class ElementReader:
    reader: XmlReader
    namespace: str
    tool: Tool

    def next_name(self) -> Reading[str]:
        """Of the element that follows, if one does. Nothing is read."""
        return self.reader.look_ahead(self._opening())

    def copy_arguments(self, sink: Sink) -> Reading[str]:
        """Passes the arguments on as JSON but for the last brace, which it returns."""
        yield from self._members(None, sink, 0)
        yield from self.reader.require((yield from self.reader.peek(*self.reader.markers.ends)))
        return "}"

    def _opening(self) -> Reading[str]:
        reader, parts = self.reader, list[str]()
        start = reader.at
        if not (yield from reader.peek(f"{self.namespace}</", *reader.markers.calls)) and (
            yield from reader.accept(f"{self.namespace}<")
        ):
            end = yield from reader.copy_until(parts.append, ">", "\n", self.namespace)
            if end is None:
                raise CutTextError
            if end == ">" and parts:
                reader.take(1)
                return "".join(parts)
        reader.back_to(start)
        return ""

    def _members(self, within: Parameter | None, sink: Sink, depth: int) -> Reading[None]:
        given: set[str] = set()
        while name := (yield from self._opening()):
            if name in given:
                raise UnexpectedTextError
            sink(f"{', ' if given else '{'}{as_json(name)}: ")
            given.add(name)
            yield from self._content(name, Parameter(self.tool, name, within), sink, depth)

    def _items(self, within: Parameter, sink: Sink, depth: int) -> Reading[None]:
        parameter, before = Parameter(self.tool, None, within), "["
        while name := (yield from self._opening()):
            if name != ITEM:
                raise UnexpectedTextError
            sink(before)
            yield from self._content(name, parameter, sink, depth)
            before = ", "

    def _content(self, name: str, parameter: Parameter, sink: Sink, depth: int) -> Reading[None]:
        """With the closing tag. Any other tag in its place makes the call unclear."""
        reader, closing = self.reader, f"{self.namespace}</{name}>"
        if first := (yield from self.next_name()):
            if depth == DEEPEST:
                raise UnexpectedTextError
            types = parameter.types
            is_array = first == ITEM and ("array" in types or "object" not in types)
            yield from (self._items if is_array else self._members)(parameter, sink, depth + 1)
            yield from reader.require((yield from reader.accept(closing)))
            sink("]" if is_array else "}")
            return
        peek = reader.here if parameter.allows_text else reader.peek
        if (yield from peek(closing)):
            sink(next((text for kind, text in EMPTY.items() if kind in parameter.types), '""'))
            yield from reader.accept(closing)
            return
        value = Value(parameter, None, sink)
        try:
            yield from reader.copy_until(value.add, f"{self.namespace}<")
            yield from reader.require((yield from reader.accept(closing)))
        except UnexpectedTextError:
            value.abandon()
            raise
        value.finish(0)
