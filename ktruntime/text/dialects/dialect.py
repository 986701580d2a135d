"""The pieces of an answer, and how a dialect of tool calls is described."""

from collections.abc import Callable, Container
from dataclasses import astuple, dataclass
from itertools import chain
from typing import Any

from ktruntime.text.schemas import as_json

Spellings = tuple[str, ...]


@dataclass(frozen=True)
class Tags:
    """Arguments written one by one: `before` with KEY filled in, the value, then `after`."""

    before: str
    after: str
    before_json: str | None = None  # where a value that is not a string is marked as such


@dataclass(frozen=True)
class Markers:
    """What is read as each part of the markup: the format's own spelling first, then models'."""

    opens: Spellings = ()  # a section of calls
    closes: Spellings = ()
    calls: Spellings = ()
    end_calls: Spellings = ()
    after_name: Spellings = ()
    keys: Spellings = ()
    end_keys: Spellings = ()
    values: Spellings = ()  # what else may stand between a key and its value
    end_values: Spellings = ()  # without the ">", which models garble
    unmarked: Spellings = ()  # how a call begins that lacks all opening markers; NAME is a tool's

    @property
    def starts(self) -> Spellings:
        return self.opens + self.calls

    @property
    def ends(self) -> Spellings:
        return self.end_calls + self.closes


def plain_name(word: str, known: Container[str]) -> str:
    """Models put "functions." before a name, as other formats do."""
    readings = (word, word.removeprefix("functions."), word.removeprefix("function"))
    return next((name for name in readings if name in known), word)


@dataclass(frozen=True)
class Dialect:
    """Calls are written as `opening`, then each call with `separator` between, then `closing`.

    A call is `head` with NAME and INDEX filled in, its arguments, and `tail`.
    """

    name: str
    signs: tuple[str, ...]  # a chat template that has all of these speaks the dialect
    markers: Markers
    head: str
    tail: str
    opening: str = ""
    separator: str = ""
    closing: str = ""
    tags: Tags | None = None  # without them, the arguments are one JSON object
    name_in: Callable[[str, Container[str]], str] = plain_name  # given a head's word and the tools

    @property
    def triggers(self) -> Spellings:
        return self.markers.starts

    @property
    def markup(self) -> str:
        """Has every special token that the parser must see."""
        return " ".join(chain.from_iterable(astuple(self.markers)))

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
