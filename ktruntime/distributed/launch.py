"""Starts the other ranks on this host."""

import json
import os
import select
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired

from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions
from ktruntime.distributed.rank import RankInfo

START_SECONDS = 120  # every rank first imports torch
FOLLOWER = sys.executable, "-P", "-m", "ktruntime.follower"  # -P: not from the current folder


class LocalRanks:
    """Their store is a private file, and they talk over the loopback interface only."""

    def __init__(
        self, folder: Path, options: ModelOptions, count: int, command: Sequence[str] = FOLLOWER
    ) -> None:
        # torch opens this path again whenever it frees the store, so it must never be reused.
        self._home = tempfile.TemporaryDirectory(prefix="ktpack-ranks-")
        store = f"file://{self._home.name}/store"
        self.leader, *others = (RankInfo(rank, count, rank, store) for rank in range(count))
        values = options.model_values()
        arguments = (json.dumps([folder, values, info], default=str) for info in others)
        # A rank ends when its stdin closes, and writes a byte once started. Ctrl-C is for us.
        self._processes = [
            Popen([*command, argument], stdin=PIPE, stdout=PIPE, start_new_session=True)
            for argument in arguments
        ]

    def await_start(self) -> None:
        """The rendezvous would wait its whole timeout for a rank that has ended."""
        for rank, process in enumerate(self._processes, 1):
            assert process.stdout
            ready, _, _ = select.select([process.stdout], [], [], START_SECONDS)
            if ready and not os.read(ready[0].fileno(), 1):
                raise KtError(
                    f"Rank {rank} ended with status {process.wait()} before it had started. If the "
                    "log gives no cause, it was killed, perhaps for lack of memory."
                )

    def kill(self, after_seconds: float = 0) -> None:
        for process in self._processes:
            with suppress(TimeoutExpired):
                process.wait(after_seconds)
            process.kill()
            process.wait()
        self._home.cleanup()

    def close(self, after_seconds: float) -> None:
        self.kill(after_seconds)
        for process in self._processes:
            process.communicate()
