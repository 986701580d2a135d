"""Every rank but the leader. Run as a program, it is one that the leader has started."""

import json
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ktruntime.console import USER_ERRORS, explain, log_to_stderr
from ktruntime.options import ModelOptions
from ktruntime.seats import TORCHRUN, Seat, torchrun_seat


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

    pack = Pack(folder, whole=False)
    if seat.rendezvous != TORCHRUN:  # the leader waits for this byte, and reads no more
        os.write(1, b"\n")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    follow(pack, options, seat)


def _name_rank(record: logging.LogRecord, rank: int) -> bool:
    if not record.msg.startswith(prefix := f"Rank {rank}: "):
        record.msg = prefix + record.msg
    return True


def _end_with_leader(rendezvous: str) -> None:
    """Also before the ranks have met, when no watchdog runs yet."""
    os.read(0, 1)
    with suppress(OSError):
        (store := Path(rendezvous.removeprefix("file://"))).unlink(missing_ok=True)
        store.parent.rmdir()
    os._exit(1)


if __name__ == "__main__":
    log_to_stderr()
    folder, options, seat = json.loads(sys.argv[1])
    threading.Thread(target=_end_with_leader, args=[seat["rendezvous"]], daemon=True).start()
    try:
        _follow(Path(folder), ModelOptions(**options), Seat(**seat))
    except USER_ERRORS as error:
        sys.exit(f"Rank {seat['rank']}: {explain(error)}")
