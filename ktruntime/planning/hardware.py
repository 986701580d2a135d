"""What a plan is made for: this machine as it is now, or one that a JSON file describes."""

from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ktformats.errors import KtError
from ktformats.text import read_json
from ktkernels.topology import (
    Node,
    Topology,
    available_memory,
    parse_list,
    read_fields,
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


Amount = Annotated[float, Field(ge=0, le=1e7)]
Rate = Annotated[float, Field(gt=0, le=1e7)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class NodeRecord(Record):
    id: Annotated[int, Field(ge=0)] | None = None
    cores: Annotated[int, Field(ge=1, le=4096)]
    free_gb: Amount
    bandwidth_gb_s: Rate | None = None


class GpuRecord(Record):
    name: str = "GPU"
    node: Annotated[int, Field(ge=0)] | None = None
    free_gb: Amount
    bandwidth_gb_s: Rate | None = None


class Description(Record):
    """A hardware file. docs/hardware.md explains it."""

    nodes: Annotated[list[NodeRecord], Field(min_length=1)]
    gpus: list[GpuRecord] = []
    available_gb: Amount | None = None
    cpu_quota: Rate | None = None


def parse_hardware(values: dict[str, Any], name: object) -> Hardware:
    """Also takes all that `doctor --json` prints."""
    try:
        described = Description.model_validate(values.get("hardware", values))
    except ValidationError as error:
        first = error.errors()[0]
        raise KtError(
            f"{name} does not describe a machine ({'.'.join(map(str, first['loc']))}: "
            f"{first['msg']}). `ktruntime doctor --json` writes a valid file."
        ) from None
    records = {i if node.id is None else node.id: node for i, node in enumerate(described.nodes)}
    if len(records) < len(described.nodes):
        raise KtError(f"{name} has two nodes with the same id. Give each its own.")
    ends = accumulate(node.cores for node in records.values())
    nodes = [Node(i, tuple(range(end - records[i].cores, end))) for i, end in zip(records, ends)]
    free = {i: int(node.free_gb * GB) for i, node in records.items()}
    stated = described.available_gb
    return Hardware(
        Topology(tuple(nodes), described.cpu_quota),
        sum(free.values()) if stated is None else int(stated * GB),
        free,
        tuple(
            Gpu(g.name, int(g.free_gb * GB), g.bandwidth_gb_s and g.bandwidth_gb_s * GB, g.node)
            for g in described.gpus
        ),
        {i: node.bandwidth_gb_s * GB for i, node in records.items() if node.bandwidth_gb_s},
    )


def load_hardware(path: Path) -> Hardware:
    return parse_hardware(read_json(path), path)


def describe_hardware(hardware: Hardware) -> dict[str, Any]:
    def scaled(amount: float | None) -> float | None:
        return round(amount / GB, 3) if amount else None

    nodes = [
        NodeRecord(
            id=node.id,
            cores=len(node.cores),
            free_gb=scaled(hardware.free[node.id]) or 0,
            bandwidth_gb_s=scaled(hardware.bandwidth.get(node.id)),
        )
        for node in hardware.topology.nodes
    ]
    gpus = [
        GpuRecord(
            name=g.name,
            node=g.node,
            free_gb=scaled(g.free) or 0,
            bandwidth_gb_s=scaled(g.bandwidth),
        )
        for g in hardware.gpus
    ]
    available, quota = scaled(hardware.available) or 0, hardware.topology.quota
    described = Description(nodes=nodes, gpus=gpus, available_gb=available, cpu_quota=quota)
    return described.model_dump(exclude_none=True)
