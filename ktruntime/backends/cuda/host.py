"""The routed experts in host memory: run by the CPU pool beside the GPU, or copied to it."""

import math
import mmap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.codecs.tiles import BLOCK, PANEL, blocks
from ktformats.parts import Part
from ktkernels.compiler.native import Kernel
from ktkernels.isa import KernelSet
from ktkernels.ops import moe, rowwise
from ktkernels.threads import tasks
from ktkernels.threads.program import Program
from ktkernels.threads.thread_pool import ThreadPool
from ktruntime.backends.cpu.experts import CpuExperts
from ktruntime.backends.cpu.recorder import Recorder, bytes_at
from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.operands import Bank, PackedShape
from ktruntime.backends.loader import PackReader
from ktruntime.common.torch_threads import one_torch_thread
from ktruntime.model.backend import Routing, Wait

LANES = 4  # a layer's two tasks are submitted while the deferred one before them is still out


class TaskRecorder(Recorder):
    """Tasks run one after the other, so all programs work in the same buffers."""

    def __init__(self, thread_pool: ThreadPool, kernels: KernelSet | None) -> None:
        super().__init__(thread_pool, kernels)
        self._buffers: dict[tuple[Any, ...], Tensor] = {}

    def begin(self) -> Program:
        self._program, self._used = self.thread_pool.program(), 0
        return self._program

    def buffer(
        self, *shape: int, dtype: torch.dtype = torch.float32, pool: int | None = None
    ) -> Tensor:
        self._used += 1
        if (key := (self._used, shape, dtype, pool)) not in self._buffers:
            arena = self.thread_pool.shared if pool is None else self.thread_pool.arenas[pool]
            memory = arena.array((math.prod(shape) * dtype.itemsize,))
            self._buffers[key] = torch.from_numpy(memory).view(dtype).view(shape)
        return self._buffers[key]

    def stage(self, kernel: Kernel, *arguments: Any, scratch: int = 0) -> None:
        self._program.add(kernel, arguments, row_wise=False, scratch=scratch)


class Lane:
    """The pinned buffers of one task. They are sized by tokens, and graphs hold their addresses."""

    def __init__(self, device: CudaDevice, model: Architecture, rows: int) -> None:
        self.x, self.out = (device.pinned((rows, model.hidden)) for _ in range(2))
        routes = rows, model.router.top_k
        self.routing = Routing(device.pinned(routes, torch.int32), device.pinned(routes))
        self.latest: np.ndarray | None = None


