"""Measures how fast the pool can read memory."""

import time

import numpy as np

from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import Ints, Longs
from ktkernels.compiler.system import prefetch
from ktkernels.threads.memory import reserve
from ktkernels.threads.program import PerPool
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.worker import POOL_RANK, scratch

LEAST_BYTES, LEAST_BYTES_PER_THREAD = 1 << 30, 64 << 20  # far more than any cache
# (streams for each thread, bytes to prefetch ahead); CPUs differ in which is the fastest.
PATTERNS = ((1, 0), (1, 4096), (2, 0), (4, 0), (4, 2048), (8, 0))


@Kernel
def _sweep(worker: Longs, rows: int, memory: Ints, count: int, streams: int, ahead: int) -> None:
    """Reads `count` integers, or with no streams, writes them."""
    own, total = memory + worker[POOL_RANK] * count, v.splat(0)
    for k in range(0, 0 if streams else count, 16):
        v.store(own + k, v.splat(k))
    length = count // max(streams, 1) // 16 * 16 - 272  # out of step, or they share cache sets
    for k in range(0, length if streams else 0, 16):
        for stream in range(streams):
            if ahead:
                prefetch(own + (stream * length + k + ahead // 4))
            total += v.load(own + (stream * length + k))
    v.store(v.as_ints(scratch(worker)), total)


class BandwidthProbe:
    """Holds its memory, so that a benchmark can measure again between its own rounds."""

    def __init__(self, thread_pool: ThreadPool, least_bytes: int = LEAST_BYTES) -> None:
        self.thread_pool = thread_pool
        self._each = max(least_bytes // thread_pool.threads, LEAST_BYTES_PER_THREAD) // 4096 * 4096
        self._memory = PerPool(
            reserve(self._each * len(pool.cpus), arena.nodes)
            for pool, arena in zip(thread_pool.pools, thread_pool.arenas)
        )
        self._seconds(0, 0)

    def measure(self) -> float:
        """Bytes a second, in the best of several access patterns."""
        return self._each * self.thread_pool.threads / min(self._seconds(*p) for p in PATTERNS)

    def _seconds(self, streams: int, ahead: int) -> float:
        program = self.thread_pool.program()
        program.add(_sweep, (self._memory, self._each // 4, streams, ahead), False, 64)
        began = time.perf_counter()
        self.thread_pool.run(program, 1)
        return time.perf_counter() - began


def read_bandwidth(thread_pool: ThreadPool) -> float:
    probe = BandwidthProbe(thread_pool)
    return float(np.median([probe.measure() for _ in range(3)]))
