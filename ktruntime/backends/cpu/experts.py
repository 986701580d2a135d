"""A layer's routed experts: the pack's blocks, split over this machine's pools."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from ktformats.codecs.tiles import BLOCK, LINE, blocks, deal
from ktformats.parts import Part
from ktkernels.codecs import CODEC_KERNELS
from ktkernels.ops import moe, rowwise
from ktkernels.threads.program import PerPool
from ktruntime.backends.cpu.mapped_experts import MappedExperts
from ktruntime.backends.cpu.matrices import plain_array, quantize_input
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.backends.loader import PackReader
from ktruntime.backends.projections import Projections, Slice
from ktruntime.model.backend import Routing, Wait


class CpuExperts:
    """Holds all experts, or only those in `held`; the others then add nothing.

    With the `prefix` of an MLP's roles, it holds that MLP as its only expert.
    """

    def __init__(
        self,
        recorder: Recorder,
        reader: PackReader,
        part: Part,
        held: Iterable[int] | None = None,
        prefix: str = "",
    ) -> None:
        self.recorder, self.specs = recorder, (specs := Projections.of(part, prefix))
        self.up_encoding, self.down_encoding = map(reader.pack.encoding, (specs.up, specs.down))
        self.count, self.hidden = specs.experts, specs.down.shape[0]
        arenas = recorder.thread_pool.arenas
        self.widest = -(-specs.most_held_blocks // len(arenas)) * BLOCK
        self.tables = PerPool(a.array((self.count, moe.EXPERT_FIELDS), np.int64) for a in arenas)
        self.activation = np.array(specs.activation, np.float32)
        biases = [
            (plain_array(recorder, reader, s), s.shape[0] // self.count) for s in specs.biases
        ]
        self.biases = tuple(biases) or (None,) * 3
        self._memory: list[Slice] = []
        maps = not prefix and part.name in reader.mapped
        self.mapped = MappedExperts(recorder, reader, specs) if maps else None
        for expert in range(self.count) if held is None else held:
            own = specs.held_blocks(expert)
            runs = (own[run.start : run.stop] for run in deal(len(own), len(arenas), expert))
            for pool, run in enumerate(runs):
                if not run:
                    continue
                if self.mapped and expert in self.mapped.ids:
                    arrays = self.mapped.place(pool, expert, run)
                else:
                    arrays = specs.allocate(reader.pack, arenas[pool].array, len(run))
                    specs.request(reader, expert, run, arrays)
                self._memory.append(arrays)
                self.tables[pool][expert] = len(run), run.start, *(a.ctypes.data for a in arrays)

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
            rest = projected, inner, self.activation, self.biases
            layers.append((table, self.count, *codecs, down.rotated, *rest))
            sums.append(recorder.floats(rows, columns, pool=pool))
        scratch = moe.expert_scratch(slots, self.count, max(columns, self.widest))
        if self.mapped:
            self.mapped.fetch(routing)
        recorder.stage(moe.routed_experts, layers, inputs, (*routing, top_k), sums, scratch=scratch)
        total = sums[0][:, : self.hidden]
        for other in sums[1:]:
            recorder.row_wise(rowwise.add, total, other, 1.0, total)
        return lambda: total
