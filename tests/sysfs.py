"""Writes /proc and /sys for a machine. The trees are not recorded from real machines: they are
made from a small table, in the kernel's file formats and with its way of numbering CPUs."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from ktkernels.threads.topology import read_topology
from ktruntime.hardware.machine import read_hardware

GB = 10**9


def cpu_list(numbers):
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)


@dataclass
class Tree:
    root: Path
    allowed: set[int]
    node_of: dict[int, int]  # by CPU
    core_of: dict[int, int]

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(f"{text}\n")

    def append(self, name, text):
        self.write(name, (self.root / name).read_text() + text)

    def topology(self, allowed=None):
        return read_topology(self.root, allowed or self.allowed)

    def hardware(self, gpus=(), allowed=None):
        return read_hardware(tuple(gpus), self.root, allowed or self.allowed)

    def cgroup(self, version, cpus=None, memory=None, used=0, cached=0, own="pod/app", at=None):
        """Puts the process in the group `own`, and the limits on the folder `at`."""
        at, quota = own if at is None else at, cpus and int(cpus * 100_000)
        files = f"inactive_file {cached // 2}\nactive_file {cached // 2}"
        if version == 2:
            self.write("proc/self/cgroup", f"0::/{own}")
            values = {
                "cpu.max": f"{quota or 'max'} 100000",
                "memory.max": memory or "max",
                "memory.current": used,
                "memory.stat": f"anon {used - cached}\nfile {cached}\n{files}",
            }
            for name, value in values.items():
                self.write(f"sys/fs/cgroup/{at}/{name}", value)
            return self
        groups = "11:cpuset", "7:memory", "4:cpu,cpuacct", "1:name=systemd", "0:"
        self.write("proc/self/cgroup", "\n".join(f"{group}:/{own}" for group in groups))
        totals = "\n".join(f"total_{line}" for line in files.splitlines())
        for controller, name, value in [
            ("cpu,cpuacct", "cpu.cfs_quota_us", quota or -1),
            ("cpu,cpuacct", "cpu.cfs_period_us", 100_000),
            ("memory", "memory.limit_in_bytes", memory or 9223372036854771712),
            ("memory", "memory.usage_in_bytes", used),
            ("memory", "memory.stat", f"inactive_file 0\nactive_file 0\n{totals}"),
        ]:
            self.write(f"sys/fs/cgroup/{controller}/{at}/{name}", value)
        return self


def machine(root, nodes, sockets=1, smt=1, adjacent=False, mems=None):
    """`nodes` has (cores, GB free or None for no memory). Half of what is free is file cache.

    Servers number the second threads after all first ones; with `adjacent`, as clouds do, in turn.
    """
    homes = [node for node, (cores, _) in enumerate(nodes) for _ in range(cores)]
    cpus = range(smt * len(homes))
    core_of = {cpu: cpu // smt if adjacent else cpu % len(homes) for cpu in cpus}
    tree = Tree(root, set(cpus), {cpu: homes[core_of[cpu]] for cpu in cpus}, core_of)
    ids, system = range(len(nodes)), "sys/devices/system"
    socket = [node * sockets // len(nodes) for node in ids]
    for cpu in cpus:
        siblings = cpu_list(other for other in cpus if core_of[other] == core_of[cpu])
        tree.write(f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
        tree.write(f"{system}/cpu/cpu{cpu}/topology/physical_package_id", socket[tree.node_of[cpu]])
    with_memory = [node for node in ids if nodes[node][1] is not None]
    tree.write(f"{system}/cpu/online", cpu_list(cpus))
    tree.write(f"{system}/node/online", cpu_list(ids))
    tree.write(f"{system}/node/has_memory", cpu_list(with_memory))
    free = [int((size or 0) * GB) // 1024 for _, size in nodes]
    for node in ids:
        folder, half, quarter = f"{system}/node/node{node}", free[node] // 2, free[node] // 4
        far = [10 if n == node else 12 if socket[n] == socket[node] else 32 for n in ids]
        sizes = {"MemFree": half, "Active(file)": quarter, "Inactive(file)": quarter}
        sizes = {"MemTotal": max(free) if free[node] else 0, **sizes, "SReclaimable": 0}
        lines = [f"Node {node} {name + ':':<16}{size:>8} kB" for name, size in sizes.items()]
        tree.write(f"{folder}/meminfo", "\n".join([*lines, f"Node {node} HugePages_Total:     0"]))
        tree.write(f"{folder}/cpulist", cpu_list(c for c in cpus if tree.node_of[c] == node))
        tree.write(f"{folder}/distance", " ".join(map(str, far)))
    totals = {"MemTotal": max(free) * len(with_memory), "MemFree": sum(free) // 2}
    totals |= {"MemAvailable": sum(free), "SwapTotal": 0, "SwapFree": 0, "Hugepagesize": 2048}
    tree.write("proc/meminfo", "\n".join(f"{k + ':':<16}{v:>8} kB" for k, v in totals.items()))
    tree.write(
        "proc/self/status", f"Name:\tpy\nMems_allowed_list:\t{cpu_list(mems or with_memory)}"
    )
    tree.write("proc/cpuinfo", "processor\t: 0\nmodel name\t: Test CPU")
    tree.write("sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never")
    return tree.cgroup(2)
