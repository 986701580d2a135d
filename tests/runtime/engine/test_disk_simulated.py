"""The disk beside eviction, host pages, preemption and cancels, with prefixes in place of keys."""

import random
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from ktruntime.engine.cache.disk import DiskTier
from ktruntime.engine.cache.disk_store import BLOCK, DiskStore
from runtime.engine.test_scheduler import Simulation
from runtime.engine.test_snapshots import KINDS, Stateful, stir

SEEDS = 6


class Memory:
    """The bytes of a page or slot are the number under which `saved` keeps its contents."""

    size = 8

    def __init__(self, contents, saved):
        self._contents, self._saved = contents, saved

    def read(self, index, out):
        out.view(np.int64)[0] = len(self._saved)
        self._saved.append(self._contents[index][:])

    def write(self, index, data):
        self._contents[index] = self._saved[data.view(np.int64)[0]][:]


def disk_tier(simulation, store, saved):
    slots = Memory(getattr(simulation, "states", {}), saved)
    model = SimpleNamespace(
        backend=SimpleNamespace(state_memory=lambda: (Memory(simulation.pages, saved), slots)),
        copy_pages=lambda copies: [simulation.copy(*copy) for copy in copies],
    )
    cache = simulation.scheduler.cache
    cache.tier = DiskTier(store, cache, model, "key")
    return cache.tier


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_every_step_reads_its_own_prefix(kind, tmp_path):
    saved, first_hits = [], 0
    for seed in range(SEEDS):
        dice = random.Random(seed)
        sizes = {"pages": dice.randint(7, 12), "host_pages": dice.choice([0, 3])}
        simulation = Stateful(kind, dice.randint(1, 4), **sizes) if kind else Simulation(**sizes)
        store = DiskStore(tmp_path, dice.choice([20, 200, 200]) * BLOCK)
        with closing(disk_tier(simulation, store, saved)):
            first_hits += simulation.cached([0] * 150) > 0
            for _ in range(12):
                stir(simulation, dice, most_steps=6)
                if (files := sorted(store.path.glob("*.*"))) and dice.random() < 0.1:
                    dice.choice(files).unlink(missing_ok=True)
            for sequence in simulation.live():
                sequence.paused = False
            simulation.run()
            simulation.cached([0] * 150)
        assert len(list(store.path.glob("*.*"))) * BLOCK <= store.limit
    assert first_hits >= SEEDS // 2
