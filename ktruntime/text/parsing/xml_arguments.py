"""Converts XML-style tool arguments to JSON while they are streamed.

Nothing in a value is escaped, and models forget to close one. So whether a marker in a value is
markup or text is decided by what follows it, and by the keys that the tool has.
"""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from pydantic_core import from_json

from ktruntime.text.dialects.dialect import Dialect
from ktruntime.text.parsing.json_repair import QUOTES, repair_json
from ktruntime.text.parsing.scanner import CutTextError, Reading, Scanner, Sink, UnexpectedTextError
from ktruntime.text.parsing.values import Value
from ktruntime.text.schemas import Parameter, Tool, as_json

NAME = re.compile(r"""[^\s<>"'`{]*""")
GARBLE = re.compile(r"[\w/]*")  # what models add to a closing tag
QUOTING = " \t\"'`("  # what stands before a tag that is only mentioned
WRAPPERS = ("arguments", "input")


class Key(NamedTuple):
    name: str
    is_text: bool | None  # where the tag says so


class XmlReader(Scanner):
    """Reads the tags of a dialect. `CallReader` adds the calls around them."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self.markers = dialect.markers
        end_value = dialect.tags.after if dialect.tags else ""
        self._end_value, self._on_own_lines = end_value.strip(), end_value.startswith("\n")
        self._tool = Tool("")  # of the call that is being read

    def read_name(self) -> Reading[tuple[str, list[str]]]:
        """A word, and the markers after it."""
        start = self.at
        yield from self.accept(*QUOTES)
        yield from self.read_run()
        if not (word := (yield from self.read_run(NAME))):
            self.back_to(start)
            return "", []
        return word, (yield from self.accept_all(*self.markers.after_name))

    def call_is_next(self) -> Reading[bool]:
        start, markers = self.at, self.markers
        opened = yield from self.accept(*markers.opens)
        found = (
            ((yield from self.accept(*markers.calls)) or opened)
            and (yield from self.read_name())[0]
            and (yield from self.peek(*markers.keys, *markers.end_calls))
        )
        self.back_to(start)
        return bool(found)

    def copy_arguments(self, sink: Sink) -> Reading[str]:
        """Passes the arguments on as JSON but for the last brace, which it returns."""
        self._given: dict[str, str] = {}
        self._has_loose_tags = False  # in a value, so that it may have swallowed an argument
        markers, tool = self.markers, self._tool
        while key := (yield from self._key()):
            while (yield from self.next_key(marked=True)) == key.name:  # a doubled tag
                yield from self._key()
            yield from self._argument(key, sink)
        if not (yield from self.peek(*markers.ends, *markers.starts)):
            complete = tool.properties and tool.properties.keys() <= self._given.keys()
            yield from self.require(complete and (yield from self.turn_ends()))
        if self._has_loose_tags and not tool.required <= self._given.keys():
            raise UnexpectedTextError
        return "}"

    def _argument(self, key: Key, sink: Sink) -> Reading[None]:
        parameter, properties = Parameter(self._tool, key.name), self._tool.properties
        opening = ", " if self._given else "{"
        wraps = key.name in WRAPPERS and properties and key.name not in properties
        if key.name not in self._given and not wraps:
            sink(f"{opening}{as_json(key.name)}: ")
            self._given[key.name] = ""
            value = Value(parameter, key.is_text, sink)
            try:
                yield from self._copy_value(value)
            except UnexpectedTextError:
                value.abandon()
                raise
            self._given[key.name] = value.text
            return
        parts: list[str] = []
        value = Value(parameter, key.is_text, parts.append)
        try:
            yield from self._copy_value(value)
        except CutTextError:
            raise UnexpectedTextError from None  # so that its text is kept
        if key.name in self._given:
            if value.text != self._given[key.name]:
                raise UnexpectedTextError
        elif inner := self._unwrapped(value.text):
            sink(opening + as_json(inner)[1:-1])
            self._given |= dict.fromkeys(inner, "")
        else:
            sink(f"{opening}{as_json(key.name)}: {''.join(parts)}")
            self._given[key.name] = value.text

    def _unwrapped(self, text: str) -> dict[str, object]:
        """DeepSeek sometimes writes all arguments as one that the tool does not have."""
        with suppress(ValueError):
            inner = from_json(repair_json(text) or text)
            json.dumps(inner, allow_nan=False)  # raises for a number that JSON cannot hold
            if isinstance(inner, dict) and all(map(self._is_expected, inner)):
                return inner
        return {}

    def _copy_value(self, value: Value) -> Reading[None]:
        markers = self.markers
        openers = tuple(end.replace("/", "") + sign for end in markers.end_values for sign in " =>")
        watched = (*markers.end_values, *markers.keys, *markers.ends, *markers.calls, *openers)
        as_block = bool(self._on_own_lines and (yield from self.here("\n")) and self.take(1))
        # The tags that the value itself has opened, and whether it went past an unmatched end tag.
        opened, overrun = 0, False
        while True:
            marker = yield from self.copy_until(value.add, *watched)
            if marker is None:
                raise CutTextError
            start = self.at
            if marker in markers.end_values:
                exact = yield from self._end_tag(value.last)
                if (yield from self._closes(exact, opened, as_block)):
                    self._has_loose_tags |= opened > 0
                    value.finish(self._on_own_lines)
                    return
                overrun |= exact and not opened
                self._has_loose_tags |= overrun
                opened = max(0, opened - 1)
            elif (yield from self._ends_unclosed(marker, value.last, as_block)):
                if overrun:
                    raise UnexpectedTextError
                value.finish(1 if "\n" in value.text else 2)
                return
            elif marker in markers.calls and (yield from self.call_is_next()):
                with suppress(CutTextError):  # a whole call, quoted in the value
                    yield from self.copy_until(len, *markers.ends)
                    yield from self.accept_all(*markers.ends)
            elif self.at == start:
                yield from self.accept(marker)
                opened += marker.startswith(openers)
            value.add(self.since(start))

    def _end_tag(self, before: str) -> Reading[bool]:
        """Reads a closing tag, and says whether it is spelt and placed as the format has it."""
        before = (before + (yield from self.read_run()))[-1:]
        start = self.at
        yield from self.accept(*self.markers.end_values)
        yield from self.read_run(GARBLE)
        if not (yield from self.has(1)):
            raise CutTextError
        if (yield from self.here(">")):
            self.take(1)
        well_placed = before == "\n" or not self._on_own_lines
        return well_placed and self.since(start) == self._end_value

    def _closes(self, exact: bool, opened: int, as_block: bool) -> Reading[bool]:
        """Whether the closing tag just read ends the value. If not, what has been read is text."""
        markers = self.markers
        while (yield from self.peek(*markers.end_values)):
            start = self.at
            if ((yield from self._end_tag(">")) and not exact) or opened:
                self.back_to(start)
                return False
        likely = not opened and (exact or not as_block)
        if key := (yield from self.next_key()):
            return likely or self._is_expected(key)
        if (yield from self.peek(*markers.ends)):
            return (exact and not opened) or (yield from self._call_ends(closed=True))
        return likely and ((yield from self.at_end()) or (yield from self.call_is_next()))

    def _ends_unclosed(self, marker: str, before: str, as_block: bool) -> Reading[bool]:
        if marker in self.markers.ends:
            return (yield from self._call_ends(closed=False))
        if marker in self.markers.keys and (before == "\n" if as_block else before not in QUOTING):
            return bool(key := (yield from self.next_key())) and self._is_expected(key)
        return False

    def _call_ends(self, closed: bool) -> Reading[bool]:
        """Whether the ending markers that are next are meant. If not, what it reads is text."""
        start, markers = self.at, self.markers
        found = yield from self.accept_all(*markers.ends)
        meant = (yield from self.turn_ends()) or (yield from self.call_is_next())
        outermost = found[-1] in (markers.closes or markers.end_calls)
        apart = len(found) > 1 or (yield from self.here("\n"))
        if not meant and (closed or (outermost and apart)):
            meant = not (yield from self._is_closed_later())
        if meant:
            self.back_to(start)
        return meant

    def _is_closed_later(self) -> Reading[bool]:
        markers = self.markers
        watched = (*markers.end_values, *markers.keys, *markers.calls)
        with suppress(CutTextError):
            while marker := (yield from self.copy_until(len, *watched)):
                if marker in markers.end_values:
                    return True
                if (yield from self.next_key()) or (yield from self.call_is_next()):
                    return False
                yield from self.accept(marker)
        return self.cut

    def _is_expected(self, name: str) -> bool:
        properties = self._tool.properties
        return name not in self._given and (name in properties or not properties)

    def next_key(self, marked: bool = False) -> Reading[str]:
        """The name of the argument that follows, if one does. Nothing is read."""
        if marked and not (yield from self.peek(*self.markers.keys)):
            return ""
        key = yield from self.look_ahead(self._key())
        return key.name if key else ""

    def _key(self) -> Reading[Key | None]:
        """One of its markers may be missing if the tool has such a key."""
        start, markers = self.at, self.markers
        marked = yield from self.accept(*markers.keys)
        yield from self.accept(*markers.keys)
        yield from self.read_run()
        parts: list[str] = []
        end = yield from self.copy_until(parts.append, "<", "\n", *markers.end_keys)
        if marked and end is None:
            raise CutTextError
        tag = "".join(parts).strip()
        declared = self._tool.properties
        name = tag if tag in declared else tag.lstrip("\"'").partition('"')[0].rstrip("'")
        closed = end in markers.end_keys
        if not (name and marked and closed) and not (name in declared and (marked or closed)):
            self.back_to(start)
            return None
        self.take(len(end or "") if closed else 0)
        values = yield from self.accept_all(*markers.values)
        lacks_marker = markers.values and markers.values[0] not in (end, *values)
        if lacks_marker and (yield from self.here("\n")):
            self.take(1)  # it stood before the missing marker
        says = re.search(r"""\sstring=["']?(true|false)""", tag, re.IGNORECASE)
        return Key(name, says[1].lower() == "true" if says else None)
