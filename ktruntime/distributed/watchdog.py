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


class Watchdog(threading.Thread):
    """It has the default process group to itself."""

    def __init__(self, seconds: float, on_failure: Callable[[str], None]) -> None:
        super().__init__(name="watchdog", daemon=True)
        self.cause: str | None = None
        self._seconds, self._on_failure = seconds, on_failure
        self._rank, self._others = dist.get_rank(), range(1, dist.get_world_size())
        self._status, self._news = ALIVE, threading.Event()

    def report(self, status: str) -> None:
        """Returns when all ranks are DONE, or when they have been told of a failure."""
        self._status = self._status if self._status not in (ALIVE, DONE) else status
        self._news.set()
        self.join()

    def run(self) -> None:
        beat = self._follow if self._rank else self._lead
        while (verdict := beat()) == ALIVE:
            pass
        if verdict != DONE:
            self.cause = verdict
            self._on_failure(verdict)

    def _lead(self) -> str:
        self._news.wait(BEAT_SECONDS)
        statuses = [self._status]
        for rank in self._others:
            try:
                statuses.append(_receive(rank, self._seconds))
            except RuntimeError as error:
                statuses.append(self._lost(rank, error))
            if statuses[-1] not in (ALIVE, DONE):
                break
        failures = [status for status in statuses if status not in (ALIVE, DONE)]
        verdict = failures[0] if failures else ALIVE if ALIVE in statuses else DONE
        for rank in self._others:
            with suppress(RuntimeError):  # it is lost, which the next beat finds
                _send(verdict, rank, self._seconds if verdict in (ALIVE, DONE) else BEAT_SECONDS)
        return verdict

    def _follow(self) -> str:
        # The leader may be waiting for another rank meanwhile.
        seconds, status = self._seconds + 2 * BEAT_SECONDS, self._status
        try:
            answer = torch.empty(MESSAGE_BYTES, dtype=torch.uint8)
            verdict, sent = dist.irecv(answer, 0), dist.isend(_encode(status), 0)
            assert verdict and sent
            verdict.wait(timedelta(seconds=seconds))
            return _decode(answer)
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


def _send(text: str, rank: int, seconds: float) -> None:
    work = dist.isend(_encode(text), rank)
    assert work
    work.wait(timedelta(seconds=seconds))


def _receive(rank: int, seconds: float) -> str:
    work = dist.irecv(data := torch.empty(MESSAGE_BYTES, dtype=torch.uint8), rank)
    assert work
    work.wait(timedelta(seconds=seconds))
    return _decode(data)
