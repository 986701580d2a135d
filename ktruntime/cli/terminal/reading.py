"""Reads the user's messages, typed or piped."""

import io
import os
import re
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import click

from ktformats.errors import KtError
from ktformats.text import decode_text
from ktruntime.common.console import as_typed

QUOTES = '"""'
STDIN = "Standard input"
COMMANDS = ("/clear", "/exit", "/help")
HELP = (
    f"For several lines, paste them, end a line with \\ or put them between {QUOTES}. Ctrl-C stops "
    "an answer, /clear forgets the conversation, /help shows this, and /exit or Ctrl-D leaves."
)
PASTE_GAP = 0.05  # seconds; lines that follow each other faster were not typed


class Entry(NamedTuple):
    text: str
    is_command: bool


def read_prompt(argument: str) -> str:
    return decode_text(sys.stdin.buffer.read(), STDIN) if argument == "-" else as_typed(argument)


def read_entries() -> Iterator[Entry]:
    """Messages and /clear, until /exit or the end of the input."""
    read_line = _Keyboard().read if sys.stdin.isatty() else _read_piped_line
    while True:
        try:
            entry = _read_entry(read_line)
        except KeyboardInterrupt:
            click.echo("\nUse /exit or Ctrl-D to leave.", err=True)
            continue
        except EOFError:
            return
        match entry:
            case Entry("/exit", True):
                return
            case Entry("/help" | "/?", True):
                click.echo(HELP, err=True)
            case Entry(text, True) if text not in COMMANDS:
                click.echo(
                    f"{text} is not a command, and was not sent. The commands are "
                    f"{', '.join(COMMANDS)}. To send it, put it between {QUOTES}.",
                    err=True,
                )
            case Entry(text) if text:
                yield entry


class _Keyboard:
    """Reads a typed line, or all the lines of a paste."""

    def __init__(self) -> None:
        with suppress(ImportError):
            import readline  # gives `input` editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # Python turns it off
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")
        self._held: str | None = None

    def read(self, prompt: str) -> str:
        if held := self._held:
            self._held = None
            return held
        with _stdout_on_stderr():
            lines = [input(prompt)]
            try:
                while _more_has_come():  # not every terminal brackets a paste
                    lines.append(input("... "))
            except EOFError:
                self._held = "/exit"
        if not self._held and len(lines) > 1 and lines[-1] in COMMANDS:  # typed ahead
            self._held = lines.pop()
        return as_typed("\n".join(lines))


def _more_has_come() -> bool:
    return bool(select.select([sys.stdin], [], [], PASTE_GAP)[0])


@contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """`input` prompts on stdout, and edits only if that is a terminal. It may be a file."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        if not os.isatty(1):
            os.dup2(2, 1)
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _read_piped_line(_: str) -> str:
    if not (data := sys.stdin.buffer.readline()):
        raise EOFError
    return decode_text(data, STDIN).removesuffix("\n")


def _read_entry(read_line: Callable[[str], str]) -> Entry:
    def more(why: str) -> str:
        try:
            return "\n" + read_line("... ")
        except EOFError:
            raise KtError(f"The input ended inside a message, which was not sent: {why}.") from None

    text = read_line(">>> ")
    if "\n" in text and not (text.startswith(QUOTES) and text.rstrip().endswith(QUOTES)):
        return _message(text)  # pasted code has its own backslashes and quotes
    if re.match(r"\s*/[\w?-]+(\s|\Z)", text):  # a path has another slash or a dot
        return Entry(text.strip(), True)
    if text.startswith(QUOTES):
        text = text.removeprefix(QUOTES)
        while not text.rstrip().endswith(QUOTES):
            text += more(f"it begins with {QUOTES}, so a line must end with {QUOTES}")
        return _message(text.rstrip().removesuffix(QUOTES))
    while text.endswith("\\"):
        text = text[:-1] + more("its last line ends with \\, so another must follow")
    return _message(text)


def _message(text: str) -> Entry:
    """The first of several lines keeps its indentation."""
    text = text.rstrip().lstrip("\n")
    return Entry(text if "\n" in text else text.lstrip(), False)
