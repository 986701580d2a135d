"""Measures how fast the pool can read memory."""

import time

import numpy as np

from ktkernels.memory import reserve
from ktkernels.native import Kernel
from ktkernels.pointers import Ints, Longs
from ktkernels.pool import Pool
from ktkernels.program import PerTeam
from ktkernels.system import prefetch
from ktkernels.vector import as_ints, load, splat, store
from ktkernels.worker import TEAM_RANK, scratch

LEAST_BYTES, LEAST_BYTES_PER_THREAD = 1 << 30, 64 << 20  # far more than any cache
# (streams for each thread, bytes to prefetch ahead); CPUs differ in which is the fastest.
PATTERNS = ((1, 0), (1, 4096), (2, 0), (4, 0), (4, 2048), (8, 0))


@Kernel
def _sweep(worker: Longs, rows: int, memory: Ints, count: int, streams: int, ahead: int) -> None:
    """Reads `count` integers, or with no streams, writes them."""
    own, total = memory + worker[TEAM_RANK] * count, splat(0)
    for k in range(0, 0 if streams else count, 16):
        store(own + k, splat(k))
    length = count // max(streams, 1) // 16 * 16 - 272  # out of step, or they share cache sets
    for k in range(0, length if streams else 0, 16):
        for stream in range(streams):
            if ahead:
                prefetch(own + (stream * length + k + ahead // 4))
            total += load(own + (stream * length + k))
    store(as_ints(scratch(worker)), total)


class BandwidthProbe:
    """Holds its memory, so that a benchmark can measure again between its own rounds."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._each = max(LEAST_BYTES // pool.threads, LEAST_BYTES_PER_THREAD) // 4096 * 4096
        self._memory = PerTeam(
            reserve(self._each * len(team.cpus), arena.nodes)
            for team, arena in zip(pool.teams, pool.arenas)
        )
        self._seconds(0, 0)

    def measure(self) -> float:
        """Bytes a second, in the best of several access patterns."""
        return self._each * self.pool.threads / min(self._seconds(*p) for p in PATTERNS)

    def _seconds(self, streams: int, ahead: int) -> float:
        program = self.pool.program()
        program.add(_sweep, (self._memory, self._each // 4, streams, ahead), False, 64)
        began = time.perf_counter()
        self.pool.run(program, 1)
        return time.perf_counter() - began


def read_bandwidth(pool: Pool) -> float:
    probe = BandwidthProbe(pool)
    return float(np.median([probe.measure() for _ in range(3)]))
