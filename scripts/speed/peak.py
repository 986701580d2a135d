"""The most INT8 operations a second that the pool's cores can do: no loads, no other work."""

import time
import zlib
from pathlib import Path

from numba import types
from numba.core.cgutils import alloca_once_value, for_range

from ktkernels import emit
from ktkernels.emit import INTS, Builder, Value
from ktkernels.isa import amx, avx2, avx512vnni
from ktkernels.native import Kernel
from ktkernels.pointers import Bytes, Longs
from ktkernels.pool import Pool
from ktkernels.system import assembly
from ktkernels.worker import scratch

TURNS = 2_000_000
# Instruction set: (its dot product, independent sums)
VECTOR_SETS = {"avx512vnni": (avx512vnni.dot, 24), "avx2": (avx2.dot, 6)}


def _kernel(name: str) -> tuple[Kernel, int]:
    """And the operations in one turn of its loop."""

    @emit.operation(types.void)
    def spin(b: Builder, memory: Value) -> None:
        if name == "amx":
            with for_range(b, emit.I64(TURNS)):
                for tile in range(4):
                    assembly(b, f"tdpbsud %tmm{6 + tile % 2}, %tmm{4 + tile // 2}, %tmm{tile}")
            return assembly(b, "tilerelease")
        dot, count = VECTOR_SETS[name]
        places = [emit.at(b, memory, 64 * i) for i in range(count + 1)]
        weights, *sums = (alloca_once_value(b, emit.read(b, place, INTS)) for place in places)
        with for_range(b, emit.I64(TURNS)):
            for cell in sums:
                b.store(dot(b, b.load(cell), b.load(weights), b.load(cell)), cell)
        for place, cell in zip(places, sums):
            emit.write(b, place, b.load(cell))
        return None

    def vectors(worker: Longs, rows: int) -> None:
        spin(scratch(worker))

    def tiles(worker: Longs, rows: int) -> None:
        memory: Bytes = scratch(worker)
        amx.configure_full_tiles(memory)
        spin(memory)

    variant = f"{name}-{zlib.crc32(Path(__file__).read_bytes())}"
    if name == "amx":
        return Kernel(tiles, variant), 4 * 2 * 16 * 16 * 64
    return Kernel(vectors, variant), VECTOR_SETS[name][1] * 2 * 64


class PeakProbe:
    def __init__(self, pool: Pool) -> None:
        self.pool, self._program = pool, pool.program()
        kernel, self._operations = _kernel(pool.kernels.name)
        self._program.add(kernel, (), False, 4096)

    def measure(self) -> float:
        began = time.perf_counter()
        self.pool.run(self._program, 1)
        return self.pool.threads * TURNS * self._operations / (time.perf_counter() - began)
