"""Where the pages of a loaded model are."""

import logging

import pytest

from ktkernels.threads import memory
from ktruntime.hardware.residency import log_residency, pages_by_node
from sysfs import GB, machine


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]


def test_pages_on_the_wrong_node_or_in_swap_are_reported(tmp_path, caplog):
    tree = machine(tmp_path, [(1, 8)] * 2)
    maps = (
        "7f0000000000 default anon=2000000 dirty=2000000 N0=1500000 N1=500000 kernelpagesize_kB=4",
        "7f8000000000 default file=/lib/libtorch.so mapped=900000 N1=900000 kernelpagesize_kB=4",
        "7fc000000000 bind:1",
    )
    tree.write("proc/self/numa_maps", "\n".join(maps))
    rollup = "Anonymous:       8000000 kB\nAnonHugePages:   6000000 kB\nSwap:          {} kB"
    tree.write("proc/self/smaps_rollup", rollup.format(0))
    caplog.set_level(logging.INFO, "ktruntime")
    log_residency({0: 6 * GB, 1: 2 * GB}, tmp_path)
    assert "6.14 GB on node 0, 2.05 GB on node 1; 75%" in caplog.text and not warnings(caplog)
    tree.write("proc/self/smaps_rollup", rollup.format(2000000))
    log_residency({0: 4 * GB, 1: 4 * GB}, tmp_path)
    swap, node = warnings(caplog)
    assert "2.05 GB is in swap" in swap and "Node 1 holds 2.05 GB of its 4.00 GB" in node


def test_touched_pages_show_up_on_a_real_node():
    if not (before := pages_by_node().total()):
        pytest.skip("this kernel has no numa_maps")
    block = memory.reserve(64 << 20)
    block[:] = 1
    assert pages_by_node().total() - before == pytest.approx(len(block), rel=0.25)
