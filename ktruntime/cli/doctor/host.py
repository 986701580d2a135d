"""Checks of the CPU, the memory and the container, from /proc and /sys."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from ktformats.errors import KtError
from ktkernels.compiler.native import cpu_has, cpu_name
from ktkernels.isa import amx, choose_kernels
from ktkernels.threads.memory import HUGE_PAGE, bind, reserve
from ktkernels.threads.topology import (
    MEMORY_LIMITS,
    Node,
    cgroup_folders,
    parse_list,
    read_fields,
    read_or_empty,
    reclaimable_arc,
)
from ktruntime.cli.doctor.finding import Finding, judged
from ktruntime.hardware.machine import GB, NODES, Hardware, gigabytes, read_amounts

CPUS = "sys/devices/system/cpu"
SLOW_NODE, CROWDED_NODE = 0.7, 0.25  # of the median bandwidth, and of the most free memory


def cpu(hardware: Hardware, root: Path) -> Iterator[Finding]:
    name = read_fields(root / "proc/cpuinfo").get("model name\t") or cpu_name()
    online = len(parse_list(read_or_empty(root / CPUS / "online")))
    cores = sum(len(node.cores) for node in hardware.topology.nodes)
    yield Finding("CPU", f"{name}: {cores} physical cores allowed, of {online} logical CPUs")
    yield _instruction_set()
    if not cpu_has("amx-tile", "amx-int8"):
        yield Finding("AMX", "not offered by this CPU")
    elif amx.missing():
        fix = "Use Linux 5.16 or later, and allow arch_prctl in the container's seccomp profile."
        yield Finding("AMX", "not permitted", "warning", fix)
    else:
        yield Finding("AMX", "permitted")


def _instruction_set() -> Finding:
    name = "Instruction set"
    try:
        kernels = choose_kernels().name
    except KtError as error:
        return Finding(name, str(error), "error", "Unset KTKERNELS_ISA.")
    if os.environ.get("KTKERNELS_ISA"):
        fix = "Unset KTKERNELS_ISA to get the fastest kernels."
        return Finding(name, f"{kernels}, forced", "warning", fix)
    fix = "These kernels are slow. In a virtual machine, pass the host's CPU type through."
    return judged(name, kernels, kernels == "portable", fix)


def nodes(hardware: Hardware, root: Path) -> Iterator[Finding]:
    yield from (_used_node(node, hardware) for node in hardware.topology.nodes)
    yield from _node_layout(hardware, root)
    if len(hardware.free) > 1:
        error = bind(reserve(HUGE_PAGE), (min(hardware.free),))
        refused = f"refused ({os.strerror(error)}), so pages are placed by first touch"
        yield Finding("Memory binding", refused if error else "allowed")


def _used_node(node: Node, hardware: Hardware) -> Finding:
    free, rate = hardware.free[node.id], hardware.bandwidth.get(node.id)
    speed = f"reads {rate / GB:,.0f} GB/s" if rate else "too full to measure"
    name, value = f"Node {node.id}", f"{len(node.cores)} cores, {gigabytes(free)} free, {speed}"
    if not rate or free < CROWDED_NODE * max(hardware.free.values()):
        fix = "Nodes hold equal parts of a model. Stop what fills this one; see `numastat -m`."
        return Finding(name, value, "warning", fix)
    fix = "It is slower than the others. Fill all its memory channels, and keep it idle."
    return judged(name, value, rate < SLOW_NODE * median(hardware.bandwidth.values()), fix)


def _node_layout(hardware: Hardware, root: Path) -> Iterator[Finding]:
    """The nodes that get no pool, and whether a socket is split into several."""
    online = parse_list(read_or_empty(root / NODES / "online"))
    with_memory = parse_list(read_or_empty(root / NODES / "has_memory"))
    cpus = {n: parse_list(read_or_empty(root / NODES / f"node{n}/cpulist")) for n in sorted(online)}
    for number, own in cpus.items():
        if own and number not in with_memory:
            fix = "Give every node the same DIMMs, or choose fewer nodes per socket in the BIOS."
            yield Finding(f"Node {number}", "no memory; its cores use another's", "warning", fix)
        elif number not in hardware.free:
            yield Finding(f"Node {number}", "not used: " + ("not allowed" if own else "no CPUs"))
    firsts = [min(own) for own in cpus.values() if own]
    sockets = {read_or_empty(root / CPUS / f"cpu{n}/topology/physical_package_id") for n in firsts}
    split = f"on: {len(firsts)} nodes on {len(sockets)} socket(s), each with its own pool"
    yield Finding("Sub-NUMA", split if len(firsts) > len(sockets) else "off")


def memory(hardware: Hardware, root: Path) -> Iterator[Finding]:
    amounts = read_amounts(root / "proc/meminfo")
    total = gigabytes(amounts["MemTotal"])
    zfs = f"; ZFS's cache can give up {gigabytes(arc)}" if (arc := reclaimable_arc(root)) else ""
    yield Finding("Memory", f"{gigabytes(hardware.available)} available, of {total}{zfs}")

    switch = "sys/kernel/mm/transparent_hugepage/enabled"
    mode = re.search(r"\[(\w+)\]", read_or_empty(root / switch))
    if mode:
        fix = f"As root: echo madvise > /{switch}"
        yield judged("Huge pages", f"transparent: {mode[1]}", mode[1] == "never", fix)
    else:
        fix = "Use a kernel that has CONFIG_TRANSPARENT_HUGEPAGE."
        yield Finding("Huge pages", "this kernel has no transparent ones", "warning", fix)
    if unused := amounts["HugePages_Free"] * amounts["Hugepagesize"]:
        fix = "ktpack cannot use these. Unless another program will: sysctl vm.nr_hugepages=0"
        yield Finding("Reserved pages", f"{gigabytes(unused)} lie unused", "warning", fix)

    swap = amounts["SwapTotal"]
    used = swap - amounts["SwapFree"]
    value = f"{gigabytes(used)} of {gigabytes(swap)} in use" if swap else "none"
    fix = "Weights in swap are very slow. Free some memory, then run `swapoff -a`."
    yield judged("Swap", value, used > GB, fix)


def container(hardware: Hardware, root: Path) -> Iterator[Finding]:
    topology = hardware.topology
    cores = sum(len(node.cores) for node in topology.nodes)
    value = (
        f"{topology.quota:g} CPUs, so {topology.threads} thread(s)" if topology.quota else "none"
    )
    fix = "Raise it (--cpus in Docker), or give the container whole cores (--cpuset-cpus)."
    yield judged("CPU quota", value, topology.threads < cores, fix)

    total = read_amounts(root / "proc/meminfo")["MemTotal"]
    stated = (
        read_or_empty(folder / f"memory.{name}")
        for folder in cgroup_folders("memory", root)
        for name, _, _ in MEMORY_LIMITS
    )
    limit = min((int(text) for text in stated if text.isdigit()), default=total)
    fix = "Most of the host's memory is out of reach. Raise the limit (--memory in Docker)."
    value = gigabytes(limit) if limit < total else "none"
    yield judged("Memory limit", value, limit < total / 2, fix)