class Host:
    """The CPU's side of the engine. It owns the thread pool and the device."""

    def __init__(
        self,
        gpu: GpuContext,
        thread_pool: ThreadPool,
        model: Architecture,
        rows: int,
        kernels: KernelSet | None = None,
    ) -> None:
        self.gpu, self.device, self.rows = gpu, gpu.device, rows
        self.thread_pool, self.recorder = thread_pool, TaskRecorder(thread_pool, kernels)
        self.lanes = [Lane(gpu.device, model, rows) for _ in range(LANES)]
        self.turns, self.scratch = cycle(range(LANES)), 0
        self.queue, self.closing = tasks.TaskQueue(thread_pool), ExitStack()
        self.closing.enter_context(one_torch_thread())  # every step runs some torch on the host
        for close in (thread_pool.close, self.queue.close, gpu.device.close):
            self.closing.callback(close)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Tasks may be queued inside. None is left afterwards, even after an error."""
        with self.thread_pool.reserved(self.scratch), self.device.active():
            try:
                yield
            finally:
                self.device.finish()
                for lane in self.lanes:
                    if lane.latest is not None:
                        tasks.wait(lane.latest)


class HostExperts:
    """This rank's slice of all experts of one layer. A slot on the GPU fits the widest."""

    def __init__(
        self, host: Host, reader: PackReader, part: Part, only: Sequence[int] | None = None
    ) -> None:
        self.host = host
        self._experts = experts = CpuExperts(host.recorder, reader, part, only)
        self.count, self.held = experts.count, only or range(experts.count)
        hidden, width = (
            BLOCK * blocks(experts.hidden),
            BLOCK * part.tensors["down"].most_held_blocks,
        )
        self.gate_up = PackedShape(2 * width, hidden, experts.up_encoding)
        self.down = PackedShape(hidden, width, experts.down_encoding)
        self.size = self.gate_up.size + self.down.size  # of one expert
        self._programs = [self._record(lane) for lane in host.lanes]
        self._tasks: dict[tuple[int, int], np.ndarray] = {}

    def _record(self, lane: Lane) -> Program:
        recorder = self.host.recorder
        program = recorder.begin()
        total = self._experts.submit(lane.x, lane.routing)()
        recorder.row_wise(rowwise.copy_heads, total, lane.out)
        self.host.scratch = max(self.host.scratch, program.scratch)
        return program

    def submit(self, x: Tensor, routing: Routing) -> Wait:
        """Takes and gives tensors on the GPU. Nothing here holds the calling thread."""
        host, rows, turn = self.host, len(x), next(self.host.turns)
        lane = host.lanes[turn]
        if (turn, rows) not in self._tasks:
            self._tasks[turn, rows] = host.queue.task(self._programs[turn], rows)
        task = lane.latest = self._tasks[turn, rows]
        lane.x[:rows].copy_(x, non_blocking=True)
        lane.routing.ids[:rows].copy_(routing.ids, non_blocking=True)
        lane.routing.topk_weights[:rows].copy_(routing.topk_weights, non_blocking=True)
        host.device.call(tasks.submit, task)

        def wait() -> Tensor:
            host.device.call(tasks.wait, task)
            return host.device.empty(x.shape).copy_(lane.out[:rows], non_blocking=True)

        return wait

    def bank(self, memory: Tensor, count: int, hadamard: Tensor) -> Bank:
        down = self.down.view(memory[count * self.gate_up.size :], count, hadamard)
        return Bank(self.gate_up.view(memory, count, hadamard), down)

    def _slices(self, expert: int) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
        """Each pool's slice: its blocks, then codes and scales of gate and up, and of down."""
        (panels, _, unit), up_panel = self.down.codes, self.gate_up.codes[1:]
        for table in self._experts.tables:
            row = table[expert].tolist()
            if count := row[moe.BLOCKS]:
                yield (
                    count,
                    bytes_at(row[moe.GATE_UP], 2, count * BLOCK // PANEL, *up_panel),
                    bytes_at(row[moe.GATE_UP_SCALES], 2, 4 * count * BLOCK).view(torch.float32),
                    bytes_at(row[moe.DOWN], panels, count, unit),
                    bytes_at(row[moe.DOWN_SCALES], 4 * self.down.rows).view(torch.float32),
                )

    def copy(self, expert: int, bank: Bank, slot: int) -> None:
        """Queues the copies that put the pools' slices together in a slot."""
        codes = bank.gate_up.codes[slot].unflatten(0, (2, -1))
        scales, first = bank.gate_up.scales[slot].view(2, -1), 0
        for count, up_codes, up_scales, down_codes, down_scales in self._slices(expert):
            start, stop = first * BLOCK, (first + count) * BLOCK
            for half in range(2):
                codes[half, start // PANEL : stop // PANEL].copy_(up_codes[half], non_blocking=True)
            scales[:, start:stop].copy_(up_scales, non_blocking=True)
            bank.down.codes[slot, :, first : first + count].copy_(down_codes, non_blocking=True)
            if first == 0:
                bank.down.scales[slot].copy_(down_scales, non_blocking=True)
            first += count
        if first * BLOCK < scales.shape[1]:  # whatever codes the slot still has then add nothing
            scales[:, first * BLOCK :].zero_()
        if first == 0:
            bank.down.scales[slot].zero_()

    def addresses(self) -> Iterator[range]:
        for expert in range(self.count):
            for _, *arrays in self._slices(expert):
                yield from (range(a.data_ptr(), a.data_ptr() + a.nbytes) for a in arrays)


def whole_pages(addresses: Iterable[range]) -> list[range]:
    """Few spans that do not overlap, so that each array lies within one of them."""
    spans: list[range] = []
    for each in sorted(addresses, key=lambda each: each.start):
        start, stop = (
            each.start - each.start % mmap.PAGESIZE,
            each.stop + -each.stop % mmap.PAGESIZE,
        )
        if spans and start <= spans[-1].stop:
            spans[-1] = range(spans[-1].start, max(stop, spans[-1].stop))
        else:
            spans.append(range(start, stop))
    return spans
