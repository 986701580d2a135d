"""A tool-call format as data, from which the parser, the grammar and the writer all work."""

import re
from collections.abc import Callable, Container
from dataclasses import astuple, dataclass
from itertools import chain
from typing import Any

from ktruntime.text.schemas import as_json

Spellings = tuple[str, ...]
Mark = Callable[[str], str]  # marks the control tokens in trusted text


@dataclass(frozen=True)
class Tags:
    """XML-style arguments: `before` with KEY filled in, the value, then `after`."""

    before: str
    after: str
    before_json: str | None = None  # replaces `before` where the value is not a string

    def opening(self, key: str, is_text: bool, mark: Mark = str) -> str:
        return mark(self.before if is_text else self.before_json or self.before).replace("KEY", key)


@dataclass(frozen=True)
class Markers:
    """The spellings that the parser accepts: the official one first, then common mistakes."""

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


def xml_markers(opens: Spellings, calls: Spellings, keys: Spellings) -> Markers:
    """From opening tags such as `<invoke name=`, which have the usual closing tags."""

    def closing(tags: Spellings, end: str = ">") -> Spellings:
        return tuple("</" + re.split("[ =>]", tag)[0][1:] + end for tag in tags)

    return Markers(
        opens=opens,
        closes=closing(opens),
        calls=calls,
        end_calls=closing(calls),
        after_name=('"', "'", ">", "/>"),
        keys=keys,
        end_keys=(">",),
        end_values=closing(keys, end=""),
    )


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
    gap: str = "\n\n"  # between a message's text and its calls
    id_prefix: str = ""  # with NAME filled in, where the model reads ids that end in their INDEX
    template: str = ""  # for a model that is published without one, and has `signs` as tokens
    # Given a prompt and its template's source, corrects a fault of the released templates.
    fix_prompt: Callable[[str, str, Mark], str] | None = None

    @property
    def markup(self) -> str:
        """Contains every special token that the parser must see."""
        return " ".join([self.write([("", {"": ""})]), *chain(*astuple(self.markers))])

    def write(self, calls: list[tuple[str, dict[str, Any]]], mark: Mark = str) -> str:
        """`mark` is applied to the format's own text, and never to a name or an argument."""
        written = (
            mark(self.head).replace("INDEX", str(index)).replace("NAME", name)
            + self._write_arguments(arguments, mark)
            + mark(self.tail)
            for index, (name, arguments) in enumerate(calls)
        )
        return mark(self.opening) + mark(self.separator).join(written) + mark(self.closing)

    def _write_arguments(self, arguments: dict[str, Any], mark: Mark) -> str:
        if (tags := self.tags) is None:
            return as_json(arguments)
        return "".join(
            tags.opening(key, isinstance(value, str), mark)
            + (value if isinstance(value, str) else as_json(value))
            + mark(tags.after)
            for key, value in arguments.items()
        )
