"""The CPU back end, running each operation at once on weights that it loads and drops again."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ktformats.pack import Pack
from ktformats.parts import Part, TensorSpec, row_runs
from ktformats.tensorfile import Entry
from ktformats.tiles import BLOCK, PANEL, blocks
from ktkernels.memory import Arena
from ktkernels.native import Kernel
from ktkernels.pool import Pool
from ktruntime.model.backend import Experts, Matrices, Routing, Wait
from ktruntime.model.cpu.backend import CpuBackend
from ktruntime.model.cpu.experts import CpuExperts
from ktruntime.model.cpu.reader import PackReader
from ktruntime.model.cpu.recorder import Recorder
from ktruntime.model.runner import Capacity
from ktruntime.step import PAGE

WEIGHTS_AT_ONCE = 1 << 26


class RowReader(PackReader):
    """Presents a run of a dense matrix's rows as a matrix of its own."""

    def __init__(self, pack: Pack, rows: slice) -> None:
        super().__init__(pack, check=False)
        self.rows = rows

    def entry(self, part: str, file: str, name: str) -> Entry:
        whole, per = super().entry(part, file, name), PANEL if name.endswith(".codes") else 1
        start, stop = self.rows.start // per, blocks(self.rows.stop) * BLOCK // per
        shape = (min(stop, whole.shape[0]) - start, *whole.shape[1:])
        return Entry(whole.dtype, shape, whole.offset + start * (whole.size // whole.shape[0]))


class ImmediateRecorder(Recorder):
    def __init__(self, pool: Pool, rows: int) -> None:
        super().__init__(pool)
        self.rows = rows

    def buffer(
        self, *shape: int, dtype: torch.dtype = torch.float32, team: int | None = None
    ) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def stage(self, kernel: Kernel, *arguments: Any, scratch: int = 0) -> None:
        program = self.pool.program()
        program.add(kernel, arguments, row_wise=False, scratch=scratch)
        self.pool.run(program, self.rows)

    row_wise = stage


class StreamingBackend(CpuBackend):
    """For one sequence of `rows` tokens."""

    def __init__(self, pack: Pack, pool: Pool, rows: int) -> None:
        capacity = Capacity(rows, -(-rows // PAGE), rows)
        super().__init__(PackReader(pack, check=False), pool, capacity, kv_bits=16)
        self.recorder = ImmediateRecorder(pool, rows)
        self.routing: Routing | None = None  # the last that its experts were given
        self.renew_memory()

    def renew_memory(self) -> None:
        """An arena is unmapped once the weights in it are dropped, unless it is still in use."""
        self.pool.arenas = [Arena(*arena.nodes) for arena in self.pool.arenas]
        self.pool.shared = Arena(*self.pool.shared.nodes)

    def matrices(self, *specs: TensorSpec) -> Matrices:
        return lambda x: [self._product(spec, x) for spec in specs]

    def _product(self, spec: TensorSpec, x: Tensor) -> Tensor:
        out, whole = x.new_empty(len(x), spec.shape[0]), self.reader
        for rows in row_runs(spec, WEIGHTS_AT_ONCE):
            self.renew_memory()
            self.reader = RowReader(whole.pack, rows)
            product = super().matrices(replace(spec, shape=(rows.stop - rows.start, spec.shape[1])))
            self.reader.read()
            out[:, rows] = product(x)[0]
        self.reader = whole
        return out

    def experts(self, part: Part) -> Experts:
        return StreamedExperts(self, part)


@dataclass
class StreamedExperts:
    ops: StreamingBackend
    part: Part

    def submit(self, x: Tensor, routing: Routing) -> Wait:
        hidden, width = self.part.tensors["down"].shape
        total, self.ops.routing = torch.zeros(x.shape), routing
        for some in routing.ids.unique().split(max(1, WEIGHTS_AT_ONCE // (3 * hidden * width))):
            self.ops.renew_memory()
            experts = CpuExperts(self.ops.recorder, self.ops.reader, self.part, some.tolist())
            self.ops.reader.read()
            total += experts.submit(x, routing)()
        return lambda: total
