"""Ranks that are real processes, but forked from one that has imported torch already."""

import multiprocessing
import os
import sys
import tempfile

from ktformats.pack.reader import Pack
from ktruntime import loading
from ktruntime.distributed.following import follow
from ktruntime.distributed.rank import Rank
from paths import ROOT

# pytest names test modules from the root, and a rank imports its `prepare` by that name.
sys.path.append(str(ROOT))
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["ktruntime.distributed.following", "ktruntime.backends.cuda"])


def _follow(folder, options, seat, prepare, cores):
    os.sched_setaffinity(0, cores)
    if prepare:
        folder, options = prepare(setattr, seat.rank, folder, options) or (folder, options)
    follow(Pack(folder, whole=False), options, seat)


def fork_ranks(monkeypatch, prepare=None):
    """`prepare(setattr, rank, folder, options)` runs in every rank, and may return others."""

    class ForkedRanks:
        def __init__(self, folder, options, world):
            self.home = tempfile.TemporaryDirectory()
            url, cores = f"file://{self.home.name}/store", os.sched_getaffinity(0)
            self.seat, *others = (Rank(rank, world, rank, url) for rank in range(world))
            self.processes = [
                CONTEXT.Process(target=_follow, args=(folder, options, seat, prepare, cores))
                for seat in others
            ]
            for process in self.processes:
                process.start()

        def await_start(self):
            pass

        def end(self, patience=0):
            for process in self.processes:
                process.join(patience)
                process.kill()
                process.join()

        close = end

    monkeypatch.setattr(loading, "LocalRanks", ForkedRanks)
    if prepare:
        prepare(monkeypatch.setattr, 0, None, None)


def layout(size, stages):
    """Options that give every rank one thread, whatever cores there are."""
    sizes = {"tensor_parallel_size": size, "pipeline_parallel_size": stages}
    return sizes | {"threads": size * stages, "oversubscribe": True, "rank_timeout": 120}
