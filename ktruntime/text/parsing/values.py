"""Converts one argument that is written without quotes to JSON."""

import json
import re

from pydantic_core import from_json

from ktruntime.text.parsing.json_repair import PYTHON_WORDS, JsonStream, repair_json
from ktruntime.text.parsing.scanner import Sink, UnexpectedTextError
from ktruntime.text.schemas import TYPE_NAMES, Parameter, as_json

LONGEST_HELD = 16  # characters of a value, after which its type is decided
MAY_BE_JSON = re.compile(r"""[\[{"']|([-+.\deE]+|(?i:true|false|null|none))\s*$""")


class Value:
    """It is streamed as soon as the schema and its start show its type."""

    def __init__(self, parameter: Parameter, is_text: bool | None, sink: Sink) -> None:
        self._parameter, self._is_text, self._sink = parameter, is_text, sink
        self._parts: list[str] = []
        self._start = ""
        self._newlines = 0  # those at the end may belong to the markup
        self._streaming = False  # as a string
        self._json: JsonStream | None = None
        self.last = "\n"  # character
        only_text = parameter.free_text and "null" not in parameter.types
        if only_text if is_text is None else is_text and parameter.allows_text:
            self._stream()

    @property
    def text(self) -> str:
        return "".join(self._parts)

    @property
    def _must_be_json(self) -> bool:
        parameter = self._parameter
        return not parameter.allows_text or (self._is_text is False and not parameter.types)

    def add(self, text: str) -> None:
        self.last = text[-1:] or self.last
        if body := text.rstrip("\n"):
            self._keep("\n" * self._newlines + body)
            self._newlines = 0
        self._newlines += len(text) - len(body)

    def finish(self, markup_newlines: int) -> None:
        self._keep("\n" * (self._newlines - markup_newlines))
        if not self._json:
            self._sink('"' if self._streaming else self._as_json())
        elif not self._json.end():
            raise UnexpectedTextError

    def abandon(self) -> None:
        if self._json:
            self._json.end()
        elif not self._streaming:
            self._sink(self.text if not self._parameter.free_text else as_json(self.text)[:-1])

    def _as_json(self) -> str:
        """The schema decides whether text such as `42` is a number or a string."""
        text, parameter, marked_as_json = self.text, self._parameter, self._is_text is False
        source = PYTHON_WORDS.get(text.strip(), text)
        if self._must_be_json:
            source = repair_json(text) or text
        try:
            value = from_json(source, allow_inf_nan=False)
            encoded = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except ValueError:
            return as_json(text)
        if isinstance(value, str):  # a grammar quotes the strings that have rules
            return as_json(text) if parameter.free_text and not marked_as_json else encoded
        fits = "string" not in parameter.types or TYPE_NAMES[type(value)] in parameter.types
        return encoded if fits else as_json(text)

    def _keep(self, text: str) -> None:
        if not text:
            return
        self._parts.append(text)
        if self._streaming:
            self._sink(as_json(text)[1:-1])
        elif self._json:
            self._json.add(text)
        elif len(self._start) <= LONGEST_HELD:
            self._start = (self._start + text).lstrip()[: LONGEST_HELD + 1]
            if len(self._start) > LONGEST_HELD:
                self._decide(self._start)

    def _decide(self, start: str) -> None:
        """What could still become either a string or another type is held to its end."""
        parameter, bracket = self._parameter, start[0] in "[{"
        if bracket and self._must_be_json:
            self._json = JsonStream(self._sink)
            self._json.add(self.text)
        elif parameter.free_text:
            if not (self._is_text is False and start[0] == '"'):
                self._stream()
        elif not MAY_BE_JSON.match(start) or (bracket and parameter.types - {"null"} == {"string"}):
            self._stream()

    def _stream(self) -> None:
        self._streaming = True
        self._sink(as_json(self.text)[:-1])
