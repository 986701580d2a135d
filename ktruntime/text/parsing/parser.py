"""Splits an answer into reasoning, content and tool calls while it is being written."""

from contextlib import suppress

from ktruntime.text.dialects.dialect import Dialect
from ktruntime.text.parsing.channel import Passage
from ktruntime.text.parsing.pieces import Piece, joined
from ktruntime.text.parsing.scanner import CutTextError, Reading, Scanner
from ktruntime.text.parsing.tool_calls import CallReader
from ktruntime.text.schemas import Tool

THINK, END_THINK = "<think>", "</think>"
SLICE = 256  # characters; each step of reading copies what is left of one


class AnswerParser:
    def __init__(
        self, thinking: bool, dialect: Dialect | None, tools: list[Tool], constrained: bool = False
    ) -> None:
        """`thinking` says that the prompt has already opened the think block.

        `constrained` says that a grammar is in force, which only a marker can lead into a call.
        """
        self.thinking = thinking

        def reader() -> CallReader | None:
            return CallReader(dialect, tools) if dialect and tools else None

        self._reasoning = Passage("reasoning", reader(), finds_unmarked=not constrained)
        self._content = Passage("content", reader(), finds_unmarked=not constrained)
        self._scanner, self._cut = Scanner(), False
        self._reading = self._read()

    @property
    def has_stray_call(self) -> bool:
        """Whether the content has the remains of a call that could not be read."""
        return self._content.has_stray_call

    def is_whole(self, call_id: str) -> bool:
        return self._content.is_whole(call_id) or self._reasoning.is_whole(call_id)

    def add(self, text: str, last: bool = False, cut: bool = False) -> list[Piece]:
        """`cut` says of the last text that a limit ended the answer, and not the model."""
        for start in range(0, len(text), SLICE):
            self._scanner.feed(text[start : start + SLICE])
        self._scanner.ended, self._cut = last, cut
        next(self._reading, None)
        return joined(self._reasoning.news() + self._content.news())

    def _read(self) -> Reading[None]:
        scanner, passage = self._scanner, self._content
        with suppress(CutTextError):
            if self.thinking or (yield from scanner.peek(THINK)):
                self.thinking, passage = True, self._reasoning
                yield from scanner.accept_all(THINK)
                yield from scanner.read_run()
                if (yield from scanner.copy_until(passage.add, END_THINK)):
                    passage.end(cut=True, trim=True)  # its calls were only thought of
                    self.thinking, passage = False, self._content
            if (yield from scanner.accept_all(END_THINK)):
                yield from scanner.read_run()
        if not scanner.since(0).strip():  # white space, and at most the beginning of a marker
            scanner.back_to(0)
        yield from scanner.copy_until(passage.add)
        passage.end(self._cut)
