"""Runs functions in a subprocess, with limits on their time, memory and stack.

A chat template is a program from a checkpoint, and a schema is compiled by native code that
overflows its stack on a long chain of references. Neither could be stopped inside a thread.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from ktformats.errors import KtError

T = TypeVar("T")
MOST_MEMORY = 1 << 30
USUAL_STACK = 8 << 20
OUT_OF_MEMORY = 3  # an exit status


class OverLimitError(KtError):
    """The function ran out of time, memory or stack."""


class Sandbox:
    """The process starts on first use, and exits when its connection closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, seconds: float, refusal: str, function: Callable[..., T], *arguments: Any) -> T:
        """`seconds` are CPU time. Over a limit, `refusal` is raised with the cause in its `{}`.

        The function's module is imported in the subprocess, so keep it light.
        """
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
            try:
                self._connection.send((seconds, function, arguments))
                result = self._connection.recv()
            except (EOFError, ConnectionError):
                raise _failure(self._process.wait(), seconds, refusal) from None
            except BaseException:  # its answer would be taken for that of the next call
                self._process.kill()
                self._process.wait()
                raise
        if isinstance(result, Exception):
            raise result
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        with theirs:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of the reach of Ctrl-C
            )


def _failure(status: int, seconds: float, refusal: str) -> Exception:
    memory = f"needs more than {MOST_MEMORY >> 30} GiB of memory"
    problem = {
        -signal.SIGPROF: f"takes more than {seconds:g} s",
        -signal.SIGSEGV: "is nested too deeply",
        -signal.SIGABRT: memory,
        OUT_OF_MEMORY: memory,
    }.get(status)
    if problem is None:
        return RuntimeError(f"The helper for templates and schemas ended with status {status}.")
    return OverLimitError(refusal.format(problem))


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that is draining still needs it
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_AS, MOST_MEMORY)
    # A grammar that compiles here must also do so in the engine, which has the whole stack.
    _lower(resource.RLIMIT_STACK, _lower(resource.RLIMIT_STACK, USUAL_STACK) // 4)
    try:
        while True:
            connection.send(_call(*connection.recv()))
    except MemoryError:
        os._exit(OUT_OF_MEMORY)


def _lower(kind: int, most: int) -> int:
    soft, hard = resource.getrlimit(kind)
    soft = most if soft == resource.RLIM_INFINITY else min(soft, most)
    resource.setrlimit(kind, (soft, hard))
    return soft


def _call(seconds: float, function: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
    try:
        return function(*arguments)
    except KtError as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


run = Sandbox().run

if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
