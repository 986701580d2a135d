"""Splits an answer into reasoning, content and tool calls while it is being written."""

from functools import partial

from ktruntime.text.calls import CallReader, Dialect, Piece
from ktruntime.text.scanner import CutTextError, Reading, UnexpectedTextError
from ktruntime.text.schemas import Tool

THINK, END_THINK = "<think>", "</think>"
SLICE = 256  # characters; each step of reading copies what is left of one


class AnswerParser:
    def __init__(self, thinking: bool, dialect: Dialect | None, tools: list[Tool]) -> None:
        """`thinking` says that the prompt has already opened the think block."""
        self.thinking = thinking
        self._dialect = dialect if tools else None
        self._reader = CallReader(tools)
        self._reading = self._read()
        self._unfed: list[str] = []

    def add(self, text: str, last: bool = False) -> list[Piece]:
        reader = self._reader
        for start in range(0, len(text), SLICE):
            self._feed(text[start : start + SLICE])
        if last:
            reader.ended = True
            self._feed("")
        pieces, reader.pieces = reader.pieces, []
        return pieces

    def _feed(self, text: str) -> None:
        """A reader that holds back white space learns nothing from more, and would scan it all.

        A single character of it may be the beginning of a marker.
        """
        reader = self._reader
        self._unfed.append(text)
        if not (text.isspace() and len(reader.text) > 1 and reader.text.isspace()):
            reader.text += "".join(self._unfed)
            self._unfed.clear()
            next(self._reading, None)

    def _read(self) -> Reading[None]:
        reader, dialect = self._reader, self._dialect
        content = partial(reader.emit, "content")
        if (yield from reader.accept(THINK)) or self.thinking:
            self.thinking = True
            yield from reader.skip_space()
            yield from reader.copy_until(partial(reader.emit, "reasoning"), END_THINK, trim=True)
            self.thinking = False
            yield from reader.skip_space()
        if dialect is None:
            yield from reader.copy_until(content)
            return
        while (yield from reader.copy_until(content, *dialect.triggers, trim=True)):
            reader.recorded = [reader.found]
            try:
                yield from dialect.read(reader)
            except UnexpectedTextError as error:
                if isinstance(error, CutTextError) and not reader.recorded:
                    return
                # What did not get as far as a tool's name is content, so that nothing is lost.
                content("".join(reader.recorded or ()))
            else:
                yield from reader.skip_space()
            reader.recorded = None
