"""One channel of an answer, its reasoning or its content: finds the tool calls in its prose.

A call in the reasoning or in Markdown code may be only a draft or an example. It is held back,
and counts only if the model ends its turn with it.
"""

from contextlib import suppress

from ktruntime.text.dialects.dialect import Dialect
from ktruntime.text.parsing.pieces import Kind, Piece
from ktruntime.text.parsing.scanner import CutTextError, Reading, UnexpectedTextError
from ktruntime.text.parsing.tool_calls import CallReader
from ktruntime.text.schemas import Tool

FENCE, TICK = "```", "`"


class Channel:
    def __init__(
        self, kind: Kind, dialect: Dialect | None, tools: list[Tool], constrained: bool
    ) -> None:
        self._kind = kind
        self._reader = reader = CallReader(dialect, tools) if dialect and tools else None
        self.pieces, self.calls = (reader.pieces, reader.calls) if reader else ([], {})
        self.has_stray_call = False  # the remains of a call that could not be read
        forms = dialect.markers.unmarked if dialect and not constrained else ()
        self._unmarked = {form.replace("NAME", one.name) for form in forms for one in tools} - {""}
        self._reading = self._read(reader) if reader else None
        self._space: list[str] = []  # held back, because none belongs before a call
        self._last = ""  # the last character of prose
        self._code = ""  # the fence or tick that is open
        self._quoted_call = False  # in that code
        self._after_call = False

    def add(self, text: str) -> None:
        if self._reader and self._reading:
            self._reader.feed(text)
            next(self._reading, None)
        elif self._kind == "content":
            self.pieces.append(Piece("content", text))
        else:
            self._emit(text)

    def end(self, cut: bool, trim: bool = False) -> None:
        """`cut` says that the model did not end its turn here."""
        if self._reader:
            self._reader.ended, self._reader.cut = True, cut
            self.add("")
        if self._space and not (trim or self._after_call):
            self.pieces.append(Piece(self._kind, "".join(self._space)))

    def _read(self, reader: CallReader) -> Reading[None]:
        markers = reader.markers
        watched = (*markers.starts, *markers.end_calls, FENCE, TICK, "\n")
        marker: str | None = "\n"
        with suppress(CutTextError):
            while marker:
                if marker == "\n" and (yield from reader.here(*self._unmarked)):
                    yield from self._draft(reader, unmarked=True)
                marker = yield from reader.copy_until(self._emit, *watched)
                if marker in markers.starts and (self._code or self._kind == "reasoning"):
                    yield from self._draft(reader)
                elif marker in markers.starts:
                    yield from self._calls(reader)
                elif marker in markers.end_calls:
                    yield from self._stray_end(reader)
                elif marker:
                    self._follow_code(marker)
                    self._emit(reader.take(len(marker)))
        yield from reader.copy_until(self._emit)

    def _follow_code(self, marker: str) -> None:
        """A fence opens only at the start of a line. Elsewhere its ticks end with the line."""
        if marker == "\n":
            self._code = "" if self._code == TICK else self._code
        elif self._code:
            self._code = self._code if (self._code, marker) == (FENCE, TICK) else ""
        else:
            starts_line = not self._last or "\n" in "".join(self._space)
            self._code, self._quoted_call = marker if starts_line else TICK, False

    def _stray_end(self, reader: CallReader) -> Reading[None]:
        """An end marker between arguments and a line's end is the remnant of an unread call."""
        after_arguments = not self._code and self._last in ("}", ">", TICK)
        start = reader.at
        with suppress(CutTextError):
            yield from reader.accept_all(*reader.markers.ends)
        self._emit(reader.since(start))
        if after_arguments:
            more = yield from reader.here("\n", *reader.markers.starts)
            self.has_stray_call |= bool(more) or (yield from reader.at_end())

    def _calls(self, reader: CallReader) -> Reading[None]:
        start, before = reader.at, len(reader.calls)
        try:
            yield from reader.read_calls()
        except UnexpectedTextError as error:
            if len(reader.calls) == before:
                self._emit(reader.since(start))
                self.has_stray_call |= yield from reader.at_end()
            elif isinstance(error, CutTextError):
                yield from reader.copy_until(len)  # half a marker
            else:
                reader.back_to(reader.delivered)
        self._after_call |= len(reader.calls) > before

    def _draft(self, reader: CallReader, unmarked: bool = False) -> Reading[None]:
        """Reads calls without emitting them, and then keeps them or emits their text instead."""
        start, pieces, reader.pieces = reader.at, reader.pieces, []
        before, meant = len(reader.calls), False
        with suppress(UnexpectedTextError):
            closed = yield from reader.read_calls()
            meant = (closed or not unmarked) and (yield from reader.turn_ends())
            if self._code == TICK and self._kind == "content" and not meant:
                meant = bool((yield from reader.here("\n")))  # the tick was a stray one
        calls, reader.pieces = reader.pieces, pieces
        if meant:
            self.pieces += calls
            self._after_call = True
            self.has_stray_call |= self._code == FENCE and self._quoted_call  # it never closed
        else:
            self._quoted_call |= len(reader.calls) > before
            while len(reader.calls) > before:
                reader.calls.popitem()
            self._emit(reader.since(start))

    def _emit(self, text: str) -> None:
        if self._after_call:
            if not (text := text.lstrip()):
                return
            self._space = (self._space or ["\n"]) if self._last else []
            self._after_call = False
        if words := text.rstrip():
            self.pieces.append(Piece(self._kind, "".join(self._space) + words))
            self._space, self._last = [], words[-1]
        if space := text[len(words) :]:
            self._space.append(space)
