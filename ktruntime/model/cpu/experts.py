"""A layer's routed experts: the pack's blocks, dealt to the teams that this machine has."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from ktformats.layout import pieces
from ktformats.parts import PROJECTIONS, Part, TensorSpec
from ktformats.tiles import BLOCK, PANEL, UNIT_BYTES, blocks, deal
from ktkernels import moe, rowwise
from ktkernels.memory import Arena
from ktkernels.program import PerTeam
from ktkernels.tiles import LINE
from ktruntime.model.backend import Routing, Wait
from ktruntime.model.cpu.matrices import quantize_input
from ktruntime.model.cpu.reader import PackReader, copy_rows
from ktruntime.model.cpu.recorder import Recorder, strided

BLOCK_PANELS = BLOCK // PANEL


class CpuExperts:
    """Holds all experts, or only those in `held`; the others then add nothing."""

    def __init__(
        self, recorder: Recorder, reader: PackReader, part: Part, held: Iterable[int] | None = None
    ) -> None:
        self.recorder, self._reader = recorder, reader
        self._gate, self._up, self._down = (part.tensors[role] for role in PROJECTIONS)
        self.up_encoding, self.down_encoding = map(reader.pack.encoding, (self._up, self._down))
        self.count, self.hidden = self._down.experts, self._down.shape[0]
        arenas = recorder.pool.arenas
        self.widest = -(-self._down.most_held_blocks // len(arenas)) * BLOCK
        self.tables = PerTeam(a.array((self.count, moe.EXPERT_FIELDS), np.int64) for a in arenas)
        self._memory: list[np.ndarray] = []
        for expert in range(self.count) if held is None else held:
            own = self._down.held_blocks(expert)
            runs = (own[run.start : run.stop] for run in deal(len(own), len(arenas), expert))
            for arena, table, run in zip(arenas, self.tables, runs):
                if run:
                    arrays = (
                        *self._gate_up(arena, expert, run),
                        *self._down_slice(arena, expert, run),
                    )
                    table[expert] = len(run), *(array.ctypes.data for array in arrays)
                    self._memory += arrays

    def _gate_up(self, arena: Arena, expert: int, run: range) -> tuple[np.ndarray, np.ndarray]:
        unit = UNIT_BYTES[self.up_encoding.bits]
        codes = arena.array((2, len(run) * BLOCK_PANELS, blocks(self.hidden), unit))
        scales = arena.array((2, len(run) * BLOCK), np.float32)
        for spec, own_codes, own_scales in zip((self._gate, self._up), codes, scales):
            for piece in pieces(spec, expert, self._reader.pack.manifest.shards):
                if piece.rows.start < run.stop and run.start < piece.rows.stop:
                    origin, file = run.start - piece.rows.start, (spec.part, piece.file)
                    self._reader.request(
                        *file, piece.codes, copy_rows(own_codes, origin * BLOCK_PANELS)
                    )
                    self._reader.request(*file, piece.scales, copy_rows(own_scales, origin * BLOCK))
        return codes, scales

    def _down_slice(self, arena: Arena, expert: int, run: range) -> tuple[np.ndarray, np.ndarray]:
        spec: TensorSpec = self._down
        unit, rows = UNIT_BYTES[self.down_encoding.bits], blocks(self.hidden) * BLOCK
        codes = arena.array((rows // PANEL, len(run) * unit))
        scales = arena.array((rows,), np.float32)
        for piece in pieces(spec, expert, self._reader.pack.manifest.shards):
            low, high = max(run.start, piece.columns.start), min(run.stop, piece.columns.stop)
            if low < high:
                target = codes[:, (low - run.start) * unit : (high - run.start) * unit]
                source = slice(*((end - piece.columns.start) * unit for end in (low, high)))
                self._reader.request(
                    spec.part, piece.file, piece.codes, copy_rows(target, 0, source)
                )
                if low == run.start:
                    self._reader.request(spec.part, piece.file, piece.scales, copy_rows(scales))
        return codes, scales

    def submit(self, x: Tensor, routing: Routing) -> Wait:
        recorder, (rows, top_k) = self.recorder, routing.ids.shape
        teams, slots, units = range(len(self.tables)), rows * top_k, blocks(self.hidden)
        inputs = quantize_input(recorder, x, self.up_encoding.rotated)
        projected = PerTeam(recorder.floats(slots, 2 * self.widest, team=team) for team in teams)
        inner = PerTeam(recorder.quantized(slots, self.widest + LINE, team) for team in teams)
        sums = PerTeam(recorder.floats(rows, units * BLOCK, team=team) for team in teams)
        recorder.stage(
            moe.routed_experts,
            *(inputs, routing.ids, routing.shares, top_k, self.tables, self.count, units),
            *(self.up_encoding.bits, self.down_encoding.bits, self.down_encoding.rotated),
            *(
                projected,
                projected[0].stride(0),
                inner,
                inner[0].stride(0),
                sums,
                sums[0].stride(0),
            ),
            scratch=moe.expert_scratch(slots, self.count, max(units * BLOCK, self.widest)),
        )
        total = sums[0][:, : self.hidden]
        for other in sums[1:]:
            arguments = *strided(total), *strided(other), self.hidden, 1.0, *strided(total)
            recorder.row_wise(rowwise.add, *arguments)
        return lambda: total
