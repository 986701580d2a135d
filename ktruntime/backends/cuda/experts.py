"""A layer's routed experts, divided between the card and the host."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ktruntime.backends.cuda.context import Card
from ktruntime.backends.cuda.host import HostExperts
from ktruntime.backends.cuda.operands import prepare
from ktruntime.model.backend import Routing, Wait

if TYPE_CHECKING:
    from ktruntime.backends.cuda.streaming import Ring


class HybridExperts:
    """Which expert is in which slot is data on the card, so it can change under a graph.

    Tables by expert have one more entry in front, for id -1.
    """

    def __init__(self, card: Card, host: HostExperts, ring: "Ring", slots: int) -> None:
        self.card, self.host, self.ring = card, host, ring
        memory = card.device.zeros((slots * host.size,), torch.uint8)
        self.bank = host.bank(memory, slots, card.hadamard) if slots else None
        self.residents = [-1] * slots
        self.slots = card.device.upload(self.table([]))
        self.counts = card.device.zeros((1 + host.count,), torch.int64)

    def table(self, experts: Sequence[int]) -> Tensor:
        """Each expert's place in that list, or -1."""
        places = {expert: place for place, expert in enumerate(experts)}
        return torch.tensor([places.get(e, -1) for e in range(-1, self.host.count)]).int()

    def place(self, residents: Sequence[int]) -> None:
        """Takes an expert for each slot, and copies those that are new."""
        if self.bank is None or list(residents) == self.residents:
            return
        for slot, (old, new) in enumerate(zip(self.residents, residents, strict=True)):
            if old != new:
                self.host.copy(new, self.bank, slot)
        self.residents = list(residents)
        self.card.device.write(self.slots, self.table(residents))

    def prepare(self, x: Tensor) -> Tensor:
        return prepare(x, self.card.hadamard if self.host.gate_up.encoding.rotated else None)

    def submit(self, x: Tensor, routing: Routing) -> Wait:
        card, bank, ids, shares = self.card, self.bank, routing.ids, routing.shares
        if card.padding is not None:
            ids = ids.masked_fill(card.padding[:, None], -1)
        entries = ids.long() + 1
        self.counts.index_add_(0, entries.flatten(), torch.ones_like(entries).flatten())
        if card.streaming:
            return self.ring.submit(self, x, Routing(ids, shares))
        if bank is None:
            return self.host.submit(x, Routing(ids, shares))
        slots, wait = self.slots[entries], None
        if len(bank) < self.host.count:
            wait = self.host.submit(x, Routing(ids.masked_fill(slots >= 0, -1), shares))
        own = card.kernels.experts(self.prepare(x), slots, shares, bank)[:, : x.shape[1]]
        return lambda: own if wait is None else own + wait()
