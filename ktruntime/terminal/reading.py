"""Reads the user's messages, typed or piped."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

import click

from ktformats.errors import KtError
from ktformats.text import decode_text
from ktruntime.console import as_typed

QUOTES = '"""'
STDIN = "Standard input"
HELP = (
    f"End a line with \\ or put text between {QUOTES} to write several lines. Ctrl-C stops an "
    "answer, /clear forgets the conversation, and /exit or Ctrl-D leaves."
)


def read_prompt(argument: str) -> str:
    return decode_text(sys.stdin.buffer.read(), STDIN) if argument == "-" else as_typed(argument)


def read_messages() -> Iterator[str]:
    """Until /exit or the end of the input."""
    read_line = _typed_lines() if sys.stdin.isatty() else _piped_lines()
    while True:
        try:
            text = _read_message(read_line).strip()
        except KeyboardInterrupt:
            click.echo("\nUse /exit or Ctrl-D to leave.", err=True)
            continue
        except EOFError:
            return
        if text == "/exit":
            return
        if text:
            yield text


def _typed_lines() -> Callable[[str], str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")

    def read_line(prompt: str) -> str:
        if sys.stdout.isatty():
            return as_typed(input(prompt))
        click.echo(prompt, nl=False, err=True)  # `input` would put it among the answers
        return as_typed(input())

    return read_line


def _piped_lines() -> Callable[[str], str]:
    """Each line is read as it comes, unless the text is UTF-16 or 32, where no byte ends one."""
    unread: list[str] = []

    def read_line(_: str) -> str:
        if not unread:
            if not (data := sys.stdin.buffer.readline()):
                raise EOFError
            if b"\0" in data or data.startswith((b"\xff\xfe", b"\xfe\xff")):
                data += sys.stdin.buffer.read()
            unread.extend(reversed(decode_text(data, STDIN).removesuffix("\n").split("\n")))
        return unread.pop()

    return read_line


def _read_message(read_line: Callable[[str], str]) -> str:
    def more(why: str) -> str:
        try:
            return "\n" + read_line("... ")
        except EOFError:
            raise KtError(f"The input ended inside a message, which was not sent: {why}.") from None

    text = read_line(">>> ")
    if text.startswith(QUOTES):
        text = text.removeprefix(QUOTES)
        while not text.endswith(QUOTES):
            text += more(f"it begins with {QUOTES}, so a line must end with {QUOTES}")
        return text.removesuffix(QUOTES)
    while text.endswith("\\"):
        text = text[:-1] + more("its last line ends with \\, so another must follow")
    return text
