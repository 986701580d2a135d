"""Prefill on the GPU: a layer's experts pass through a ring, once for all tokens of a step."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.device import Event, counting
from ktruntime.backends.cuda.experts import HybridExperts
from ktruntime.backends.cuda.operands import Bank
from ktruntime.backends.cuda.settings import GRAPH_TOKENS, STREAMED_AT_ONCE
from ktruntime.model.backend import Routing, Wait

TIMED_TOKENS = 512


@dataclass
class Half:
    memory: Tensor
    used: Event  # when the last computation that reads it has ended


@dataclass
class Job:
    """Holds the input until the layer has run, and the result afterwards."""

    values: Tensor
    routing: Routing


class Ring:
    """One half fills on the second stream while the first stream computes from the other."""

    def __init__(self, gpu: GpuContext) -> None:
        self.gpu, self.jobs = gpu, list[Job]()

    def allocate(self, size: int) -> None:
        device, self.half_size = self.gpu.device, size // 2
        memories = [device.zeros((self.half_size,), torch.uint8) for _ in range(2)]
        self._halves = cycle([Half(memory, device.mark()) for memory in memories])

    def submit(self, layer: HybridExperts, x: Tensor, routing: Routing) -> Wait:
        self.jobs.append(job := Job(x, routing))

        def wait() -> Tensor:
            if self.jobs:
                self._run(layer)
            return job.values

        return wait

    def fetch(self, layer: HybridExperts, experts: list[int]) -> tuple[Half, Bank]:
        device, half = self.gpu.device, next(self._halves)
        bank = layer.host.bank(half.memory, len(experts), self.gpu.hadamard)
        with device.copying():
            device.wait(half.used)
            for slot, expert in enumerate(experts):
                layer.host.copy(expert, bank, slot)
            filled = device.mark()
        device.wait(filled)
        return half, bank

    def _run(self, layer: HybridExperts) -> None:
        gpu, jobs, self.jobs = self.gpu, self.jobs, []
        sizes, hidden = [len(job.values) for job in jobs], jobs[0].values.shape[1]
        entries = torch.cat([job.routing.ids for job in jobs]).long() + 1
        topk_weights = torch.cat([job.routing.topk_weights for job in jobs])
        x, out = (gpu.device.zeros((sum(sizes), layer.host.down.rows)) for _ in range(2))
        for job, source, result in zip(jobs, x.split(sizes), out.split(sizes)):
            source.copy_(layer.prepare(job.values))
            job.values = result[:, :hidden]

        def add(bank: Bank, table: Tensor) -> None:
            pieces = (
                each.split(STREAMED_AT_ONCE) for each in (x, table[entries], topk_weights, out)
            )
            for some_x, slots, some_weights, some_out in zip(*pieces):
                gpu.kernels.experts(some_x, slots, some_weights, bank, some_out)

        if layer.bank is not None:
            add(layer.bank, layer.slots)
        absent = sorted(set(layer.host.held) - set(layer.residents))
        while absent:
            count = self.half_size // layer.host.size
            group, absent = absent[:count], absent[count:]
            half, bank = self.fetch(layer, group)
            add(bank, gpu.device.upload(layer.table(group)))
            half.used = gpu.device.mark()


@dataclass(frozen=True)
class Rates:
    """Of one layer with all its experts on the host. Experts on the GPU shorten both alike."""

    layer_bytes: int
    bytes_per_second: float  # to the GPU
    tokens_per_second: float  # on the CPU

    @property
    def threshold(self) -> int:
        """The tokens that the CPU gets through while the layer is copied."""
        tokens = self.layer_bytes / self.bytes_per_second * self.tokens_per_second
        return max(math.ceil(tokens), GRAPH_TOKENS[-1] + 1)


def measure_rates(ring: Ring, layer: HybridExperts) -> Rates:
    device, host = ring.gpu.device, layer.host

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(2):  # the first run also touches new pages
            device.finish()
            began = time.perf_counter()
            work()
            device.finish()
            times.append(time.perf_counter() - began)
        return min(times)

    lane, experts = host.host.lanes[0], list(range(min(host.count, ring.half_size // host.size)))
    x = device.zeros(lane.x[:TIMED_TOKENS].shape) + 1
    topk_weights = device.zeros(lane.routing.topk_weights[:TIMED_TOKENS].shape) + 1
    # A step that is worth streaming gives each expert many tokens, so these share a few experts.
    ids = (counting(topk_weights.numel(), x) % min(host.count, 8 * topk_weights.shape[1])).int()
    routing = Routing(ids.view(topk_weights.shape), topk_weights)
    return Rates(
        host.count * host.size,
        len(experts) * host.size / seconds(lambda: ring.fetch(layer, experts)),
        len(x) / seconds(lambda: host.submit(x, routing)()),
    )
