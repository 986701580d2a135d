"""The messages between the front end and its engine process, over a private socket pair.

To the engine go a Request, a Pause, or an id to cancel. Back come Ready, Report and Failure.
"""

import pickle
import struct
from typing import NamedTuple

from ktruntime.engine.request import Request, Update

HEADER = struct.Struct("<Q")  # the length of the pickle that follows


class Pause(NamedTuple):
    id: int
    paused: bool


Command = Request | Pause | int


class Ready(NamedTuple):
    context: int
    pages: int
    max_running: int


class Report(NamedTuple):
    updates: list[Update]
    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    preemptions: int = 0
    prefilled: int = 0  # prompt tokens computed since the last report
    drafted: int = 0  # tokens since loading, as is the next
    accepted: int = 0


class Failure(NamedTuple):
    message: str


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
