"""Every rank but the leader. Run as a program, it is one that the leader has started."""

import json
import logging
import os
import sys
import threading
from pathlib import Path

from ktruntime.common.console import USER_ERRORS, explain, ignore_stop_signals, log_to_stderr
from ktruntime.config.options import ModelOptions
from ktruntime.distributed.rank import TORCHRUN, Rank, note_separate_models, torchrun_seat


def lead_or_follow(folder: Path, options: ModelOptions) -> None:
    """Returns in the leader, or if alone. torchrun's other processes work here, and then exit."""
    note_separate_models(options)
    if (seat := torchrun_seat(options)) is None:
        return
    seat.given_secret()  # refuses before torch is imported
    if seat.rank:
        _follow(folder, seat.sized(options), seat)
        sys.exit()


def _follow(folder: Path, options: ModelOptions, seat: Rank) -> None:
    for name in ("ktruntime", "ktkernels"):
        for handler in logging.getLogger(name).handlers:
            handler.addFilter(lambda record: _name_rank(record, seat.rank))
    from ktformats.pack.reader import Pack
    from ktruntime.distributed.following import follow

    pack = Pack(folder, whole=False)
    if seat.rendezvous != TORCHRUN:  # the leader waits for this byte, and reads no more
        os.write(1, b"\n")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    follow(pack, options, seat)


def _name_rank(record: logging.LogRecord, rank: int) -> bool:
    if not record.msg.startswith(prefix := f"Rank {rank}: "):
        record.msg = prefix + record.msg
    return True


def _end_with_leader(seat: Rank) -> None:
    """Also before the ranks have met, when no watchdog runs yet."""
    os.read(0, 1)
    seat.abandon()


if __name__ == "__main__":
    ignore_stop_signals()
    log_to_stderr()
    folder, options, place = json.loads(sys.argv[1])
    seat = Rank(**place)
    threading.Thread(target=_end_with_leader, args=[seat], daemon=True).start()
    try:
        _follow(Path(folder), ModelOptions(**options), seat)
    except USER_ERRORS as error:
        sys.exit(f"Rank {seat.rank}: {explain(error)}")
