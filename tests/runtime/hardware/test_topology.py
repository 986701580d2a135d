"""The dealing of threads and shards, on the trees that tests/sysfs.py writes."""

from collections import Counter

import pytest

from ktformats.codecs.tiles import deal
from ktkernels.threads.topology import available_memory, deal_threads
from sysfs import GB, machine


def sizes(pools):
    return [(pool.node, len(pool.cpus)) for pool in pools]


@pytest.mark.parametrize("smt, adjacent", [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_every_physical_core_gets_one_worker_for_its_own_node(tmp_path, count, smt, adjacent):
    tree = machine(tmp_path, [(6, 64)] * count, min(count, 2), smt, adjacent)
    pools = deal_threads(tree.topology())
    assert sizes(pools) == ([(node, 6) for node in range(count)] if count > 1 else [(None, 6)])
    assert sorted(tree.core_of[cpu] for pool in pools for cpu in pool.cpus) == [*range(6 * count)]
    for node, pool in enumerate(pools):
        assert {tree.node_of[cpu] for cpu in pool.cpus} == {node}


@pytest.mark.parametrize("count", [2, 4])
def test_any_thread_count_loads_nodes_and_cores_evenly(tmp_path, count):
    tree = machine(tmp_path, [(7, 64)] * count, sockets=2, smt=2)
    topology = tree.topology()
    for threads in range(1, 3 * 7 * count):
        cpus = [cpu for pool in deal_threads(topology, threads, None, True) for cpu in pool.cpus]
        assert len(cpus) == threads
        for owner, total in ((tree.node_of, count), (tree.core_of, 7 * count)):
            loads = Counter(owner[cpu] for cpu in cpus)
            assert max(loads.values()) - min(loads[each] for each in range(total)) <= 1


@pytest.mark.parametrize("takers", [1, 2, 4, 8])
@pytest.mark.parametrize("blocks", [3, 4, 6, 11, 12, 16])
def test_blocks_are_dealt_once_each_and_evenly_over_the_experts(blocks, takers):
    loads = Counter()
    for expert in range(256):
        runs = deal(blocks, takers, expert)
        assert [block for run in runs for block in run] == list(range(blocks))
        assert max(map(len, runs)) - min(map(len, runs)) <= 1
        loads.update(dict(enumerate(map(len, runs))))
        assert max(loads.values()) - min(loads.values()) <= 1


def test_cores_without_memory_work_for_a_node_on_their_socket(tmp_path):
    tree = machine(tmp_path, [(4, 64), (4, 64), (4, None), (4, 64)], sockets=2)
    pools = deal_threads(tree.topology())
    assert sizes(pools) == [(0, 4), (1, 4), (3, 8)]
    assert {tree.node_of[cpu] for cpu in pools[2].cpus} == {2, 3}


def test_a_node_without_cpus_gets_no_pool(tmp_path):
    tree = machine(tmp_path, [(4, 64), (0, 256), (4, 64)])
    assert sizes(deal_threads(tree.topology())) == [(0, 4), (2, 4)]


@pytest.mark.parametrize(
    "allowed, cpus",
    [({20, 21}, [20, 21]), ({3, 20}, [3, 20]), ({52, 53}, [52, 53]), ({20, 52}, [20])],
    ids=["one node", "two nodes", "second threads", "one core"],
)
def test_a_container_with_2_of_64_cpus_stays_inside_them(tmp_path, caplog, allowed, cpus):
    topology = machine(tmp_path, [(16, 64)] * 2, sockets=2, smt=2).topology(allowed)
    assert [cpu for pool in deal_threads(topology) for cpu in pool.cpus] == cpus
    assert not caplog.text
    assert deal_threads(topology, 60) == deal_threads(topology)
    assert f"Using {len(cpus)} threads, not 60" in caplog.text


def test_memory_is_not_bound_to_a_node_that_the_cpuset_forbids(tmp_path):
    tree = machine(tmp_path, [(4, 64)] * 4, sockets=2, mems=[0, 3])
    assert sizes(deal_threads(tree.topology())) == [(0, 8), (3, 8)]
    assert tree.hardware().available == pytest.approx(128 * GB)


@pytest.mark.parametrize("at", ["pod/app", "pod", ""], ids=["own", "parent", "mount root"])
@pytest.mark.parametrize("version", [1, 2])
def test_cgroup_limits_hold_wherever_they_are_set(tmp_path, version, at):
    tree = machine(tmp_path, [(4, 64)] * 2)
    for cpus, threads in [(0.5, 1), (2.9, 2), (5, 5), (100, 8), (None, 8)]:
        pools = deal_threads(tree.cgroup(version, cpus, at=at).topology())
        assert sum(len(pool.cpus) for pool in pools) == threads
    assert available_memory(tree.root) == pytest.approx(128 * GB)
    tree.cgroup(version, memory=16 * GB, used=15 * GB, cached=12 * GB, at=at)
    assert available_memory(tree.root) == 13 * GB


def test_a_kernel_without_numa_has_one_unbound_pool(tmp_path):
    tree = machine(tmp_path, [(4, 8)])
    (tmp_path / "sys/devices/system/node").rename(tmp_path / "elsewhere")
    assert sizes(deal_threads(tree.topology())) == [(None, 4)]
    assert tree.hardware().free == {0: pytest.approx(8 * GB)}
