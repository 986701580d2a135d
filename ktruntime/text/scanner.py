"""Reads text that arrives in pieces.

Parsers are generators that yield whenever they need more text. So they read top to bottom, and
their result cannot depend on where the text was cut.
"""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]


class UnexpectedTextError(Exception):
    """The text is not what the format has here."""


class CutTextError(UnexpectedTextError):
    """The text has ended. What is left unread is at most the beginning of a marker."""


def find_first(text: str, markers: Iterable[str]) -> tuple[int, str | None]:
    """The first marker and its place; without one, the place from which one may still begin."""
    found, undecided = [], len(text)
    for marker in markers:
        if (at := text.find(marker)) >= 0:
            found.append((at, marker))
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= at < undecided and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if 0 <= at < undecided:
            undecided = at
    return min(found) if found else (undecided, None)


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # not yet read
        self.ended = False
        self.recorded: list[str] | None = None  # when a list, what is read is added to it
        self.found = ""  # the marker that ended the last copy, with the white space before it

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if self.recorded is not None:
            self.recorded.append(taken)
        return taken

    def copy_until(self, sink: Sink, *markers: str, trim: bool = False) -> Reading[str | None]:
        """Passes text on up to a marker, which it returns, or to the end.

        `trim` drops the white space before the marker.
        """
        try:
            return (yield from self.copy_value(sink, *markers, trim=trim))
        except CutTextError:
            sink(self.take(len(self.text)))
            return None

    def copy_value(self, sink: Sink, *markers: str, trim: bool = False) -> Reading[str]:
        """The same where a marker has to come, so that a cut one is not passed on."""
        while True:
            at, marker = find_first(self.text, markers)
            length = len(self.text[:at].rstrip()) if trim else at
            sink(self.take(length))
            if marker:
                self.found = self.take(at - length + len(marker))
                return marker
            if self.ended:
                raise CutTextError
            yield

    def read_until(self, *markers: str) -> Reading[tuple[str, str]]:
        parts: list[str] = []
        marker = yield from self.copy_value(parts.append, *markers)
        return "".join(parts), marker

    def peek(self, *markers: str, skip_space: bool = True) -> Reading[str | None]:
        """The marker that comes next, if any. Nothing is read."""
        while True:
            text = self.text.lstrip() if skip_space else self.text
            for marker in markers:
                if text.startswith(marker):
                    return marker
            if self.ended or not any(marker.startswith(text) for marker in markers):
                return None
            yield

    def accept(self, *markers: str, skip_space: bool = True) -> Reading[str | None]:
        marker = yield from self.peek(*markers, skip_space=skip_space)
        if marker:
            self.take(self.text.index(marker) + len(marker))
        return marker

    def expect(self, *markers: str) -> Reading[str]:
        marker = yield from self.accept(*markers)
        if marker is None:
            cut = any(wanted.startswith(self.text.lstrip()) for wanted in markers)
            raise CutTextError if cut else UnexpectedTextError
        return marker

    def skip_space(self) -> Reading[None]:
        while not self.text.strip() and not self.ended:
            yield
        self.take(len(self.text) - len(self.text.lstrip()))

    def copy_json(self, sink: Sink) -> Reading[None]:
        """Passes on one JSON object, array or string. A `<` outside strings ends a broken one."""
        yield from self.skip_space()
        if not self.text.startswith(("{", "[", '"')):
            raise UnexpectedTextError
        depth, quoted, escaped = 0, False, False
        while True:
            for at, character in enumerate(self.text):
                if escaped:
                    escaped = False
                elif character == '"':
                    quoted = not quoted
                elif quoted:
                    escaped = character == "\\"
                elif character in "<`":
                    sink(self.take(at))
                    return
                else:
                    depth += (character in "{[") - (character in "}]")
                if not depth and not quoted:
                    sink(self.take(at + 1))
                    return
            sink(self.take(len(self.text)))
            if self.ended:
                raise CutTextError
            yield
