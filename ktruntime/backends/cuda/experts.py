"""A layer's routed experts, divided between the GPU and the host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.host import HostExperts
from ktruntime.backends.cuda.operands import prepare
from ktruntime.model.backend import Routing, Wait

Stream = Callable[["HybridExperts", Tensor, Routing], Wait]


class HybridExperts:
    """Which expert is in which slot is data on the GPU, so it can change under a graph.

    Tables by expert have one more entry in front, for id -1.
    """

    def __init__(self, gpu: GpuContext, host: HostExperts, stream: Stream, slots: int) -> None:
        self.gpu, self.host, self._stream = gpu, host, stream
        memory = gpu.device.zeros((slots * host.size,), torch.uint8)
        self.bank = host.bank(memory, slots, gpu.hadamard) if slots else None
        self.residents = [-1] * slots
        self.slots = gpu.device.upload(self.table([]))
        self.counts = gpu.device.zeros((1 + host.count,), torch.int64)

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
        self.gpu.device.write(self.slots, self.table(residents))

    def prepare(self, x: Tensor) -> Tensor:
        return prepare(x, self.gpu.hadamard if self.host.gate_up.encoding.rotated else None)

    def submit(self, x: Tensor, routing: Routing) -> Wait:
        gpu, bank, ids, topk_weights = self.gpu, self.bank, routing.ids, routing.topk_weights
        if gpu.padding is not None:
            ids = ids.masked_fill(gpu.padding[:, None], -1)
        entries = ids.long() + 1
        self.counts.index_add_(0, entries.flatten(), torch.ones_like(entries).flatten())
        if gpu.streaming:
            return self._stream(self, x, Routing(ids, topk_weights))
        if bank is None:
            return self.host.submit(x, Routing(ids, topk_weights))
        slots, wait = self.slots[entries], None
        if len(bank) < len(self.host.held):
            wait = self.host.submit(x, Routing(ids.masked_fill(slots >= 0, -1), topk_weights))
        own = gpu.kernels.experts(self.prepare(x), slots, topk_weights, bank)[:, : x.shape[1]]
        return lambda: own if wait is None else own + wait()
