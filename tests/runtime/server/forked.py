"""`scripted.py` as a real process, but forked from one that has done the slow imports.

That one is this file, run as a program. Unlike the one in `forks.py` it has no torch, which a
server with the scripted model must never import.
"""

import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

SLOW_IMPORTS = (
    "ktruntime.cli",
    "ktruntime.engine.engine",
    "ktruntime.server.frontend",
    "ktruntime.server.launch",
    "scripted",
    "tqdm",
    "uvicorn.protocols.http.auto",
)


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, log, env):
        cores = list(os.sched_getaffinity(0))
        self.pid = _ask("start", arguments, log, env, str(Path.cwd()), cores)

    def poll(self):
        return _ask("join", self.pid, 0)

    def wait(self, seconds=None):
        status = _ask("join", self.pid, seconds)
        assert status is not None, "the process has not ended"
        return status

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _parent():
    """It ends when its input does, with the tests."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, __file__], text=True, **pipes)


def _ask(*question):
    print(json.dumps(question), file=_parent().stdin, flush=True)
    return json.loads(_parent().stdout.readline())


def _run(arguments, log, env, folder, cores):
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    os.sched_setaffinity(0, cores)
    sys.argv[1:] = arguments
    import_module("scripted").main()


def _answer_questions():
    for name in SLOW_IMPORTS:
        import_module(name)
    assert "huggingface_hub" not in sys.modules  # it reads the environment when it is imported
    gc.freeze()  # a collection would copy every page that a fork shares with this process
    children = {}

    def start(*given):
        (child := multiprocessing.get_context("fork").Process(target=_run, args=given)).start()
        children[child.pid] = child
        return child.pid

    def join(pid, seconds):
        children[pid].join(seconds)
        return children[pid].exitcode

    for name, *given in map(json.loads, sys.stdin):
        print(json.dumps({"start": start, "join": join}[name](*given)), flush=True)


if __name__ == "__main__":
    _answer_questions()
