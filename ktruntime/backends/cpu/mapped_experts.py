"""A layer's experts that stay in the pack's files, since RAM has no room for them.

The files are cut by shard and not by pool. So a step first copies those that it needs into a
buffer that all layers share. There they lie as loaded ones do, and so give the same bits.
"""

from collections.abc import Iterator
from itertools import accumulate, chain
from math import gcd
from typing import Any

import numpy as np

from ktformats.pack.layout import shard_file
from ktkernels.ops.fetch import fetch_experts
from ktkernels.threads.program import PerPool
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.backends.loader import PackReader
from ktruntime.backends.mapped import map_file, rows_of
from ktruntime.backends.projections import Projections, Slice
from ktruntime.model.backend import Routing

LONGEST_ROW = 1 << 14  # in bytes, where a copy is contiguous. Workers divide it by rows.


class MappedExperts:
    def __init__(self, recorder: Recorder, reader: PackReader, specs: Projections) -> None:
        self._recorder, self._pack, self._specs = recorder, reader.pack, specs
        pack, part, arenas = reader.pack, specs.down.part, recorder.thread_pool.arenas
        self.ids = frozenset(reader.mapped[part])
        shards = (shard_file(part, shard) for shard in range(pack.manifest.shards))
        names = [name for name in shards if name in pack.manifest.files]
        # They are mapped first, so the check fails if the pack is replaced in between.
        self._files = {n: map_file(pack.folder / n, pack.manifest.files[n].size) for n in names}
        reader.request_check(names)
        if not recorder.staging:
            size = max(_staged_bytes(reader, name, len(arenas)) for name in reader.mapped)
            recorder.staging = [arena.array((size,)) for arena in arenas]
        self._free = list(recorder.staging)
        self._copies = [[list[tuple[int, ...]]() for _ in range(specs.experts)] for _ in arenas]
        self._tables = PerPool()

    def place(self, pool: int, expert: int, run: range) -> Slice:
        """Where that run of blocks will be, in every step that chooses the expert."""

        def take(shape: tuple[int, ...], dtype: type = np.uint8) -> np.ndarray:
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            taken, self._free[pool] = np.split(self._free[pool], [size])
            return taken.view(dtype).reshape(shape)

        target = self._specs.allocate(self._pack, take, len(run))
        self._copies[pool][expert] = [_copy(*pair) for pair in self.pairs(expert, run, target)]
        return target

    def pairs(self, expert: int, run: range, target: Slice) -> Iterator[tuple[np.ndarray, Any]]:
        """Rows of bytes in the files, each with the part of `target` that they fill."""
        part = self._specs.down.part
        for file, name, rows, origin, columns in self._specs.transfers(
            self._pack, expert, run, target
        ):
            source = rows_of(self._files[file], self._pack.entries(part, file)[name])
            low, high = max(0, origin), min(len(source), origin + len(rows))
            yield source[low:high, columns], rows[low - origin : high - origin]

    def fetch(self, routing: Routing) -> None:
        """Records the stage that copies them, once all are placed."""
        experts = self._specs.experts
        for own in self._copies:
            table = np.array([*chain.from_iterable(own)], np.int64)
            self._tables.append((table, np.array([0, *accumulate(map(len, own))]), experts))
        self._copies = []
        arguments = self._tables, routing.ids, routing.ids.shape[1]
        self._recorder.stage(fetch_experts, *arguments, scratch=4 * experts)


def _staged_bytes(reader: PackReader, part: str, pools: int) -> int:
    """The most that one pool needs for a layer."""
    specs = Projections.of(reader.pack.parts[part])
    widest = -(-specs.most_held_blocks // pools)
    return len(reader.mapped[part]) * specs.size(reader.pack, widest)


def _copy(source: np.ndarray, target: np.ndarray) -> tuple[int, ...]:
    """The fields that the kernel reads."""
    if source.flags.c_contiguous and target.flags.c_contiguous:
        width = gcd(source.nbytes, LONGEST_ROW)
        return source.ctypes.data, target.ctypes.data, source.nbytes // width, width, width, width
    strides = source.strides[0], target.strides[0]
    return source.ctypes.data, target.ctypes.data, *source.shape, *strides
