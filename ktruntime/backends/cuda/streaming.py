"""Prefill on the GPU: a layer's experts pass through a ring, once for all tokens of a step."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ktformats.codecs.tiles import BLOCK, blocks
from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.device import Event
from ktruntime.backends.cuda.experts import HybridExperts
from ktruntime.backends.cuda.operands import Bank, Placement, Quantized, SortedPairs
from ktruntime.backends.cuda.settings import GRAPH_TOKENS, STREAMED_PAIRS
from ktruntime.model.backend import Routing, Wait
from ktruntime.model.indices import counting

TIMED_TOKENS = 512


class Group(NamedTuple):
    """Some of a layer's experts, in one half of the ring."""

    layer: HybridExperts
    memory: Tensor
    bank: Bank
    filled: Event


@dataclass
class Job:
    routing: Routing
    result: Tensor
    deferred: bool  # then its result is read after the next layer has reused the buffer


class Ring:
    """One half fills on the second stream while the first stream computes from the other.

    A half that is free takes the next experts at once, so both fill during attention.
    """

    def __init__(self, gpu: GpuContext) -> None:
        self.gpu, self.pairs_at_once, self.halves = gpu, STREAMED_PAIRS, list[Tensor]()
        self.end()

    def allocate(self, size: int) -> None:
        self.halves = [self.gpu.device.zeros((size // 2,), torch.uint8) for _ in range(2)]

    def begin(self, layers: Iterable[HybridExperts], rows: int, hidden: int) -> None:
        """Starts a step in which each of these layers in turn gets that many rows."""
        empty, units = self.gpu.device.empty, blocks(hidden)
        self._inputs = empty((rows, units * BLOCK), torch.int8), empty((rows, units))
        self._out = empty((rows, hidden), torch.bfloat16)
        self._upcoming: Iterator[tuple[HybridExperts, list[int]]]
        self._upcoming = (group for layer in layers for group in self._groups(layer))
        for half in self.halves:
            self._refill(half)

    def end(self) -> None:
        """Frees a step's buffers, also after an error."""
        self._jobs, self._ready, self._rows = list[Job](), deque[Group](), 0
        self._upcoming = iter(())
        self._inputs, self._out = (torch.empty(0), torch.empty(0)), torch.empty(0)

    def submit(
        self, layer: HybridExperts, x: Tensor, routing: Routing, base: Tensor | None, deferred: bool
    ) -> Wait:
        rows = slice(self._rows, self._rows + len(x))
        for whole, own in zip(self._inputs, self.gpu.quantized(x, layer.host.rotated)[:2]):
            whole[rows].copy_(own)
        result = self._out[rows].zero_() if base is None else self._out[rows].copy_(base)
        self._jobs.append(job := Job(routing, result, deferred))
        self._rows = rows.stop

        def wait() -> Tensor:
            if self._jobs:
                self._run(layer)
            return job.result

        return wait

    def fetch(self, layer: HybridExperts, experts: list[int], half: Tensor) -> Group:
        """Copies once all that the first stream holds now is done with that half."""
        device, bank = self.gpu.device, layer.host.bank(half, len(experts))
        free = device.mark()
        with device.copying():
            device.wait(free)
            for slot, expert in enumerate(experts):
                layer.host.copy(expert, bank, slot)
            return Group(layer, half, bank, device.mark())

    def _groups(self, layer: HybridExperts) -> Iterator[tuple[HybridExperts, list[int]]]:
        absent, size = layer.absent, len(self.halves[0]) // layer.host.size
        return ((layer, absent[first : first + size]) for first in range(0, len(absent), size))

    def _refill(self, half: Tensor) -> None:
        if upcoming := next(self._upcoming, None):
            self._ready.append(self.fetch(*upcoming, half))

    def _run(self, layer: HybridExperts) -> None:
        device, jobs, rows = self.gpu.device, self._jobs, slice(self._rows)
        self._jobs, self._rows = [], 0
        ids, weights = map(torch.cat, zip(*(job.routing for job in jobs)))
        entries, order = ids.long() + 1, layer.residents + layer.absent
        layer.counts.index_add_(0, entries.flatten(), (ids >= 0).long().flatten())
        keys = device.upload(layer.table(order, len(order)))[entries]
        pairs = SortedPairs.of(keys, weights, len(order))
        # The layer's one wait for the GPU. Knowing each expert's tokens bounds the buffers.
        bounds = device.download(pairs.bounds).tolist()
        x = Quantized(*self._inputs, layer.host.rotated).rows(rows)

        def add(bank: Bank, first_key: int) -> int:
            own = range(bounds[first_key], bounds[first_key + len(bank)])
            for first in range(0, len(own), self.pairs_at_once):
                span = own[first : first + self.pairs_at_once]
                self.gpu.kernels.add_experts(x, pairs, bank, first_key, span, self._out[rows])
            return first_key + len(bank)

        done = add(layer.bank, 0) if layer.bank else 0
        while self._ready and self._ready[0].layer is layer:
            group = self._ready.popleft()
            device.wait(group.filled)
            done = add(group.bank, done)
            self._refill(group.memory)
        for job in jobs:
            job.result = job.result.clone() if job.deferred else job.result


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
    gpu, device, host, half = ring.gpu, ring.gpu.device, layer.host, ring.halves[0]

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(2):  # the first run also touches new pages
            device.finish()
            began = time.perf_counter()
            work()
            device.finish()
            times.append(time.perf_counter() - began)
        return min(times)

    # Mapped experts come last. They cost both ways the same reads from the disk.
    lane, held = host.host.lanes[0], sorted(host.held, key=host.mapped.__contains__)
    experts = held[: len(half) // host.size]
    x = device.zeros(lane.x[:TIMED_TOKENS].shape, torch.bfloat16) + 1
    weights = device.zeros(lane.routing.topk_weights[:TIMED_TOKENS].shape) + 1
    # A step that is worth streaming gives each expert many tokens, so these share a few experts.
    few = device.upload(torch.tensor(held[: 8 * weights.shape[1]]).int())
    routing = Routing(few[counting(weights.numel(), x) % len(few)].view(weights.shape), weights)
    nowhere = Placement(device.upload(layer.table([])), layer.counts, gpu.real_rows)

    def compute() -> None:
        gpu.kernels.send(x, routing, nowhere, task := host.task(len(x)))
        gpu.kernels.collect(x, None, None, task)

    copying = seconds(lambda: device.wait(ring.fetch(layer, experts, half).filled))
    return Rates(
        host.count * host.size, len(experts) * host.size / copying, len(x) / seconds(compute)
    )
