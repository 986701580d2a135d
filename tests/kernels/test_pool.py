import os
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from ktkernels import native
from ktkernels.bandwidth import BandwidthProbe
from ktkernels.native import Kernel
from ktkernels.pointers import Longs
from ktkernels.pool import Pool
from ktkernels.system import atomic_add
from ktkernels.topology import deal_threads, read_topology
from ktkernels.worker import ALL, OWN_TEAM, TEAM, barrier, claim


def count_items(worker: Longs, rows: int, counts: Longs, teams: int, misses: Longs) -> None:
    """Each team takes every item once, and then all workers together do."""
    for turn in range(2):
        group = ALL if turn else OWN_TEAM
        own = counts + (teams if turn else worker[TEAM]) * rows
        while True:
            item = claim(worker, group, rows)
            if item < 0:
                break
            atomic_add(own + item, 1)
        barrier(worker, group)
        for item in range(rows):
            atomic_add(misses, own[item] != own[0])


@pytest.fixture(scope="module")
def counting():
    kernel = Kernel(count_items)
    with pytest.MonkeyPatch.context() as patch:  # the cache knows nothing of this file's changes
        patch.setattr(native, "cache_folder", lambda: None)
        assert kernel.address
    return kernel


@pytest.mark.parametrize(("threads", "pools"), [(1, 1), (2, 1), (2, 2), (7, 3), (24, 2)])
def test_every_item_is_taken_once_and_barriers_hold(counting, threads, pools):
    with closing(Pool(deal_threads(read_topology(), threads, pools, oversubscribe=True))) as pool:
        for rows in (1, 5, 1000):
            counts, misses = np.zeros((pools + 1, rows), np.int64), np.zeros(1, np.int64)
            program = pool.program()
            for _ in range(3):
                program.add(counting, (counts, pools, misses), False, 0)
            for _ in range(10):
                pool.run(program, rows)
            assert (counts == 30).all() and not misses


def test_workers_are_pinned_rest_when_idle_and_end_on_close(counting):
    mask, before = os.sched_getaffinity(0), set(threading.enumerate())
    pool = Pool(teams := deal_threads(read_topology(), 3, oversubscribe=True))
    program, counts = pool.program(), np.zeros(3, np.int64)
    program.add(counting, (counts, 1, counts[2:]), False, 0)
    pool.run(program, 1)
    workers = set(threading.enumerate()) - before
    pins = sorted(cpu for thread in workers for cpu in os.sched_getaffinity(thread.native_id))
    assert pins == sorted(cpu for team in teams for cpu in team.cpus)[1:]
    assert os.sched_getaffinity(0) == mask

    def asleep(thread):
        with open(f"/proc/self/task/{thread.native_id}/stat") as stat:  # noqa: PTH123
            return stat.read().rpartition(")")[2].split()[0] == "S"

    assert any(time.sleep(0.05) or all(map(asleep, workers)) for _ in range(200))
    pool.run(program, 1)
    assert counts[0] == 2
    pool.close()
    assert not any(thread.is_alive() for thread in workers)
    with pytest.raises(RuntimeError, match="closed"):
        pool.run(program, 1)


def test_compiled_kernels_are_reused_unless_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "cache_folder", lambda: tmp_path)
    assert native.cached("kernel", lambda: b"first") == b"first"
    assert native.cached("kernel", lambda: b"second") == b"first"
    (tmp_path / "kernel").write_bytes((tmp_path / "kernel").read_bytes()[:-1])
    assert native.cached("kernel", lambda: b"third") == b"third"


def test_an_unusable_cache_folder_falls_back_loudly(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(native.tempfile, "gettempdir", lambda: str(tmp_path))
    assert tmp_path in native.cache_folder.__wrapped__().parents
    assert "XDG_CACHE_HOME" in caplog.text


def test_the_bandwidth_probe_gives_a_rate():
    with closing(Pool(deal_threads(read_topology()))) as pool:
        assert 0 < BandwidthProbe(pool).measure() < float("inf")
