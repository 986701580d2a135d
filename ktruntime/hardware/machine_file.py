"""A machine as JSON, which `doctor` writes and `plan` reads."""

from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from ktformats.errors import KtError
from ktformats.text import read_json
from ktkernels.threads.topology import Node, Topology
from ktruntime.hardware.machine import GB, TERA, Gpu, Hardware

Amount = Annotated[float, Field(ge=0, le=1e7)]
Rate = Annotated[float, Field(gt=0, le=1e7)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class NodeRecord(Record):
    id: NonNegativeInt | None = None
    cores: Annotated[int, Field(ge=1, le=4096)]
    free_gb: Amount
    bandwidth_gb_s: Rate | None = None


class GpuRecord(Record):
    name: str = "GPU"
    node: NonNegativeInt | None = None
    free_gb: Amount
    bandwidth_gb_s: Rate | None = None
    tensor_tflops: Rate | None = None
    bus_gb_s: Rate | None = None


class Description(Record):
    """A hardware file. docs/hardware.md explains it."""

    nodes: Annotated[list[NodeRecord], Field(min_length=1)]
    gpus: list[GpuRecord] = []
    available_gb: Amount | None = None
    cpu_quota: Rate | None = None
    core_product_gops: Rate | None = None
    core_attention_gops: Rate | None = None
    disk_gb_s: Rate | None = None


def _times(rate: float | None, unit: int) -> float | None:
    return rate and rate * unit


def _gpu(record: GpuRecord) -> Gpu:
    return Gpu(
        record.name,
        int(record.free_gb * GB),
        _times(record.bandwidth_gb_s, GB),
        record.node,
        tensor_rate=_times(record.tensor_tflops, TERA),
        bus=_times(record.bus_gb_s, GB),
    )


def parse_hardware(values: dict[str, Any], name: object) -> Hardware:
    """Also takes the whole output of `doctor --json`."""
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
        tuple(map(_gpu, described.gpus)),
        {i: node.bandwidth_gb_s * GB for i, node in records.items() if node.bandwidth_gb_s},
        _times(described.core_product_gops, GB),
        _times(described.core_attention_gops, GB),
        _times(described.disk_gb_s, GB),
    )


def sized_hardware(ram: int, gpus: Iterable[int], cores: int) -> Hardware:
    """One node and its GPUs, by their free bytes."""
    topology = Topology((Node(0, tuple(range(cores))),), None)
    return Hardware(topology, ram, {0: ram}, tuple(Gpu("GPU", free) for free in gpus))


def load_hardware(path: Path) -> Hardware:
    return parse_hardware(read_json(path), path)


def describe_hardware(hardware: Hardware) -> dict[str, Any]:
    def scaled(amount: float | None) -> float:
        return round((amount or 0) / GB, 3)

    def gb(free: int, bandwidth: float | None) -> dict[str, Any]:
        return {"free_gb": scaled(free), "bandwidth_gb_s": scaled(bandwidth) or None}

    free, rates = hardware.free, hardware.bandwidth
    nodes = [
        NodeRecord(id=node.id, cores=len(node.cores), **gb(free[node.id], rates.get(node.id)))
        for node in hardware.topology.nodes
    ]
    gpus = [GpuRecord(name=g.name, node=g.node, **gb(g.free, g.bandwidth)) for g in hardware.gpus]
    available, quota = scaled(hardware.available), hardware.topology.quota
    described = Description(nodes=nodes, gpus=gpus, available_gb=available, cpu_quota=quota)
    return described.model_dump(exclude_none=True)
