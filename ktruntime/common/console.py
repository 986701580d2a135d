"""What both command lines share: logs on stderr, and errors without a traceback."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from ktformats.errors import KtError

PACKAGES = ("ktconvert", "ktruntime", "ktkernels", "ktformats")
USER_ERRORS = (KtError, OSError, MemoryError)


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{super().format(record)}"


class AboveBars(logging.StreamHandler):
    """A progress bar leaves its line open, and a message added to that is easily missed."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.set_lock(self.lock)  # its own is a semaphore, which a killed process would leak
        with tqdm.external_write_mode(self.stream):
            super().emit(record)


def log_to_stderr() -> None:
    handler = AboveBars(sys.stderr)
    handler.setFormatter(Formatter())
    for name in PACKAGES:
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)


def ignore_stop_signals() -> None:
    """Ctrl-C and service managers signal every process, but one decides when the others stop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def as_typed(text: str) -> str:
    """Bytes from the command line that the locale could not decode are tried as UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return os.fsencode(text).decode(errors="surrogateescape")
    return text


def explain(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or use fewer threads or a shorter context."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)


@contextmanager
def user_errors() -> Iterator[None]:
    """Inside a click command, turns bad input into one message and exit status 1."""
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly
    except USER_ERRORS as error:
        raise click.ClickException(explain(error)) from None
