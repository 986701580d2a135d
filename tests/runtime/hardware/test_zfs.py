"""ZFS's cache, which Linux counts as used memory, and limits that it must not lift."""

import pytest

from ktruntime.cli.doctor import host
from ktruntime.config.options import ModelOptions
from ktruntime.planning.planner import plan_hosts
from ktruntime.planning.source import read_footprint
from sysfs import GB, machine


def with_arc(tree, size, least, clean):
    """In GB. Ghost lists name data that has already left the memory."""
    stats = {"hits": 7, "c_min": least * GB, "size": size * GB}
    for kind in ("data", "metadata"):
        stats |= {f"{state}_evictable_{kind}": clean * GB // 4 for state in ("mru", "mfu")}
        stats |= {f"{state}_ghost_evictable_{kind}": 50 * GB for state in ("mru", "mfu")}
    rows = [("name", "type", "data"), *((name, 4, value) for name, value in stats.items())]
    lines = ["9 1 0x01 147 39984 4130913931 80413371234", *("%-31s %-4s %s" % row for row in rows)]  # noqa: UP031
    tree.write("proc/spl/kstat/zfs/arcstats", "\n".join(lines))
    return tree


@pytest.mark.parametrize(
    "size, least, clean, freed", [(256, 16, 250, 240), (256, 16, 100, 100), (10, 16, 8, 0)]
)
def test_clean_data_above_the_minimum_is_free(tmp_path, size, least, clean, freed):
    tree = with_arc(machine(tmp_path, [(8, 200)]), size, least, clean)
    assert tree.hardware().available == (200 + freed) * GB
    assert ("ZFS" in next(host.memory(tree.hardware(), tmp_path)).value) == bool(freed)


def test_a_model_that_needs_the_cache_s_memory_is_bound_to_both_nodes(tmp_path, shared_models):
    """Each node has 250 GB, and most of the cache lies on the second."""
    tree = with_arc(machine(tmp_path, [(8, 200), (8, 40)]), 256, 16, 250)
    for node in (0, 1):
        path = tmp_path / f"sys/devices/system/node/node{node}/meminfo"
        path.write_text(path.read_text().replace(f"{200 * GB // 1024}", f"{250 * GB // 1024}"))
    hardware = tree.hardware()
    assert all(230 * GB < free <= 250 * GB for free in hardware.free.values())
    footprint = read_footprint(str(shared_models / "DeepSeek-R1"), None, None)
    (plan,) = plan_hosts(footprint, [hardware], ModelOptions())
    assert [pool.node for pool in plan.pools] == [0, 1]


def test_a_container_gains_nothing_beyond_its_limit(tmp_path):
    tree = with_arc(machine(tmp_path, [(8, 20)]), 256, 16, 250)
    tree.write("proc/self/mountinfo", "9 8 0:4 /proc/meminfo /proc/meminfo rw - fuse.lxcfs lxcfs")
    assert tree.hardware().available == 20 * GB
    tree.write("proc/self/mountinfo", "8 7 0:3 / /proc rw - proc proc rw")
    assert tree.cgroup(2, memory=64 * GB, used=4 * GB).hardware().available == 60 * GB
    tree.write("sys/fs/cgroup/pod/app/memory.high", 34 * GB)
    assert tree.hardware().available == 30 * GB
