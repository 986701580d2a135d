"""A worker's record, and how workers divide work items and wait for each other.

The records of all workers lie side by side. Nothing here has a cache line that all of them write.
"""

from ktkernels.compiler import vector as v
from ktkernels.compiler.native import helper
from ktkernels.compiler.pointers import Bytes, Longs
from ktkernels.compiler.system import FUTEX_WAIT, FUTEX_WAKE, acquire, atomic_add, futex, pause

# Fields that only the owner touches. Each count of barriers follows its group's rank and size.
RANK, SIZE, BARRIERS, POOL_RANK, POOL_SIZE, POOL_BARRIERS = range(6)
POOL, SCRATCH, SPINS, PHASE, VICTIM = range(6, 11)
# Fields that others write, 128 bytes apart: two item counters, then a flag per barrier round.
SPACING, ROUNDS = 16, 12
COUNTERS = SPACING
FLAGS = COUNTERS + 2 * SPACING
RECORD = FLAGS + 2 * ROUNDS * SPACING

ALL, OWN_POOL = RANK, POOL_RANK  # the two groups that a worker belongs to
MOST_VICTIMS = 8  # looking further for work costs more than it finds


@helper
def scratch(worker: Longs) -> Bytes:
    return v.as_bytes(worker[SCRATCH])


@helper
def my_rows(worker: Longs, rows: int) -> range:
    """The same in every row-wise stage, so that those need no barrier between them."""
    rank, size = worker[RANK], worker[SIZE]
    return range((rows * rank + size - 1) // size, (rows * (rank + 1) + size - 1) // size)


@helper
def claim(worker: Longs, group: int, count: int) -> int:
    """The next of the group's `count` items, or -1: its own first, then stolen ones."""
    size, pool_size = worker[group + 1], worker[POOL_SIZE]
    while worker[VICTIM] < min(pool_size, MOST_VICTIMS):
        offset = worker[VICTIM]
        if worker[POOL_RANK] + offset >= pool_size:
            offset -= pool_size
        rank = worker[group] + offset
        start, stop = count * rank // size, count * (rank + 1) // size
        counter = worker + (offset * RECORD + COUNTERS + worker[PHASE] * SPACING)
        if start + acquire(counter) < stop:
            item = start + atomic_add(counter, 1)
            if item < stop:
                return item
        worker[VICTIM] += 1
    return -1


@helper
def barrier(worker: Longs, group: int) -> None:
    """A dissemination barrier: in each round, signal one worker and wait for another."""
    # The counters take turns, so that one is reset while neighbours may still use the other.
    worker[PHASE], worker[VICTIM] = 1 - worker[PHASE], 0
    worker[COUNTERS + worker[PHASE] * SPACING] = 0
    rank, size, count = worker[group], worker[group + 1], worker[group + 2] + 1
    worker[group + 2] = count
    flag, distance = worker + (FLAGS + (0 if group == ALL else ROUNDS * SPACING)), 1
    while distance < size:
        offset = distance if rank + distance < size else distance - size
        advance(flag + offset * RECORD, flag + (offset * RECORD + 1))
        wait_while(worker, flag, count - 1, flag + 1)
        flag, distance = flag + SPACING, 2 * distance


@helper
def advance(word: Longs, sleepers: Longs) -> None:
    atomic_add(word, 1)
    if acquire(sleepers):
        futex(word, FUTEX_WAKE, 0x7FFFFFFF)


@helper
def wait_while(worker: Longs, word: Longs, value: int, sleepers: Longs) -> None:
    """Spins briefly, then sleeps until someone advances the word."""
    spins = worker[SPINS]
    while acquire(word) == value:
        spins -= 1
        if spins > 0:
            pause()
        else:
            atomic_add(sleepers, 1)
            futex(word, FUTEX_WAIT, value)
            atomic_add(sleepers, -1)
