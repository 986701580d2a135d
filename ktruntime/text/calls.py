"""What the tool-call dialects share: how one is described, and the steps of reading a call."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from ktruntime.text.scanner import CutTextError, Reading, Scanner, UnexpectedTextError
from ktruntime.text.schemas import Parameter, Tool, as_json

Kind = Literal["reasoning", "content", "call", "arguments"]
SCALAR_PARTS = ("true", "false", "null", *"0123456789+-.eE")


class Piece(NamedTuple):
    """A part of an answer. A "call" holds a tool's name; "arguments" belong to the last call."""

    kind: Kind
    text: str
    id: str = ""


@dataclass(frozen=True)
class Tags:
    """Arguments written one by one: `before` with KEY filled in, the value, then `after`."""

    before: str
    after: str
    before_json: str | None = None  # where a value that is not a string is marked as such


@dataclass(frozen=True)
class Dialect:
    """Calls are written as `opening`, then each call with `separator` between, then `closing`.

    A call is `head` with NAME and INDEX filled in, its arguments, and `tail`.
    """

    name: str
    signs: tuple[str, ...]  # a chat template that has all of these speaks the dialect
    triggers: tuple[str, ...]  # each of these ends the content and hands over to `read`
    read: Callable[["CallReader"], Reading[None]]
    head: str
    tail: str
    opening: str = ""
    separator: str = ""
    closing: str = ""
    tags: Tags | None = None  # without them, the arguments are one JSON object

    def head_for(self, name: str, index: int | str) -> str:
        return self.head.replace("INDEX", str(index)).replace("NAME", name)

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        written = (
            self.head_for(name, index) + self._write_arguments(arguments) + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return self.opening + self.separator.join(written) + self.closing

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if (tags := self.tags) is None:
            return as_json(arguments)
        return "".join(
            tags.before.replace("KEY", key) + value + tags.after
            if isinstance(value, str)
            else (tags.before_json or tags.before).replace("KEY", key) + as_json(value) + tags.after
            for key, value in arguments.items()
        )


class CallReader(Scanner):
    def __init__(self, tools: list[Tool]) -> None:
        super().__init__()
        self.pieces: list[Piece] = []
        self._tools = {tool.name: tool for tool in tools}
        self._tool = Tool("")
        self._has_arguments = False

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.pieces.append(Piece(kind, text))

    def arguments(self, text: str) -> None:
        self.emit("arguments", text)

    def begin_call(self, name: str, id: str = "") -> None:
        name = name.strip()
        if not name or any(character.isspace() for character in name):
            raise UnexpectedTextError
        self.pieces.append(Piece("call", name, id or f"call_{secrets.token_hex(12)}"))
        self._tool, self._has_arguments = self._tools.get(name, Tool(name)), False
        self.recorded = None  # the text has become a call, so it will not be needed as content

    def end_call(self) -> None:
        """Whatever is read from here on is recorded, in case it turns out not to be a call."""
        self.recorded = []

    def json_arguments(self, end: str) -> Reading[None]:
        """A JSON object, or nothing at all, and then `end`."""
        if (yield from self.peek("{")):
            yield from self.copy_json(self.arguments)
            yield from self.read_until(end)
        else:
            text, _ = yield from self.read_until(end)
            self.arguments(text.strip().strip("`").strip() or "{}")
        self.end_call()

    def json_call(self) -> Reading[None]:
        """`{"name": ..., "arguments": ...}`, in either order."""
        yield from self.expect("{")
        named, unsent = False, "{}"
        while True:
            key = yield from self._json_text()
            yield from self.expect(":")
            if key == "name" and not named:
                self.begin_call((yield from self._json_text()))
                named = True
            elif key not in ("arguments", "parameters"):
                yield from self._skip_json()
            elif named and (yield from self.peek("{")):
                yield from self.copy_json(self.arguments)
                unsent = ""
            else:
                unsent = (yield from self._json_text()) or "{}"
            if not (yield from self.accept(",")):
                break
        if not named:
            raise UnexpectedTextError
        if unsent != "{}" or (yield from self.peek("}")):  # a cut call gets no invented arguments
            self.arguments(unsent)
        yield from self.expect("}")
        self.end_call()

    def tagged_argument(self, key: str, *ends: str, is_text: bool | None = None) -> Reading[None]:
        """One value up to any of `ends`, typed by `is_text` or else by the tool's schema."""
        parameter = Parameter(self._tool if is_text is None else Tool(""), key)
        self.arguments((", " if self._has_arguments else "{") + as_json(key) + ": ")
        self._has_arguments = True
        if is_text or (parameter.free_text and "null" not in parameter.types):
            self.arguments('"')
            yield from self.copy_value(self._escaped, *ends)
            self.arguments('"')
            return
        parts: list[str] = []
        try:
            yield from self.copy_value(parts.append, *ends)
        except CutTextError:
            self.arguments("".join(parts))
            raise
        self.arguments(parameter.to_json("".join(parts)))

    def end_tagged_call(self) -> None:
        self.arguments("}" if self._has_arguments else "{}")
        self.end_call()

    def _escaped(self, text: str) -> None:
        self.arguments(as_json(text)[1:-1])

    def _skip_json(self) -> Reading[None]:
        if not (yield from self.peek(*SCALAR_PARTS)):
            yield from self._json_text()
        while (yield from self.accept(*SCALAR_PARTS)):
            pass

    def _json_text(self) -> Reading[str]:
        """A string's contents, another value's source, or nothing for null."""
        if (yield from self.accept("null")):
            return ""
        parts: list[str] = []
        yield from self.copy_json(parts.append)
        source = "".join(parts)
        try:
            return from_json(source) if source.startswith('"') else source
        except ValueError:
            raise UnexpectedTextError from None
