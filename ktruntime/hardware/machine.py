"""A machine's cores, memory and GPUs, and how to read them from /proc and /sys."""

import re
import socket
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ktkernels.threads.topology import (
    Topology,
    available_memory,
    parse_list,
    read_fields,
    read_or_empty,
    read_topology,
    reclaimable_arc,
)

GB, TERA = 10**9, 10**12
ROOT = Path("/")
NODES = "sys/devices/system/node"
RECLAIMABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
HELD = ("Active(anon)", "Inactive(anon)", "Unevictable", "SUnreclaim")


def gigabytes(size: float) -> str:
    return f"{size / GB:,.2f} GB" if size >= GB / 10 else f"{size / 1e6:.1f} MB"


@dataclass(frozen=True)
class Gpu:
    name: str
    free: int
    bandwidth: float | None = None  # bytes per second
    node: int | None = None  # the NUMA node that it is attached to
    uuid: str | None = None  # as NVML spells it
    tensor_rate: float | None = None  # operations per second in dense BF16, as it is rated
    bus: float | None = None  # bytes per second from the host


@dataclass(frozen=True)
class Hardware:
    topology: Topology
    available: int  # in all, within any container limit
    free: dict[int, int]  # by node
    gpus: tuple[Gpu, ...] = ()
    bandwidth: dict[int, float] = field(default_factory=dict)  # by node, where it is known
    core_products: float | None = None  # operations per second of one core, if they are stated
    core_attention: float | None = None
    disk: float | None = None  # bytes per second from the pack's disk, if that is stated


def host_id() -> str:
    """The same for all processes of a machine, in containers too."""
    return read_or_empty(ROOT / "proc/sys/kernel/random/boot_id") or socket.gethostname()


def read_amounts(path: Path) -> Counter[str]:
    """The numbers in a file such as /proc/meminfo, with sizes in bytes. What it lacks is 0."""
    lines = re.findall(r"(?m)^(?:Node \d+ )?([\w()]+):\s+(\d+)( kB)?$", read_or_empty(path))
    return Counter({name: int(number) * (1024 if unit else 1) for name, number, unit in lines})


def node_memory(root: Path = ROOT) -> dict[int, int]:
    """Free bytes on each node that this process may take memory from. Caches count as free."""
    permitted = parse_list(read_fields(root / "proc/self/status").get("Mems_allowed_list", ""))
    huge_page = read_amounts(root / "proc/meminfo")["Hugepagesize"]
    free, unexplained = {}, {}
    for path in (root / NODES).glob("node*/meminfo"):
        node, amounts = int(path.parent.name.removeprefix("node")), read_amounts(path)
        free[node] = sum(amounts[name] for name in RECLAIMABLE)
        held = sum(amounts[name] for name in HELD) + amounts["HugePages_Total"] * huge_page
        unexplained[node] = max(0, amounts["MemTotal"] - free[node] - held)
    # ZFS does not say on which nodes its cache is. It is part of what meminfo does not list.
    total = sum(unexplained.values())
    arc = min(total, reclaimable_arc(root))
    return {
        node: size + arc * unexplained[node] // max(1, total)
        for node, size in free.items()
        if node in permitted or not permitted
    }


def read_hardware(
    gpus: tuple[Gpu, ...] = (), root: Path = ROOT, allowed: set[int] | None = None
) -> Hardware:
    topology, available = read_topology(root, allowed), available_memory(root)
    free = node_memory(root)
    if len(free) < len(list((root / NODES).glob("node*/meminfo"))):  # a cpuset hides some
        available = min(available, sum(free.values()))
    free = {node.id: free.get(node.id, available) for node in topology.nodes}
    return Hardware(topology, available, free, gpus)
