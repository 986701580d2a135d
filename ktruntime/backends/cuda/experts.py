"""A layer's routed experts, divided between the GPU and the host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.host_experts import HostExperts
from ktruntime.backends.cuda.operands import Placement
from ktruntime.backends.loader import PackReader
from ktruntime.model.backend import FeedForward, Routing, Scores, Wait

Stream = Callable[["HybridExperts", Tensor, Routing, Tensor | None, bool], Wait]


class HybridExperts:
    """Which expert is in which slot is data on the GPU, so it can change under a graph.

    Tables by expert have one more entry in front, for id -1.
    """

    def __init__(self, gpu: GpuContext, host: HostExperts, stream: Stream, slots: int) -> None:
        self.gpu, self.host, self._stream = gpu, host, stream
        memory = gpu.device.zeros((slots * host.size,), torch.uint8)
        self.bank = host.bank(memory, slots) if slots else None
        self.residents = [-1] * slots
        self.slots = gpu.device.upload(self.table([]))
        self.counts = gpu.device.zeros((1 + host.count,), torch.int64)

    @property
    def absent(self) -> list[int]:
        """The experts that only the host has."""
        return sorted(set(self.host.held) - set(self.residents))

    def table(self, experts: Sequence[int], otherwise: int = -1) -> Tensor:
        """Each expert's place in that list."""
        places = {expert: place for place, expert in enumerate(experts)}
        return torch.tensor([places.get(e, otherwise) for e in range(-1, self.host.count)]).int()

    def place(self, residents: Sequence[int]) -> None:
        """Takes an expert for each slot, and copies those that are new."""
        if self.bank is None or list(residents) == self.residents:
            return
        for slot, (old, new) in enumerate(zip(self.residents, residents, strict=True)):
            if old != new:
                self.host.copy(new, self.bank, slot)
        self.residents = list(residents)
        self.gpu.device.write(self.slots, self.table(residents))

    def load(self, reader: PackReader, residents: Sequence[int]) -> None:
        """Like the first `place`, for experts that the host does not have."""
        for slot, expert in enumerate(residents):
            assert self.bank
            self.host.request(reader, expert, self.bank, slot)
        self.residents = list(residents)
        self.gpu.device.write(self.slots, self.table(residents))

    def submit(
        self,
        x: Tensor,
        routing: Routing | Scores,
        shared: FeedForward | None = None,
        deferred: bool = False,
    ) -> Wait:
        """The result includes the `shared` expert's, which runs while the CPU works."""
        gpu, kernels, bank = self.gpu, self.gpu.kernels, self.bank
        if gpu.streaming:
            routing = kernels.route(routing) if isinstance(routing, Scores) else routing
            return self._stream(self, x, routing, shared(x)() if shared else None, deferred)
        task = self.host.task(len(x)) if self.absent else None
        placement = Placement(self.slots, self.counts, gpu.real_rows)
        slots, weights = kernels.send(x, routing, placement, task)
        base, terms = shared(x) if shared else None, None
        if bank:
            terms = kernels.experts(gpu.quantized(x, bank.gate_up.rotated), slots, weights, bank)
        return lambda: kernels.collect(x, base() if base else None, terms, task)
