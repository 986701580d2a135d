"""A layer's routed experts: the pack's blocks, split over this machine's pools."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from torch import Tensor

from ktformats.blocks.dense import PROJECTIONS
from ktformats.codecs.tiles import BLOCK, LINE, PANEL, blocks, deal
from ktformats.pack.layout import pieces
from ktformats.parts import Part
from ktkernels.codecs import CODEC_KERNELS
from ktkernels.ops import moe, rowwise
from ktkernels.threads.memory import Arena
from ktkernels.threads.program import PerPool
from ktruntime.backends.cpu.matrices import quantize_input
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.backends.loader import PackReader, copy_rows
from ktruntime.model.backend import Routing, Wait

BLOCK_PANELS = BLOCK // PANEL


class CpuExperts:
    """Holds all experts, or only those in `held`; the others then add nothing."""

    def __init__(
        self, recorder: Recorder, reader: PackReader, part: Part, held: Iterable[int] | None = None
    ) -> None:
        self.recorder, self._shards = recorder, reader.pack.manifest.shards
        self._request = partial(reader.request, part.name)
        self._gate, self._up, self._down = (part.tensors[role] for role in PROJECTIONS)
        self.up_encoding, self.down_encoding = map(reader.pack.encoding, (self._up, self._down))
        self.count, self.hidden = self._down.experts, self._down.shape[0]
        arenas = recorder.thread_pool.arenas
        self.widest = -(-self._down.most_held_blocks // len(arenas)) * BLOCK
        self.tables = PerPool(a.array((self.count, moe.EXPERT_FIELDS), np.int64) for a in arenas)
        self._memory: list[np.ndarray] = []
        for expert in range(self.count) if held is None else held:
            own = self._down.held_blocks(expert)
            runs = (own[run.start : run.stop] for run in deal(len(own), len(arenas), expert))
            for arena, table, run in zip(arenas, self.tables, runs):
                if run:
                    arrays = self._gate_up(arena, expert, run) + self._down_of(arena, expert, run)
                    table[expert] = len(run), *(array.ctypes.data for array in arrays)
                    self._memory += arrays

    def _gate_up(self, arena: Arena, expert: int, run: range) -> tuple[np.ndarray, np.ndarray]:
        unit = self.up_encoding.codec.unit
        codes = arena.array((2, len(run) * BLOCK_PANELS, blocks(self.hidden), unit))
        scales = arena.array((2, len(run) * BLOCK), np.float32)
        for spec, own_codes, own_scales in zip((self._gate, self._up), codes, scales):
            for piece in pieces(spec, expert, self._shards):
                if piece.rows.start < run.stop and run.start < piece.rows.stop:
                    skip = BLOCK * (run.start - piece.rows.start)
                    self._request(piece.file, piece.codes, copy_rows(own_codes, skip // PANEL))
                    self._request(piece.file, piece.scales, copy_rows(own_scales, skip))
        return codes, scales

    def _down_of(self, arena: Arena, expert: int, run: range) -> tuple[np.ndarray, np.ndarray]:
        unit, rows = self.down_encoding.codec.unit, blocks(self.hidden) * BLOCK
        codes = arena.array((rows // PANEL, len(run) * unit))
        scales = arena.array((rows,), np.float32)
        for piece in pieces(self._down, expert, self._shards):
            low, high = max(run.start, piece.columns.start), min(run.stop, piece.columns.stop)
            if low < high:
                target = codes[:, (low - run.start) * unit : (high - run.start) * unit]
                source = slice(*((end - piece.columns.start) * unit for end in (low, high)))
                self._request(piece.file, piece.codes, copy_rows(target, 0, source))
                if low == run.start:
                    self._request(piece.file, piece.scales, copy_rows(scales))
        return codes, scales

    def submit(self, x: Tensor, routing: Routing) -> Wait:
        recorder, (rows, top_k) = self.recorder, routing.ids.shape
        slots, columns = rows * top_k, blocks(self.hidden) * BLOCK
        up, down = self.up_encoding, self.down_encoding
        inputs = quantize_input(recorder, x, up.rotated)
        codecs = [CODEC_KERNELS[each.format].dispatch(recorder.kernels) for each in (up, down)]
        layers, sums = PerPool(), PerPool()
        for pool, table in enumerate(self.tables):
            projected = recorder.floats(slots, 2 * self.widest, pool=pool)
            inner = recorder.quantized(slots, self.widest + LINE, pool)
            layers.append((table, self.count, *codecs, down.rotated, projected, inner))
            sums.append(recorder.floats(rows, columns, pool=pool))
        scratch = moe.expert_scratch(slots, self.count, max(columns, self.widest))
        recorder.stage(moe.routed_experts, layers, inputs, (*routing, top_k), sums, scratch=scratch)
        total = sums[0][:, : self.hidden]
        for other in sums[1:]:
            recorder.row_wise(rowwise.add, total, other, 1.0, total)
        return lambda: total
