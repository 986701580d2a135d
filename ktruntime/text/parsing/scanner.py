"""A backtracking scanner for text that is still being streamed.

Parsers are generators that yield whenever they need more text. So they read top to bottom, and
their result cannot depend on where the text was cut.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]
SLICE = 256  # characters; each step of reading copies what is left of one
SPACE = re.compile(r"[ \t\r\n]*")


class UnexpectedTextError(Exception):
    """The text is not what the format has here."""


class CutTextError(UnexpectedTextError):
    """The text has ended, perhaps inside a marker."""


class Scanner:
    def __init__(self) -> None:
        self.at = 0  # how much has been read
        self.text = ""  # the unread text, up to the end of some chunk
        self.ended = False
        self.cut = False  # by a limit, and not because the model ended its turn
        self._chunks: list[str] = []
        self._starts = [0]  # of each chunk, and of the one to come
        self._next = 0  # the chunk that follows `text`

    def feed(self, text: str) -> None:
        for start in range(0, len(text), SLICE):
            self._chunks.append(text[start : start + SLICE])
            self._starts.append(self._starts[-1] + len(self._chunks[-1]))

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.at += len(taken)
        return taken

    def back_to(self, at: int) -> None:
        if at < self.at:
            chunk = bisect_right(self._starts, at) - 1
            self.at, self._next = at, chunk + 1
            self.text = self._chunks[chunk][at - self._starts[chunk] :]

    def since(self, at: int) -> str:
        chunk = bisect_right(self._starts, at) - 1
        start = self._starts[chunk]
        return "".join(self._chunks[chunk : self._next])[at - start : self.at - start]

    def has(self, count: int) -> Reading[bool]:
        """Waits until `text` is that long, or there is no more."""
        while len(self.text) < count:
            if self._next < len(self._chunks):
                self.text += self._chunks[self._next]
                self._next += 1
            elif self.ended:
                return False
            else:
                yield
        return True

    def copy_run(self, sink: Sink, characters: re.Pattern[str]) -> Reading[None]:
        """Passes text on while it is of the pattern, which has the form `[...]*`."""
        while self.text or (yield from self.has(1)):
            run = characters.match(self.text)
            if run and run.end():
                sink(self.take(run.end()))
            if self.text:
                return

    def read_run(self, characters: re.Pattern[str] = SPACE) -> Reading[str]:
        run = characters.match(self.text)
        if run and run.end() < len(self.text):  # as nearly always, it ends in the text at hand
            return self.take(run.end())
        parts: list[str] = []
        yield from self.copy_run(parts.append, characters)
        return "".join(parts)

    def copy_until(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Passes text on up to a marker, which it leaves unread, or to the end."""
        plain = _before_any(markers)
        while True:
            yield from self.copy_run(sink, plain)
            if not self.text:
                return None
            if marker := (yield from self.here(*markers)):
                return marker
            sink(self.take(1))

    def here(self, *markers: str) -> Reading[str | None]:
        """The longest marker that begins at this very place. Nothing is read."""
        more = self.text or (yield from self.has(1))
        while more and _may_grow(self.text, markers):
            more = yield from self.has(len(self.text) + 1)
            if not more and not self.text.startswith(markers):
                raise CutTextError
        if not self.text.startswith(markers):
            return None
        return max(filter(self.text.startswith, markers), key=len)

    def accept(self, *markers: str) -> Reading[str | None]:
        """Reads a marker, if one is next after any white space."""
        start = self.at
        yield from self.read_run()
        if marker := (yield from self.here(*markers)):
            self.take(len(marker))
        else:
            self.back_to(start)
        return marker

    def accept_all(self, *markers: str) -> Reading[list[str]]:
        found = []
        while marker := (yield from self.accept(*markers)):
            found.append(marker)
        return found

    def look_ahead(self, reading: Reading[Result]) -> Reading[Result]:
        """Runs a parser, and then goes back to where it began."""
        start = self.at
        result = yield from reading
        self.back_to(start)
        return result

    def peek(self, *markers: str) -> Reading[str | None]:
        return self.look_ahead(self.accept(*markers))

    def at_end(self) -> Reading[bool]:
        """Whether only white space is left."""
        start = self.at
        yield from self.read_run()
        nothing = not self.text
        self.back_to(start)
        return nothing

    def turn_ends(self) -> Reading[bool]:
        return (yield from self.at_end()) and not self.cut

    def require(self, condition: object) -> Reading[None]:
        if not condition:
            raise CutTextError if (yield from self.at_end()) else UnexpectedTextError


@lru_cache(256)
def _before_any(markers: tuple[str, ...]) -> re.Pattern[str]:
    """A run of characters with which no marker begins."""
    firsts = re.escape("".join(sorted({marker[0] for marker in markers})))
    return re.compile(f"[^{firsts}]*" if markers else "(?s:.*)")


def _may_grow(text: str, markers: tuple[str, ...]) -> bool:
    """Whether more text could make it a marker, or a longer one."""
    return any(one.startswith(text) and one != text for one in markers)
