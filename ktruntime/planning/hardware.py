"""What a plan is made for, and how to read that from this machine."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ktkernels.topology import (
    Topology,
    available_memory,
    parse_list,
    read_fields,
    read_or_empty,
    read_topology,
)

GB = 10**9
ROOT = Path("/")
NODES = "sys/devices/system/node"
RECLAIMABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def gigabytes(size: float) -> str:
    return f"{size / GB:,.2f} GB" if size >= GB / 10 else f"{size / 1e6:.1f} MB"


@dataclass(frozen=True)
class Gpu:
    name: str
    free: int
    bandwidth: float | None = None  # bytes per second
    node: int | None = None  # the NUMA node that it is attached to
    uuid: str | None = None  # as nvidia-smi spells it


@dataclass(frozen=True)
class Hardware:
    topology: Topology
    available: int  # in all, within any container limit
    free: dict[int, int]  # by node
    gpus: tuple[Gpu, ...] = ()
    bandwidth: dict[int, float] = field(default_factory=dict)  # by node, where it is known


def read_amounts(path: Path) -> Counter[str]:
    """The numbers in a file such as /proc/meminfo, with sizes in bytes. What it lacks is 0."""
    lines = re.findall(r"(?m)^(\w+):\s+(\d+)( kB)?$", read_or_empty(path))
    return Counter({name: int(number) * (1024 if unit else 1) for name, number, unit in lines})


def node_memory(root: Path = ROOT) -> dict[int, int]:
    """Free bytes on each node that this process may take memory from. Caches count as free."""
    permitted = parse_list(read_fields(root / "proc/self/status").get("Mems_allowed_list", ""))
    free = {}
    for path in (root / NODES).glob("node*/meminfo"):
        node = int(path.parent.name.removeprefix("node"))
        if node in permitted or not permitted:
            fields = read_fields(path)
            amounts = (fields.get(f"Node {node} {name}", "0") for name in RECLAIMABLE)
            free[node] = 1024 * sum(int(amount.split()[0]) for amount in amounts)
    return free


def read_hardware(
    gpus: tuple[Gpu, ...] = (), root: Path = ROOT, allowed: set[int] | None = None
) -> Hardware:
    topology, available = read_topology(root, allowed), available_memory(root)
    free = node_memory(root)
    if len(free) < len(list((root / NODES).glob("node*/meminfo"))):  # a cpuset hides some
        available = min(available, sum(free.values()))
    free = {node.id: free.get(node.id, available) for node in topology.nodes}
    return Hardware(topology, available, free, gpus)
