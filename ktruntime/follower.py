"""Every rank but the leader. Run as a program, it is one that the leader has started."""

import json
import logging
import os
import signal
import sys
import threading
from pathlib import Path

from ktruntime.console import USER_ERRORS, explain, log_to_stderr
from ktruntime.options import ModelOptions
from ktruntime.seats import Seat, torchrun_seat


def lead_or_follow(folder: Path, options: ModelOptions) -> None:
    """Returns in the leader, or if alone. torchrun's other processes work here, and then exit."""
    if (seat := torchrun_seat(options)) and seat.rank:
        _follow(folder, seat.sized(options), seat)
        sys.exit()


def _follow(folder: Path, options: ModelOptions, seat: Seat) -> None:
    if seat.rank == seat.local_rank:  # the leader gets the same signals, and ends requests first
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for name in ("ktruntime", "ktkernels"):
        for handler in logging.getLogger(name).handlers:
            handler.addFilter(lambda record: _name_rank(record, seat.rank))
    from ktformats.pack import Pack
    from ktruntime.model.ranks.following import follow

    follow(Pack(folder, whole=False), options, seat)


def _name_rank(record: logging.LogRecord, rank: int) -> bool:
    if not record.msg.startswith(prefix := f"Rank {rank}: "):
        record.msg = prefix + record.msg
    return True


def _end_with_leader() -> None:
    """Also before the ranks have met, when no watchdog runs yet."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    log_to_stderr()
    threading.Thread(target=_end_with_leader, daemon=True).start()
    folder, options, seat = json.loads(sys.argv[1])
    try:
        _follow(Path(folder), ModelOptions(**options), Seat(**seat))
    except USER_ERRORS as error:
        sys.exit(f"Rank {seat['rank']}: {explain(error)}")
