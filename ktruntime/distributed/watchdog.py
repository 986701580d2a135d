"""A heartbeat between the leader and every other rank, in a thread of its own."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
MESSAGE_BYTES = 2048
ALIVE, DONE = "", "done"  # any other message is the cause of a failure


def end_process(cause: str) -> None:
    """The main thread may be waiting for a lost rank, which nothing can interrupt."""
    log.error("%s", cause)
    os._exit(1)


def wait(work: dist.Work | None, seconds: float) -> None:
    assert work
    work.wait(timedelta(seconds=seconds))


class Watchdog(threading.Thread):
    """It has the default process group to itself."""

    def __init__(self, seconds: float, on_failure: Callable[[str], None]) -> None:
        super().__init__(name="watchdog", daemon=True)
        self.cause: str | None = None
        self._seconds, self._on_failure = seconds, on_failure
        self._rank, self._others = dist.get_rank(), range(1, dist.get_world_size())
        self._status, self._reported = ALIVE, threading.Event()

    def report(self, status: str) -> None:
        """Returns when all ranks are DONE, or when they have been told of a failure."""
        self._status = self._status if self._status not in (ALIVE, DONE) else status
        self._reported.set()
        self.join()

    def run(self) -> None:
        beat = self._follow if self._rank else self._lead
        while (verdict := beat()) == ALIVE:
            pass
        if verdict != DONE:
            self.cause = verdict
            self._on_failure(verdict)

    def _lead(self) -> str:
        self._reported.wait(BEAT_SECONDS)
        statuses = [self._status]
        for rank in self._others:
            try:
                wait(dist.irecv(status := _encode(""), rank), self._seconds)
                statuses.append(_decode(status))
            except RuntimeError as error:
                statuses.append(self._lost(rank, error))
            if statuses[-1] not in (ALIVE, DONE):
                break
        failures = [status for status in statuses if status not in (ALIVE, DONE)]
        verdict = failures[0] if failures else ALIVE if ALIVE in statuses else DONE
        seconds = BEAT_SECONDS if failures else self._seconds
        for rank in self._others:
            with suppress(RuntimeError):  # it is lost, which the next beat finds
                wait(dist.isend(_encode(verdict), rank), seconds)
        return verdict

    def _follow(self) -> str:
        try:
            receiving = dist.irecv(verdict := _encode(""), 0)
            _sending = dist.isend(_encode(self._status), 0)  # must live until the answer comes
            wait(receiving, self._seconds + 2 * BEAT_SECONDS)  # the leader may wait for another
            return _decode(verdict)
        except RuntimeError as error:
            return self._lost(0, error) if self._status in (ALIVE, DONE) else self._status

    def _lost(self, rank: int, error: RuntimeError) -> str:
        if "Timed out" in str(error):
            return (
                f"Rank {rank} was silent for {self._seconds:g} s, so all ranks end. Check its "
                "machine and the network, or raise --rank-timeout."
            )
        return (
            f"Rank {rank} has gone, so all ranks end. See its log; if that says nothing, it was "
            "killed, perhaps for lack of memory."
        )


def _encode(text: str) -> torch.Tensor:
    data = bytearray(text.encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES, b"\0"))
    return torch.frombuffer(data, dtype=torch.uint8)


def _decode(data: torch.Tensor) -> str:
    return data.numpy().tobytes().rstrip(b"\0").decode(errors="replace")
