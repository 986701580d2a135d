"""Carries out the leader's orders."""

import os

from ktformats.pack import Pack
from ktruntime.model.loading import load_rank
from ktruntime.model.ranks.connected import Ranks
from ktruntime.model.ranks.watchdog import end_process
from ktruntime.options import ModelOptions
from ktruntime.seats import TORCHRUN, Seat


def follow(pack: Pack, options: ModelOptions, seat: Seat) -> None:
    # A leader that started this rank shares its log, and reports the cause itself.
    ranks = Ranks(seat, options, end_process if seat.rendezvous == TORCHRUN else _end_quietly)
    model = load_rank(pack, options, ranks)
    with ranks.failing_together():
        while True:
            order, x = ranks.receive(model.architecture.hidden)
            if order.method == "close":
                break
            if order.method == "forward":
                hidden = model.forward(order.segments, x)
                if x is not None:
                    ranks.pass_on(order, model.download(hidden))
            elif order.method == "logits":
                model.logits(model.blank(1), [0] * order.rows)
            elif order.method == "predict":
                model.predict(order.segments, [model.blank(order.rows)])
            else:
                model.draft_logits(model.blank(order.rows).split(1))
    model.close()


def _end_quietly(cause: str) -> None:
    os._exit(1)
