"""The routed experts in host memory: run by the CPU pool beside the GPU, or copied to it."""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from ktformats.codecs.tiles import BLOCK, PANEL, blocks
from ktformats.parts import Part
from ktkernels.ops import moe, rowwise
from ktkernels.threads.program import Program
from ktruntime.backends.cpu.experts import CpuExperts
from ktruntime.backends.cpu.recorder import bytes_at
from ktruntime.backends.cuda.host import Host
from ktruntime.backends.cuda.lanes import Lane, Task
from ktruntime.backends.cuda.matrices import copy_to
from ktruntime.backends.cuda.operands import Bank, PackedShape
from ktruntime.backends.loader import PackReader
from ktruntime.backends.mapped import read_ahead
from ktruntime.backends.projections import Slice


class HostExperts:
    """This rank's slice of all experts of one layer. A slot on the GPU fits the widest."""

    def __init__(
        self,
        host: Host,
        reader: PackReader,
        part: Part,
        only: Sequence[int] | None = None,
        prefix: str = "",
    ) -> None:
        self.host, self.kind = host, part.kind
        self._experts = experts = CpuExperts(host.recorder, reader, part, only, prefix)
        self.count, self.held = experts.count, range(experts.count) if only is None else only
        self.mapped = experts.mapped.ids if experts.mapped else frozenset[int]()
        hidden, width = BLOCK * blocks(experts.hidden), BLOCK * experts.specs.most_held_blocks
        biased = bool(experts.specs.biases)
        self.gate_up = PackedShape(2 * width, hidden, experts.up_encoding, biased)
        self.down = PackedShape(hidden, width, experts.down_encoding, biased)
        self.rotated = experts.up_encoding.rotated  # their input
        self.size = self.gate_up.size + self.down.size  # of one expert
        self._programs = [self._record(lane) for lane in host.lanes]
        self._tasks: dict[tuple[int, int], Task] = {}

    def _record(self, lane: Lane) -> Program:
        recorder = self.host.recorder
        program = recorder.begin()
        total = self._experts.submit(lane.x, lane.routing)()
        recorder.row_wise(rowwise.copy_heads, total, lane.out)
        self.host.scratch = max(self.host.scratch, program.scratch)
        return program

    def task(self, rows: int) -> Task:
        """In the next lane."""
        host, turn = self.host, next(self.host.turns)
        if (turn, rows) not in self._tasks:
            record = host.queue.task(self._programs[turn], rows, turn)
            self._tasks[turn, rows] = Task(host.lanes[turn], record)
        return self._tasks[turn, rows]

    def bank(self, memory: Tensor, count: int) -> Bank:
        down = self.down.view(memory[count * self.gate_up.size :], count)
        return Bank(self.gate_up.view(memory, count), down, self._experts.specs.activation)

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

    def _all_biases(self) -> list[Tensor]:
        """Of gate, up and down, expert by expert."""
        arrays = (each[0] for each in self._experts.biases if each)
        return [torch.from_numpy(array).view(torch.float32).flatten() for array in arrays]

    def _bias_targets(self, expert: int, bank: Bank, slot: int) -> list[tuple[Tensor, int]]:
        """Zeroes a slot's biases. Returns where each goes, and where it begins among all."""
        if bank.gate_up.biases is None or bank.down.biases is None:
            return []
        specs = self._experts.specs
        (width, hidden), (rows, _) = specs.gate.shape, specs.gate.held_of(expert)
        halves = bank.gate_up.biases[slot].zero_().view(2, -1)[:, : len(rows)]
        down = bank.down.biases[slot].zero_()[: hidden if 0 in rows else 0]  # one rank adds it
        return [*((half, expert * width + rows.start) for half in halves), (down, expert * hidden)]

    def _target(self, bank: Bank, slot: int, count: int) -> Slice:
        """A slot's first blocks."""
        return Slice(
            bank.gate_up.codes[slot].unflatten(0, (2, -1))[:, : count * BLOCK // PANEL],
            bank.gate_up.scales[slot].view(2, -1)[:, : count * BLOCK],
            bank.down.codes[slot].flatten(1),
            bank.down.scales[slot],
        )

    def _copy_loaded(self, expert: int, bank: Bank, slot: int) -> None:
        """Puts the pools' slices together."""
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

    def _copy_mapped(self, expert: int, bank: Bank, slot: int) -> None:
        """Straight from the files, since the CPU's buffer changes with every layer."""
        mapped, run = self._experts.mapped, self._experts.specs.held_blocks(expert)
        assert mapped
        pairs = list(mapped.pairs(expert, run, self._target(bank, slot, len(run)))) if run else []
        for rows, _ in pairs:
            read_ahead(rows.ctypes.data, (len(rows) - 1) * rows.strides[0] + rows.shape[1])
        for rows, target in pairs:
            source = torch.from_numpy(rows).view(target.dtype).view(target.shape)
            target.copy_(source, non_blocking=True)

    def copy(self, expert: int, bank: Bank, slot: int) -> None:
        """Queues the copies that fill a slot."""
        (self._copy_mapped if expert in self.mapped else self._copy_loaded)(expert, bank, slot)
        scales = bank.gate_up.scales[slot].view(2, -1)
        rows = BLOCK * len(self._experts.specs.held_blocks(expert))
        if rows < scales.shape[1]:  # whatever codes the slot still has then add nothing
            scales[:, rows:].zero_()
        if not rows:
            bank.down.scales[slot].zero_()
        for biases, (own, at) in zip(self._all_biases(), self._bias_targets(expert, bank, slot)):
            own.copy_(biases[at : at + len(own)], non_blocking=True)

    def request(self, reader: PackReader, expert: int, bank: Bank, slot: int) -> None:
        """Has the reader put an expert straight into a slot that is still zero."""
        if run := self._experts.specs.held_blocks(expert):
            target = self._target(bank, slot, len(run))
            self._experts.specs.request(reader, expert, run, target, copy_to)
        targets = self._bias_targets(expert, bank, slot)
        for spec, (own, at) in zip(self._experts.specs.biases, targets):
            reader.request_plain(spec, copy_to(own, at))

    def addresses(self) -> Iterator[range]:
        """Of what is in RAM."""
        loaded = (expert for expert in self.held if expert not in self.mapped)
        slices = (own for expert in loaded for _, *own in self._slices(expert))
        for array in chain(self._all_biases(), chain.from_iterable(slices)):
            yield range(array.data_ptr(), array.data_ptr() + array.nbytes)


def whole_pages(addresses: Iterable[range]) -> list[range]:
    """Few spans that do not overlap, so that each array lies within one of them."""
    spans: list[range] = []
    for each in sorted(addresses, key=lambda each: each.start):
        start = each.start - each.start % mmap.PAGESIZE
        stop = each.stop + -each.stop % mmap.PAGESIZE
        if spans and start <= spans[-1].stop:
            spans[-1] = range(spans[-1].start, max(stop, spans[-1].stop))
        else:
            spans.append(range(start, stop))
    return spans
