"""Copies the mapped experts that a step has chosen to where `routed_experts` expects them."""

from mmap import PAGESIZE
from typing import NamedTuple

from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Ints, Longs
from ktkernels.compiler.system import will_need
from ktkernels.threads.worker import POOL_RANK, POOL_SIZE, scratch

# A copy moves some rows. Its fields but ROWS are in bytes.
SOURCE, TARGET, ROWS, WIDTH, SOURCE_STRIDE, TARGET_STRIDE, COPY_FIELDS = range(7)
READ_AHEAD = 128 << 10  # Linux cuts one advice off at the disk's limit, which is at least this


class Copies(NamedTuple):
    """Of one pool."""

    table: Longs
    starts: Longs  # the first of each expert's, and then their number
    experts: int


@helper
def _read_ahead(start: int, stop: int) -> None:
    for address in range(start - start % PAGESIZE, stop, READ_AHEAD):
        will_need(address, min(READ_AHEAD, stop - address))


@Kernel
def fetch_experts(worker: Longs, rows: int, copies: Copies, ids: Ints, top_k: int) -> None:
    """The disk is asked for all of them, before any is waited for."""
    table, starts, experts = copies
    chosen, rank, workers = v.as_ints(scratch(worker)), worker[POOL_RANK], worker[POOL_SIZE]
    for expert in range(experts):
        chosen[expert] = 0
    for slot in range(rows * top_k):
        if 0 <= ids[slot] < experts:
            chosen[ids[slot]] = 1
    for asked in range(2):
        for expert in range(experts):
            for index in range(starts[expert], starts[expert + chosen[expert]]):
                copy = table + index * COPY_FIELDS
                source, stride, width = copy[SOURCE], copy[SOURCE_STRIDE], copy[WIDTH]
                first, stop = copy[ROWS] * rank // workers, copy[ROWS] * (rank + 1) // workers
                if asked:
                    for row in range(first, stop):
                        target = v.as_bytes(copy[TARGET] + row * copy[TARGET_STRIDE])
                        v.copy(target, v.as_bytes(source + row * stride), width)
                elif first < stop:
                    _read_ahead(source + first * stride, source + (stop - 1) * stride + width)
