"""The cores and memory nodes that this process may use, and how threads are dealt to them."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

log = logging.getLogger(__name__)

# A cgroup's limit, its use, and the prefix in its statistics. Above `high` a process is stalled.
MEMORY_LIMITS = (
    ("max", "current", ""),
    ("high", "current", ""),
    ("limit_in_bytes", "usage_in_bytes", "total_"),
)


@dataclass(frozen=True)
class Node:
    id: int
    cores: tuple[int, ...]  # one CPU for each physical core


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]  # those that have both usable memory and usable cores
    quota: float | None = None  # in CPUs

    @property
    def threads(self) -> int:
        cores = sum(len(node.cores) for node in self.nodes)
        return cores if self.quota is None else max(1, min(cores, int(self.quota)))


@dataclass(frozen=True)
class Pool:
    """The workers that share one slice of every expert."""

    node: int | None  # where their memory is bound, if anywhere
    cpus: tuple[int, ...]


def parse_list(text: str) -> set[int]:
    """Reads the kernel's notation, such as `0-3,8`."""
    spans = [part.split("-") for part in text.strip().split(",") if part]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def read_fields(path: Path, separator: str = ":") -> dict[str, str]:
    pairs = (line.partition(separator) for line in read_or_empty(path).splitlines())
    return {key: value.strip() for key, _, value in pairs}


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's control groups and their ancestors, any of which may set a limit."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            yield from (mount / folder for folder in (group, *group.parents))


def _quota(root: Path) -> float | None:
    quotas = []
    for folder in cgroup_folders("cpu", root):
        legacy = [read_or_empty(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read_or_empty(folder / "cpu.max").split() or legacy
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def reclaimable_arc(root: Path = Path("/")) -> int:
    """Bytes that ZFS's cache gives up under pressure. Linux counts them as used."""
    if " /proc/meminfo " in read_or_empty(root / "proc/self/mountinfo"):
        return 0  # LXCFS shows a container's own memory there, and the cache is the host's
    rows = map(str.split, read_or_empty(root / "proc/spl/kstat/zfs/arcstats").splitlines()[2:])
    stats = Counter({name: int(value) for name, _, value in rows})
    lists = product(("mru", "mfu"), ("data", "metadata"))
    clean = sum(stats[f"{state}_evictable_{kind}"] for state, kind in lists)
    return max(0, min(clean, stats["size"] - stats["c_min"]))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be used, within any container limit. File cache counts as free."""
    stated = 1024 * int(read_fields(root / "proc/meminfo")["MemAvailable"].split()[0])
    amounts = [stated + reclaimable_arc(root)]  # no cgroup is charged for the ARC
    for folder in cgroup_folders("memory", root):
        for limit, used, prefix in MEMORY_LIMITS:
            most, usage = (read_or_empty(folder / f"memory.{name}") for name in (limit, used))
            if most.isdigit() and usage.isdigit():
                stat = read_fields(folder / "memory.stat", " ")
                cached = sum(int(stat.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                amounts.append(int(most) - int(usage) + cached)
    return max(0, min(amounts))


def read_topology(root: Path = Path("/"), allowed: set[int] | None = None) -> Topology:
    """`allowed` defaults to the affinity mask, which a cpuset narrows too."""
    allowed = os.sched_getaffinity(0) if allowed is None else allowed
    system = root / "sys/devices/system"

    def first_of_core(cpu: int) -> bool:
        siblings = parse_list(read_or_empty(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        return cpu == min(siblings & allowed, default=cpu)

    cores = set(filter(first_of_core, allowed))
    online = sorted(parse_list(read_or_empty(system / "node/online")))
    with_memory = parse_list(read_or_empty(system / "node/has_memory"))
    permitted = parse_list(read_fields(root / "proc/self/status").get("Mems_allowed_list", ""))
    homes = sorted(with_memory & (permitted or with_memory))
    cores_of: dict[int, set[int]] = {}
    for node in online if homes else []:
        # Cores whose node has no usable memory work for the nearest node that has.
        distances = map(int, read_or_empty(system / f"node/node{node}/distance").split())
        distance = dict(zip(online, distances))
        home = node if node in homes else min(homes, key=lambda other: distance.get(other, 0))
        cpus = parse_list(read_or_empty(system / f"node/node{node}/cpulist"))
        cores_of.setdefault(home, set()).update(cpus & cores)
    nodes = [Node(node, tuple(sorted(cpus))) for node, cpus in sorted(cores_of.items()) if cpus]
    return Topology(tuple(nodes or [Node(0, tuple(sorted(cores)))]), _quota(root))


def deal_threads(
    topology: Topology,
    threads: int | None = None,
    pool_count: int | None = None,
    oversubscribe: bool = False,
) -> list[Pool]:
    """One pool per node unless `pool_count` says otherwise, of sizes as even as the nodes allow."""
    threads = threads or topology.threads
    if threads > topology.threads and not oversubscribe:
        log.warning(
            "Using %d threads, not %d: that is all the cores this process may use, "
            "and more would only make them wait for each other.",
            topology.threads,
            threads,
        )
        threads = topology.threads
    if pool_count and pool_count > threads:
        log.warning("Using %d pools, not %d: each needs a thread.", threads, pool_count)
        pool_count = threads
    rounds = -(-threads // sum(len(node.cores) for node in topology.nodes))
    turns = sorted((i, n.id) for n in topology.nodes for i in range(rounds * len(n.cores)))
    pools = []
    for node in topology.nodes:
        if count := sum(owner == node.id for _, owner in turns[:threads]):
            # Spaced out, a few threads get the most cache and memory links.
            cpus = tuple(node.cores[i * len(node.cores) // count] for i in range(count))
            pools.append(Pool(node.id if len(topology.nodes) > 1 else None, cpus))
    if pool_count is None or pool_count == len(pools):
        return pools
    workers = [(pool.node, cpu) for pool in pools for cpu in pool.cpus]
    runs = [
        workers[i * threads // pool_count : (i + 1) * threads // pool_count]
        for i in range(pool_count)
    ]
    return [
        Pool(run[0][0] if run[0][0] == run[-1][0] else None, tuple(cpu for _, cpu in run))
        for run in runs
    ]
