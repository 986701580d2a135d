"""Carries out the leader's orders."""

from ktformats.pack.reader import Pack
from ktruntime.common.console import ignore_stop_signals
from ktruntime.config.options import ModelOptions
from ktruntime.distributed.connected import Ranks
from ktruntime.distributed.rank import TORCHRUN, Rank
from ktruntime.distributed.watchdog import end_process
from ktruntime.loading import load_rank


def follow(pack: Pack, options: ModelOptions, seat: Rank) -> None:
    # A leader that started this rank shares its log, and reports the cause itself.
    end = end_process if seat.rendezvous == TORCHRUN else lambda cause: seat.abandon()
    ranks = Ranks(seat, options, end)
    # The leader's host drains requests first. Until now, only torchrun's signal could end this
    # rank if the leader failed.
    if seat.rank == seat.local_rank:
        ignore_stop_signals()
    model = load_rank(pack, options, ranks)
    with ranks.failing_together():
        while True:
            order, x = ranks.receive(model.architecture.hidden)
            if order.method == "close":
                break
            result = model.execute(order, None if x is None else model.backend.upload(x))
            if x is not None:
                ranks.pass_on(order, model.backend.download(result))
    model.close()
