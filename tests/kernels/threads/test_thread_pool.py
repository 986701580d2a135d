import os
import threading
import time
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import Longs
from ktkernels.compiler.system import acquire, atomic_add
from ktkernels.threads.bandwidth import BandwidthProbe
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import deal_threads, read_topology
from ktkernels.threads.worker import ALL, OWN_POOL, POOL, RANK, barrier, claim


def count_items(worker: Longs, rows: int, counts: Longs, pools: int, misses: Longs) -> None:
    """Each pool takes every item once, and then all workers together do."""
    for turn in range(2):
        group = ALL if turn else OWN_POOL
        own = counts + (pools if turn else worker[POOL]) * rows
        while True:
            item = claim(worker, group, rows)
            if item < 0:
                break
            atomic_add(own + item, 1)
        barrier(worker, group)
        for item in range(rows):
            atomic_add(misses, own[item] != own[0])


def dawdle(worker: Longs, rows: int, released: Longs) -> None:
    while worker[RANK] == 0 and not acquire(released):
        pass


def fall_asleep(threads):
    def asleep(thread):
        stat = Path(f"/proc/self/task/{thread.native_id}/stat").read_text()
        return stat.rpartition(")")[2].split()[0] == "S"

    return any(time.sleep(0.05) or all(map(asleep, threads)) for _ in range(200))


@pytest.fixture(scope="module")
def counting():
    # The cache knows nothing of this file's changes.
    return Kernel(count_items, str(zlib.crc32(Path(__file__).read_bytes())))


@pytest.mark.parametrize(("threads", "pool_count"), [(1, 1), (2, 1), (2, 2), (7, 3), (24, 2)])
def test_every_item_is_taken_once_and_barriers_hold(counting, threads, pool_count):
    with closing(
        ThreadPool(deal_threads(read_topology(), threads, pool_count, oversubscribe=True))
    ) as thread_pool:
        for rows in (1, 5, 1000):
            counts, misses = np.zeros((pool_count + 1, rows), np.int64), np.zeros(1, np.int64)
            program = thread_pool.program()
            for _ in range(3):
                program.add(counting, (counts, pool_count, misses), False, 0)
            for _ in range(10):
                thread_pool.run(program, rows)
            assert (counts == 30).all() and not misses


def test_workers_are_pinned_rest_when_idle_and_end_on_close(counting):
    mask, before = os.sched_getaffinity(0), set(threading.enumerate())
    thread_pool = ThreadPool(pools := deal_threads(read_topology(), 3, oversubscribe=True))
    program, counts = thread_pool.program(), np.zeros(3, np.int64)
    program.add(counting, (counts, 1, counts[2:]), False, 0)
    thread_pool.run(program, 1)
    workers = set(threading.enumerate()) - before
    pins = sorted(cpu for thread in workers for cpu in os.sched_getaffinity(thread.native_id))
    assert pins == sorted(cpu for pool in pools for cpu in pool.cpus)[1:]
    assert os.sched_getaffinity(0) == mask
    assert fall_asleep(workers)
    thread_pool.run(program, 1)
    assert counts[0] == 2
    thread_pool.close()
    assert not any(thread.is_alive() for thread in workers)
    with pytest.raises(RuntimeError, match="closed"):
        thread_pool.run(program, 1)


def test_a_worker_gives_up_its_core_while_another_is_late():
    """A late worker has usually lost its core to another program."""
    before, released = set(threading.enumerate()), np.zeros(1, np.int64)
    with closing(ThreadPool(deal_threads(read_topology(), 2, oversubscribe=True))) as thread_pool:
        workers, program = set(threading.enumerate()) - before, thread_pool.program()
        late = Kernel(dawdle, str(zlib.crc32(Path(__file__).read_bytes())))
        program.add(late, (released,), False, 0)
        (leader := threading.Thread(target=thread_pool.run, args=(program, 1))).start()
        time.sleep(0.2)
        rested, released[0] = fall_asleep(workers), 1
        leader.join()
    assert rested


def test_the_bandwidth_probe_gives_a_rate():
    with closing(ThreadPool(deal_threads(read_topology()))) as thread_pool:
        assert 0 < BandwidthProbe(thread_pool, least_bytes=0).measure() < float("inf")
